"""Kills, terminations, freezes, cuts, busy loops and spells of low limits, drawn from a seed."""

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
# These break no connection and end no process, so the rules for the kinds above ignore them.
STRAINS = {"busy loop": 2, "few descriptors": 2, "no threads": 1}
BUSY_SECONDS, SPELL_SECONDS = (0.1, 4), (1, 6)
MEAN_GAP_SECONDS, MEAN_STRAIN_GAP_SECONDS = 2.5, 4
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
    busy = {}

    async def inflict(kind, seat, dice):
        # Skipped and not queued, or a slow machine would keep a member down for good.
        alike = sum((each in STRAINS) == (kind in STRAINS) for each in busy.values())
        if seat.member not in busy and alike < MOST_AT_ONCE:
            busy[seat.member] = kind
            faults.append(fault := Fault(kind, seat.member.name, seat.role, time.monotonic()))
            await _strike(fleet, seat, fault, dice)
            fault.ended = time.monotonic()
            del busy[seat.member]

    async def draw(kinds, mean_gap, dice, seconds):
        while (gap := dice.expovariate(1 / mean_gap)) < seconds:
            await asyncio.sleep(gap)
            seconds -= gap
            (kind,) = dice.choices(list(kinds), list(kinds.values()))
            seat = dice.choice([seat for seat in fleet.seats if _can_have(seat, kind)])
            tasks.create_task(inflict(kind, seat, random.Random(dice.random())))
        await asyncio.sleep(seconds)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(draw(KINDS, MEAN_GAP_SECONDS, random.Random(seed), seconds))
        await draw(STRAINS, MEAN_STRAIN_GAP_SECONDS, random.Random(f"{seed} strains"), seconds)


def _can_have(seat, kind):
    if kind == "busy loop":
        return seat.role != "daemon"
    return seat.member.is_mortal or kind not in ("kill", "sigterm")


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
    elif fault.kind == "busy loop":
        await seat.ask("block", dice.uniform(*BUSY_SECONDS))
    elif fault.kind in STRAINS:
        if fault.kind == "no threads":
            await seat.ask("limit threads")
        else:
            await seat.ask("limit descriptors", dice.choice([0, 0, 1, 4]))
        await asyncio.sleep(dice.uniform(*SPELL_SECONDS))
        await seat.ask("lift limits")
    else:
        if fault.kind == "sigterm":
            process.signal(signal.SIGTERM)
            await process.succeeds()
        fault.dropped = dropped_in(seat.vacate())
        fault.struck = time.monotonic()
        await asyncio.sleep(dice.choice([0, dice.uniform(0, 3)]))
        await seat.start()
