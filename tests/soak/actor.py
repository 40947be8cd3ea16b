"""A member's program: an embedded worker or a client, with an end of each of its streams."""

import asyncio
import json
import logging
import signal
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import uvloop

import tensorex as tx
from tests.harness import assert_nothing_held
from tests.soak import journal
from tests.soak.ends import End
from tests.soak.flows import FLOWS
from tests.soak.orders import take_orders
from tests.soak.plan import MEMBERS, SETTINGS, STREAMS

SERIALS_A_LIFE = 10**7
LIVES = 10**4


def _node(member, addresses):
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
    first_serial = (list(MEMBERS).index(node.name) * LIVES + life) * SERIALS_A_LIFE

    def end_of(stream):
        last_step = steps.get(stream.name, 0)
        return End(node, stream, book, first_serial=first_serial, last_step=last_step, **options)

    async with asyncio.TaskGroup() as tasks:
        senders, receivers = [], []
        for stream in STREAMS:
            send, receive = FLOWS[stream.kind]
            if node.name in stream.senders:
                senders.append(tasks.create_task(send(end_of(stream), stop)))
            if node.name in stream.receivers:
                receivers.append(tasks.create_task(receive(end_of(stream))))
        print("ready")
        await orders["drain"].wait()
        stop.set()
        await asyncio.gather(*senders)
        while (await node.stats()).values:
            await asyncio.sleep(0.1)
        print("drained")
        await orders["stop"].wait()
        for task in receivers:
            task.cancel()
    for stream in STREAMS:
        await node.unpublish(stream.name)
    await assert_nothing_held(node)
    print(json.dumps(dict((await node.stats()).bytes_received)))
    await orders["leave"].wait()


async def _main(name, addresses, path, **options):
    loop, orders = asyncio.get_running_loop(), defaultdict(asyncio.Event)
    take_orders(lambda order: loop.call_soon_threadsafe(lambda: orders[order].set()))
    async with _node(MEMBERS[name], addresses) as node:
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
