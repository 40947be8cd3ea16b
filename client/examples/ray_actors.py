"""Ray actors that exchange tensors directly. Ray carries only their names and addresses.

python ray_actors.py

It starts a Ray of its own, unless RAY_ADDRESS names a cluster.
"""

import secrets

import numpy as np
import ray

import tensorex as tx


class Member:
    async def start(self, name, token, peers):
        ip = ray.util.get_node_ip_address()
        listen = f"[{ip}]:0" if ":" in ip else f"{ip}:0"
        self.node = await tx.Worker(name, listen=listen, token=token, peers=peers)
        return self.node.address

    async def stop(self):
        await self.node.close()


@ray.remote
class Trainer(Member):
    async def step(self, step, rollouts):
        weights = {"layer": np.full((1024, 1024), step, np.float32)}
        await self.node.send("weights", weights, to=rollouts, step=step)
        results = [await self.node.recv("rewards", src=name, step=step) for name in rollouts]
        return [float(rewards.mean()) for rewards in results]


@ray.remote
class Rollout(Member):
    async def step(self, step, bonus):
        weights = await self.node.recv("weights", src="trainer", step=step)
        await self.node.send("rewards", weights["layer"][0] + bonus, to="trainer", step=step)


def main():
    ray.init(include_dashboard=False)
    token = secrets.token_urlsafe()  # the actors' hosts need share no file
    trainer = Trainer.remote()
    address = ray.get(trainer.start.remote("trainer", token, {}))
    # Each rollout introduces itself, so the trainer needs no addresses.
    rollouts = {f"rollout:{index}": Rollout.remote() for index in range(2)}
    ray.get(
        [each.start.remote(name, token, {"trainer": address}) for name, each in rollouts.items()]
    )

    for step in range(3):
        playing = [each.step.remote(step, 10 * n) for n, each in enumerate(rollouts.values())]
        rewards, *_ = ray.get([trainer.step.remote(step, list(rollouts)), *playing])
        print(f"step {step}: the mean rewards are {rewards}")

    ray.get([each.stop.remote() for each in (trainer, *rollouts.values())])
    ray.shutdown()


if __name__ == "__main__":
    main()
