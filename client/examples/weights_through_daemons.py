"""A trainer hands its weights to a rollout program, each through its own daemon.

Run each of these in a terminal of its own, in any order:

    tensorex serve trainer --listen 127.0.0.1:7001
    tensorex serve rollout --listen 127.0.0.1:7002 --peer trainer=127.0.0.1:7001
    python weights_through_daemons.py trainer 127.0.0.1:7001
    python weights_through_daemons.py rollout 127.0.0.1:7002
"""

import argparse
import asyncio

import numpy as np

import tensorex as tx

STEPS = 3


async def trainer(address: str) -> None:
    weights = {"embedding": np.zeros((1000, 256), np.float32), "bias": np.zeros(256, np.float32)}
    async with tx.connect(address) as node:
        for step in range(STEPS):
            for tensor in weights.values():
                tensor += 1
            # The daemon keeps a snapshot, so this program may go on training, or even exit.
            await node.send("weights", weights, to="rollout", step=step)
            print(f"step {step}: sent")


async def rollout(address: str) -> None:
    async with tx.connect(address) as node:
        for step in range(STEPS):
            weights = await node.recv("weights", src="trainer", step=step)
            print(f"step {step}: the embedding's mean is {weights['embedding'].mean()}")


if __name__ == "__main__":
    roles = {"trainer": trainer, "rollout": rollout}
    parser = argparse.ArgumentParser()
    parser.add_argument("role", choices=roles)
    parser.add_argument("address", help="HOST:PORT of this program's daemon")
    arguments = parser.parse_args()
    asyncio.run(roles[arguments.role](arguments.address))
