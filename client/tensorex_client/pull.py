"""The receiver's side of a transfer: picks transports, falls back, and claims the value."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence

from tensorex.concurrency import Scope
from tensorex.errors import (
    FailedPreconditionError,
    LeaseLostError,
    SessionLostError,
    TensorexError,
    TransportError,
    UnavailableError,
)
from tensorex.memory.regions import Region
from tensorex.transports import preference
from tensorex.v1 import worker_pb2 as pb
from tensorex_client.delivery import Delivery
from tensorex_client.link import Link
from tensorex_client.reader import Reader, fill_from

log = logging.getLogger("tensorex")
ATTEMPTS = 2  # the second meets a mended connection


class Pull(Delivery):
    def __init__(
        self,
        link: Link,
        lease: int,
        reply: pb.RecvTensorResponse,
        reconnect: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`reconnect` waits out a broken connection, or raises if the holder is gone."""
        self._link, self._lease, self._reply, self._reconnect = link, lease, reply, reconnect
        self.manifest, self.sizes, self.receipt = reply.manifest, list(reply.sizes), reply.receipt
        self.memories, self.space = list(reply.memories), link.space
        self.destination_gpu = reply.destination_gpu if reply.HasField("destination_gpu") else None
        self._filled = [index for index, size in enumerate(self.sizes) if size]
        self._carried: Counter[str] = Counter()

    async def fill(self, targets: Sequence[Region | None]) -> list[Region]:
        if self._reply.claimed:
            regions = await self._complete(targets)
            filled = [regions[index] for index in self._filled]
            await fill_from(self._link.inline, self._reply.transport_options, filled, self.space)
            self._carried["grpc"] = sum(self.sizes)
            return regions
        try:
            with Scope() as self._link.reading[self._lease]:
                return await self._fill_in_bulk(targets)
        finally:
            del self._link.reading[self._lease]

    async def _fill_in_bulk(self, targets: Sequence[Region | None]) -> list[Region]:
        memories = self.memories
        spare = [i for i in self._filled if targets[i] is None and memories[i] == pb.MEMORY_POOL]
        adopted = await self._adopt(spare) if spare and self._reply.exclusive else {}
        regions = await self._complete([adopted.get(i, each) for i, each in enumerate(targets)])
        groups: dict[tuple[int, bool], dict[int, Region]] = defaultdict(dict)
        for index in self._filled:
            if index not in adopted:
                groups[memories[index], regions[index].gpu is not None][index] = regions[index]
        for (memory, to_gpu), group in groups.items():
            with_gpu = to_gpu or memory == pb.MEMORY_GPU
            await self._read(preference(memory, to_gpu=to_gpu), group, with_gpu)
        return regions

    async def _adopt(self, parts: list[int]) -> dict[int, Region]:
        name = preference(pb.MEMORY_POOL, to_gpu=False)[0]
        if not await self._link.works(name) or not self._link.manager(name).can_adopt:
            return {}
        sizes = {index: self.sizes[index] for index in parts}
        try:
            regions = await self._reader(name, len(parts)).adopt(sizes)
        except (TransportError, OSError) as error:
            await self._note_failure(name, error)
            return {}
        self.adopted = True
        self._carried[name] += sum(sizes.values())
        return dict(zip(parts, regions, strict=True))

    async def _read(self, names: Sequence[str], targets: dict[int, Region], with_gpu: bool) -> None:
        link, failures = self._link, {}
        for name in names:
            if not await link.works(name):
                continue
            for attempt in range(ATTEMPTS):
                try:
                    reader = self._reader(name, 0 if attempt else len(targets))
                    await reader.read(targets, with_gpu=with_gpu)
                except (TransportError, OSError) as error:
                    await self._note_failure(name, error)
                    failures[name] = str(error)
                else:
                    self._carried[name] += sum(target.nbytes for target in targets.values())
                    return
            link.refuse(name, failures[name], logging.WARNING)
        wanted = link.endpoint.demanded or names
        known = link.endpoint.unavailable | link.refused
        reasons = {name: known[name] for name in names if name in known and name in wanted}
        link.forget_refusals(names)
        detail = "; ".join(f"{name}: {why}" for name, why in (reasons | failures).items())
        raise (UnavailableError if failures else FailedPreconditionError)(
            f"no transport can read from {link.label} ({detail or 'none suits this memory'})"
        )

    def _reader(self, name: str, parts: int) -> Reader:
        offered = name == self._reply.transport and parts == len(self._filled)
        return Reader(
            self._link, self._lease, name, self._reply.transport_options if offered else None
        )

    async def _note_failure(self, name: str, error: Exception) -> None:
        """Blame the transport only if the holder is still there."""
        if isinstance(error, TensorexError) and not isinstance(error, TransportError):
            raise error
        await self._link.session.call(ping=pb.Nothing())
        log.info("a transfer from %s by %s failed: %s", self._link.label, name, error)

    async def claim(self, *, kept: bool = True) -> None:
        if not self._reply.claimed:
            claim = pb.Claim(lease=self._lease, adopted=kept and self.adopted)
            try:
                await self._link.session.call(claim=claim)
            except SessionLostError:
                if self._reconnect is None:
                    raise
                await self._reconnect()
                raise LeaseLostError("the lease ended with its connection") from None
        self._link.received.update(+self._carried)
        self._carried.clear()

    async def consume(self) -> None:
        await self._link.session.writer.turn()
        if not self.adopted:  # else the holder already counts it as ours
            self._link.session.check_open()
        self.consumed = True
