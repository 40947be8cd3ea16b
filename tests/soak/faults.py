"""Kills, terminations, freezes and cuts, drawn from a seed."""

import asyncio
import math
import random
import re
import signal
import time
from dataclasses import dataclass

KINDS = {
    "kill": 4,
    "sigterm": 2,
    "short freeze": 3,
    "long freeze": 1,
    "control cut": 4,
    "data cut": 4,
}
FREEZES = {"short freeze": (0.1, 2), "long freeze": (8, 12)}  # on each side of the keep-alive
MEAN_GAP_SECONDS = 2.5
MOST_AT_ONCE = 3


@dataclass(eq=False)
class Fault:
    kind: str
    member: str
    role: str  # "worker" if it is embedded, else "daemon" or "client"
    began: float
    struck: float = math.inf  # when the process was gone, for one that died
    ended: float = math.inf  # when it, or its successor, ran again
    dropped: int = 0  # values, by its own log


def dropped_in(log):
    more = re.findall(r"dropping (\d+) more undelivered", log)
    return len(re.findall(r"dropping .*, undelivered", log)) + sum(map(int, more))


async def inflict_faults(fleet, seed, seconds, faults):
    """Faults on different members overlap. Returns when the last is over."""
    dice, busy = random.Random(seed), set()

    async def inflict(kind, seat, dice):
        # Skipped and not queued, or a slow machine would keep a member down for good.
        if seat.member not in busy and len(busy) < MOST_AT_ONCE:
            busy.add(seat.member)
            faults.append(fault := Fault(kind, seat.member.name, seat.role, time.monotonic()))
            await _strike(fleet, seat, fault, dice)
            fault.ended = time.monotonic()
            busy.remove(seat.member)

    async with asyncio.TaskGroup() as tasks:
        while (gap := dice.expovariate(1 / MEAN_GAP_SECONDS)) < seconds:
            await asyncio.sleep(gap)
            seconds -= gap
            (kind,) = dice.choices(list(KINDS), list(KINDS.values()))
            is_fatal = kind in ("kill", "sigterm")
            seat = dice.choice([s for s in fleet.seats if s.member.is_mortal or not is_fatal])
            tasks.create_task(inflict(kind, seat, random.Random(dice.random())))
        await asyncio.sleep(seconds)


async def _strike(fleet, seat, fault, dice):
    process = seat.process
    assert process.popen.poll() is None, f"{seat} died by itself:\n{process.stderr[-3000:]}"
    if fault.kind in FREEZES:
        process.freeze()
        await asyncio.sleep(dice.uniform(*FREEZES[fault.kind]))
        process.thaw()
    elif fault.kind.endswith("cut"):
        for _ in range(dice.choice([1, 1, 4])):  # a later one may hit the recovery
            await seat.ask("cut", fault.kind.split()[0], fleet.ports, dice.random())
            await asyncio.sleep(dice.uniform(0, 0.2))
    else:
        if fault.kind == "sigterm":
            process.signal(signal.SIGTERM)
            await process.succeeds()
        fault.dropped = dropped_in(seat.vacate())
        fault.struck = time.monotonic()
        await asyncio.sleep(dice.choice([0, dice.uniform(0, 3)]))
        await seat.start()
