"""The fastest way: a worker in each process, and one copy from the sender's array to `out`.

python lend_into_out.py
"""

import asyncio
import multiprocessing

import numpy as np

import tensorex as tx

STEPS = 3
SHAPE = (2048, 2048)


async def produce(consumer_address: str) -> None:
    batch = np.empty(SHAPE, np.float32)
    async with tx.Worker("producer", peers={"consumer": consumer_address}) as node:
        for step in range(STEPS):
            batch.fill(step)
            # No snapshot is taken: this returns once the consumer has the batch.
            await node.send("batch", batch, to="consumer", mode="lend", timeout=60)


def run_producer(consumer_address: str) -> None:
    asyncio.run(produce(consumer_address))


async def consume() -> None:
    batch = np.empty(SHAPE, np.float32)
    async with tx.Worker("consumer") as node:  # listens on a free loopback port
        spawn = multiprocessing.get_context("spawn")
        producer = spawn.Process(target=run_producer, args=(node.address,))
        producer.start()
        for _ in range(STEPS):
            await node.recv("batch", src="producer", out=batch, timeout=60)
            print(f"the batch's mean is {batch.mean()}")
        for transport, nbytes in (await node.stats()).bytes_received.items():
            print(f"{nbytes} bytes came by {transport}")
        await asyncio.to_thread(producer.join)


if __name__ == "__main__":
    asyncio.run(consume())
