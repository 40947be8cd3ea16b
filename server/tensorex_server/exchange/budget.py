"""Shares a worker's `memory` among the receivers of its values, so that none can take it all."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tensorex.keys import QueueId
from tensorex.memory.allocator import SMALL_BYTES
from tensorex.names import WorkerName

MAX_VALUES = 65_536
SHARE = 3  # a receiver may hold this many times what stays free: three quarters, if it is first
FEW_NAMES = 8  # up to this many, a receiver's names may be for consumers that stall apart
LOOK_AHEAD = 2 * FEW_NAMES  # in a line of sends, so that a long one costs no more than a short one

Cost: TypeAlias = tuple[int, int]


class Footprint(NamedTuple):
    """Bytes on the host and on GPUs, named after the settings that limit them."""

    memory: int = 0
    device_memory: int = 0


class _Account:
    """What is held, for one receiver or for all."""

    __slots__ = ("device_memory", "memory", "names", "values")

    def __init__(self) -> None:
        self.values = self.memory = self.device_memory = 0
        self.names: dict[str, int] = {}

    @property
    def amounts(self) -> tuple[int, int, int]:
        return self.values, self.memory, self.device_memory


_Line: TypeAlias = OrderedDict[asyncio.Future[None], tuple[Cost, Sequence[QueueId]]]


class Budget:
    """Each value is charged to the whole, and to the receiver of each of its slots."""

    def __init__(
        self,
        limits: Footprint,
        is_wanted: Callable[[QueueId], bool],
        has_rivals: Callable[[QueueId, bool], bool],
    ) -> None:
        self._limits, self._is_wanted, self._has_rivals = (
            (MAX_VALUES, *limits),
            is_wanted,
            has_rivals,
        )
        self._easy_values, self._easy_memory, _ = (n * SHARE // (SHARE + 1) for n in self._limits)
        self.used = _Account()
        self._accounts: dict[WorkerName, _Account] = {}
        self._lines: dict[tuple[WorkerName, ...], _Line] = {}  # by their receivers
        self._is_short = False  # a send waits for room, and not just for its own receiver
        self._will_grant = False

    def fits(self, cost: Cost) -> bool:
        return all(n <= free for n, free in zip(cost, self._free()[1:], strict=True))

    def try_take(self, cost: Cost, slots: Sequence[QueueId]) -> bool:
        used = self.used
        is_easy = used.values < self._easy_values and used.memory + cost[0] <= self._easy_memory
        if self._lines or cost[1] or not is_easy:
            is_behind = self._is_short or _receivers(slots) in self._lines
            if not (self._is_entitled(cost, slots, is_behind) and self._has_room(cost)):
                return False
        self._charge(cost, slots)
        return True

    async def take(self, cost: Cost, slots: Sequence[QueueId]) -> None:
        granted = asyncio.get_running_loop().create_future()
        line = self._lines.setdefault(receivers := _receivers(slots), OrderedDict())
        line[granted] = cost, slots
        self.reconsider()
        try:
            await granted
        except asyncio.CancelledError:
            if line.pop(granted, None) is None:
                self.give(cost, slots)
            elif not line:
                del self._lines[receivers]
            self.reconsider()
            raise

    def give(self, cost: Cost, slots: Sequence[QueueId] = ()) -> None:
        for slot in slots:
            self.discharge(cost, slot)
        used = self.used
        used.values -= 1
        used.memory -= cost[0]
        used.device_memory -= cost[1]
        if self._lines:
            self.reconsider()

    def discharge(self, cost: Cost, slot: QueueId) -> None:
        """One receiver is done with a value."""
        account = self._accounts[slot[2]]
        if account.values == 1:
            del self._accounts[slot[2]]
        else:
            account.values -= 1
            account.memory -= cost[0]
            account.device_memory -= cost[1]
            if left := account.names.pop(slot[3]) - 1:
                account.names[slot[3]] = left
        if self._lines:
            self.reconsider()

    def reconsider(self) -> None:
        if not self._lines:
            self._is_short = False
        elif not self._will_grant:
            self._will_grant = True
            asyncio.get_running_loop().call_soon(self._grant)

    def _charge(self, cost: Cost, slots: Sequence[QueueId]) -> None:
        used = self.used
        used.values += 1
        used.memory += cost[0]
        used.device_memory += cost[1]
        for slot in slots:
            account = self._accounts.get(slot[2]) or self._accounts.setdefault(slot[2], _Account())
            account.values += 1
            account.memory += cost[0]
            account.device_memory += cost[1]
            account.names[slot[3]] = account.names.get(slot[3], 0) + 1

    def _grant(self) -> None:
        self._will_grant = self._is_short = False
        for receivers, line in list(self._lines.items()):
            served, passed = [], 0
            for granted, (cost, slots) in line.items():
                if granted.cancelled():
                    continue
                if self._is_entitled(cost, slots, self._is_short or passed > 0):
                    if self._has_room(cost):
                        self._charge(cost, slots)
                        served.append(granted)
                        continue
                    self._is_short = True
                if (passed := passed + 1) == LOOK_AHEAD:
                    break
            for granted in served:
                del line[granted]
                granted.set_result(None)
            if served and self._lines.pop(receivers):
                self._lines[receivers] = line  # lines take turns

    def _free(self) -> list[int]:
        return [limit - n for limit, n in zip(self._limits, self.used.amounts, strict=True)]

    def _has_room(self, cost: Cost) -> bool:
        return self.used.values < self._limits[0] and self.fits(cost)

    def _is_entitled(self, cost: Cost, slots: Sequence[QueueId], is_behind: bool) -> bool:
        """Whether a value may have what room there is, if it `is_behind` others that wait."""
        if slots and all(self._is_urgent(cost, slot) for slot in slots):
            return True
        may_go = not is_behind or sum(cost) <= SMALL_BYTES
        return may_go and all(self._is_within_share(cost, slot) for slot in slots)

    def _is_urgent(self, cost: Cost, slot: QueueId) -> bool:
        """Whether its consumer has nothing to go on with, and so is not the one that stalls."""
        account = self._accounts.get(slot[2])
        if account is None or self._is_wanted(slot):
            return True
        if slot[3] in account.names or len(account.names) >= FEW_NAMES:
            return False
        # A small value may be the word that a receiver needs before it makes room.
        return sum(cost) <= SMALL_BYTES or self.fits((2 * cost[0], 2 * cost[1]))

    def _is_within_share(self, cost: Cost, slot: QueueId) -> bool:
        account = self._accounts.get(slot[2])
        if account is None:
            return True
        amounts = zip((1, *cost), account.amounts, self._free(), strict=True)
        is_within = all(
            not (n and held) or held + n <= SHARE * (free - n) for n, held, free in amounts
        )
        return is_within or not self._has_rivals(slot, slot[3] in account.names)


def _receivers(slots: Sequence[QueueId]) -> tuple[WorkerName, ...]:
    return tuple([slot[2] for slot in slots])
