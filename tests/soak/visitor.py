"""A short program: two clients that pass one large value, and go while they still hold it."""

import asyncio
import json
import logging
import os
import sys
from contextlib import AsyncExitStack

from tests.soak import journal, values
from tests.soak.actor import first_serial_of, node_of
from tests.soak.ends import End
from tests.soak.keeper import Keeper
from tests.soak.orders import take_orders
from tests.soak.plan import MEMBERS, VISITS

PARTINGS = "drop and close", "close and drop", "close and exit", "exit"


async def _arrive(stack, name, role, stream, addresses, path, visit, **options):
    book = journal.Journal(path, name)
    keeper, node = Keeper(book, f"visiting {role}"), node_of(MEMBERS[name], addresses)
    first_serial = first_serial_of(name, visit)
    end = End(None, stream, book, keeper, name, first_serial=first_serial, last_step=0, **options)
    while end.node is None:
        end.node, error = await end.attempt(lambda timeout, n=node: stack.enter_async_context(n))
        if error:
            node = node_of(MEMBERS[name], addresses)
    return end


async def _pass_a_value(sender, receiver):
    stream, results = sender.stream, {}

    async def recv(out, timeout):
        value = await receiver.node.recv(stream.name, src=stream.src, timeout=timeout)
        results[values.serial_of(value)] = value
        return value, {}

    def send(value, **options):
        return sender.node.send(stream.name, value, to=stream.to, **options)

    async def receive():
        while True:
            await receiver.receive(recv, guesses=0)

    async with asyncio.TaskGroup() as tasks:
        receiving = tasks.create_task(receive())
        while await sender.send(send):
            pass
        # Once the ack has arrived, no way of leaving may bring the value back.
        while (await sender.attempt(lambda timeout: sender.node.flush()))[1]:
            pass
        while sender.serial not in results:
            await asyncio.sleep(0.01)
        receiving.cancel()
    return results.pop(sender.serial)


async def _visit(visit, **options):
    stream = VISITS[visit % len(VISITS)]
    async with AsyncExitStack() as stack:
        sender = await _arrive(stack, stream.src, "sender", stream, visit=visit, **options)
        receiver = await _arrive(stack, stream.to[0], "receiver", stream, visit=visit, **options)
        parting = receiver.dice.choice(PARTINGS)
        result = await _pass_a_value(sender, receiver)
        checksum = values.checksum(result)
        if parting == "drop and close":
            result = None
            receiver.keeper.drop_all()
        if parting != "exit":
            await stack.aclose()
        if result is not None:
            await asyncio.sleep(receiver.dice.uniform(0, 1))  # while the daemon reuses its memory
            if values.checksum(result) != checksum:
                receiver.note("changed", seen_by=parting)
        receiver.note("parted", how=parting)
        for end in sender, receiver:
            end.keeper.drop_all()
        if parting.endswith("exit"):
            os._exit(0)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    take_orders()  # only to end with the soak
    asyncio.run(_visit(**json.loads(sys.argv[1])))
