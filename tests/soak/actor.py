"""A member's program: an embedded worker or a client, with an end of each of its streams."""

import asyncio
import json
import logging
import random
import signal
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import uvloop

import tensorex as tx
from tests.harness import assert_nothing_held
from tests.soak import journal
from tests.soak.ends import End
from tests.soak.flows import FLOWS
from tests.soak.forks import fork_now_and_then
from tests.soak.keeper import Keeper
from tests.soak.orders import take_orders
from tests.soak.plan import MEMBERS, SETTINGS, STREAMS

SERIALS_A_LIFE = 10**7
LIVES = 10**4


def first_serial_of(name, life):
    return (list(MEMBERS).index(name) * LIVES + life) * SERIALS_A_LIFE


def node_of(member, addresses):
    transports, address = member.transports.split(","), addresses[member.name]
    if member.has_daemon:
        timeout = SETTINGS["connect_timeout"]
        return tx.connect(address, transports=transports, connect_timeout=timeout)
    return tx.Worker(
        member.name, listen=address, peers=addresses, transports=transports, **SETTINGS
    )


async def _take_part(node, path, life, orders, **options):
    book, stop = journal.Journal(path, node.name), asyncio.Event()
    steps = {each.stream: each.number for each in journal.read(path, "step")}
    first_serial = first_serial_of(node.name, life)
    keeper, dice = Keeper(book, "actor"), random.Random(f"{options['seed']} {first_serial}")

    def end_of(stream):
        past = {"first_serial": first_serial, "last_step": steps.get(stream.name, 0)}
        return End(node, stream, book, keeper, node.name, **past, **options)

    async with asyncio.TaskGroup() as tasks:
        senders, receivers = [], []
        for stream in STREAMS:
            send, receive = FLOWS[stream.kind]
            if node.name in stream.senders:
                senders.append(tasks.create_task(send(end_of(stream), stop)))
            if node.name in stream.receivers:
                receivers.append(tasks.create_task(receive(end_of(stream))))
        keeping = tasks.create_task(keeper.run())
        tasks.create_task(fork_now_and_then(keeper, book, dice, stop))
        print("ready")
        await orders["drain"].wait()
        stop.set()
        await asyncio.gather(*senders)
        while (await node.stats()).values:
            await asyncio.sleep(0.1)
        print("drained")
        await orders["stop"].wait()
        for task in [*receivers, keeping]:
            task.cancel()
    keeper.drop_all()
    for stream in STREAMS:
        await node.unpublish(stream.name)
    await assert_nothing_held(node)
    print(json.dumps(dict((await node.stats()).bytes_received)))
    await orders["leave"].wait()


async def _main(name, addresses, path, **options):
    loop, orders = asyncio.get_running_loop(), defaultdict(asyncio.Event)

    def obey(order, *arguments):
        if order == "block":
            time.sleep(*arguments)  # to the loop, this is the same as computing
            print("unblocked")
        else:
            orders[order].set()

    take_orders(lambda *order: loop.call_soon_threadsafe(obey, *order))
    async with node_of(MEMBERS[name], addresses) as node:
        work = asyncio.create_task(_take_part(node, Path(path), orders=orders, **options))
        loop.add_signal_handler(signal.SIGTERM, work.cancel)
        with suppress(asyncio.CancelledError):
            await work


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    arguments = json.loads(sys.argv[1])
    # Daemons run on uvloop, so half of the programs take asyncio's own loop.
    run = uvloop.run if arguments["name"].startswith("left") else asyncio.run
    run(_main(**arguments))
