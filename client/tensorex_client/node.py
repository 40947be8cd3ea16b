"""The calls that a daemon's client and an embedded worker both offer."""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from collections.abc import Sequence
from itertools import islice
from typing import Any, Literal

import numpy as np

from tensorex.dtypes import is_string, parse_dtype
from tensorex.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
)
from tensorex.frameworks import FRAMEWORKS
from tensorex.keys import ANY_INCARNATION, Key, Step, check_step, check_text, check_version
from tensorex.limits import MAX_RANK, MAX_WORKERS_PER_CALL
from tensorex.memory.gpu.driver import parse_device
from tensorex.memory.layouts import Layout
from tensorex.memory.slabs import mark_as_users
from tensorex.names import DeviceName
from tensorex.quoting import quoted
from tensorex.specs import check_shape
from tensorex.stats import Stats, stats_from_wire
from tensorex_client.addresses import parse_peer
from tensorex_client.calls import Call, Mode, eager, landing_for
from tensorex_client.channels import Receiver, Sender
from tensorex_client.fetching import Fetch
from tensorex_client.rendezvous import Rendezvous
from tensorex_client.routes import Publication, Route
from tensorex_client.transfers import Transfers


def _parse_workers(what: str, names: Any, wildcard: bool) -> list[DeviceName]:
    if isinstance(names, str) or not isinstance(names, list | tuple | set | frozenset):
        return [DeviceName.parse(names, wildcard)]
    if len(names) > MAX_WORKERS_PER_CALL:
        raise InvalidArgumentError(
            f"`{what}` names {len(names)} workers, over the limit of {MAX_WORKERS_PER_CALL}"
        )
    devices = [DeviceName.parse(each, wildcard) for each in names]
    if not devices or len({device.worker for device in devices}) < len(devices):
        raise InvalidArgumentError(
            f"`{what}` must name one or more different workers, not {quoted(names)}"
        )
    return devices


def _parse_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = islice(shape, MAX_RANK + 1) if np.iterable(shape) else [shape]
        return tuple(map(operator.index, sizes))
    except TypeError as error:
        raise InvalidArgumentError(f"{quoted(shape)} is not a shape: {error}") from None


class Node(Transfers):
    """What `tensorex.connect` and `tensorex.Worker` give."""

    _device: DeviceName

    @property
    def name(self) -> str:
        """The worker's name."""
        if not hasattr(self, "_device"):  # a client learns it on connecting
            self._check_open()
        return str(self._device.worker)

    @property
    @abstractmethod
    def address(self) -> str:
        """The worker's `host:port`."""

    @property
    @abstractmethod
    def incarnation(self) -> int:
        """The number that the worker drew when it started."""

    @eager
    def send(
        self,
        name: str,
        value: Any,
        *,
        to: str | Sequence[str],
        step: Step = None,
        mode: Mode = "copy",
        ttl: float | None = None,
        timeout: float | None = None,
    ) -> Call[None]:
        """Send a tensor or a tree: to one worker, to several, or to the first of "job:*" to ask.

        `copy` returns once a snapshot is buffered. `lend` takes no snapshot and returns once the
        value has been received. `give` takes none either, and the caller never touches the value
        again. A value that is unclaimed after `ttl` seconds is dropped.
        """
        route = Route("send", self._keys_to(name, to, wildcard=True), check_step(step))
        return self._prepare_send(route, value, mode, ttl, timeout)

    @eager
    def recv(
        self,
        name: str,
        *,
        src: str,
        step: Step = None,
        out: Any = None,
        device: Any = None,
        framework: str | None = None,
        timeout: float | None = None,
    ) -> Call[Any]:
        """Wait for the next value under a name, and return it, or fill `out` and return that.

        `src="job:*"` takes in turn from every task of a job, and outlives any one of them.
        """
        route = Route("recv", [self._key_from(name, src, wildcard=True)], check_step(step))
        landing = landing_for(route, out, device, framework)
        return self._traced(route, self._recv(route, landing, timeout))

    @eager
    def recv_from(
        self,
        name: str,
        *,
        src: str,
        step: Step = None,
        out: Any = None,
        device: Any = None,
        framework: str | None = None,
        timeout: float | None = None,
    ) -> Call[tuple[str, Any]]:
        """As `recv`, but returns the name of the worker that sent the value too."""
        route = Route("recv", [self._key_from(name, src, wildcard=True)], check_step(step))
        landing = landing_for(route, out, device, framework)
        return self._traced(route, self._recv(route, landing, timeout, with_source=True))

    @eager
    def publish(
        self,
        name: str,
        value: Any,
        *,
        version: int,
        keep: int = 2,
        mode: Literal["copy", "give"] = "copy",
        timeout: float | None = None,
    ) -> Call[None]:
        """Offer a version that any number of workers can `fetch`. The last `keep` stay."""
        self._check_open()
        publication = Publication(check_version("version", version), check_version("keep", keep))
        key = Key(self._device, ANY_INCARNATION, self._device, name)
        route = Route("publish", [key], None, publication=publication)
        if not 0 < publication.keep < 2**32:
            raise InvalidArgumentError(f"{route}: keep must be 1 or more, not {keep}")
        if mode not in ("copy", "give"):
            raise InvalidArgumentError(
                f"{route}: mode must be 'copy' or 'give', not {quoted(mode)}"
            )
        return self._prepare_send(route, value, mode, None, timeout)

    async def unpublish(self, name: str) -> None:
        """Evict every version of a name. Fetches that have begun get to finish."""
        with self._call("unpublish"):
            check_text("a tensor's name", name)
            await self._unpublish(name)

    @eager
    def fetch(
        self,
        name: str,
        *,
        src: str | Sequence[str],
        version: int | None = None,
        after: int | None = None,
        out: Any = None,
        device: Any = None,
        framework: str | None = None,
        timeout: float | None = None,
    ) -> Call[tuple[int, Any]]:
        """Wait for a version, or the newest above `after` that every worker in `src` holds.

        Returns it and the value. With `out`, only the leaves and shards in it are read.
        """
        self._check_open()
        sources = _parse_workers("src", src, False)
        keys = [Key(source, ANY_INCARNATION, self._device, name) for source in sources]
        route = Route("fetch", keys, None)
        if version is not None and after is not None:
            raise InvalidArgumentError(f"{route}: give `version` or `after`, not both")
        version = None if version is None else check_version("version", version)
        after = None if after is None else check_version("after", after)
        landing = landing_for(route, out, device, framework, full_key=True, sharded=True)

        async def run() -> tuple[int, Any]:
            try:
                with self._call(route, timeout):
                    return await Fetch(self, keys, landing).run(version, after)
            except DeadlineExceededError as error:
                raise await self._with_near_misses(error, route, timeout) from None

        return self._traced(route, run())

    def sender(self, name: str, *, to: str | Sequence[str]) -> Sender:
        """The sending end of a channel, for `async with`. It does not wait for the other end."""
        return Sender(
            self, Route("send", self._keys_to(name, to, wildcard=False), None, on_channel=True)
        )

    def receiver(self, name: str, *, src: str) -> Receiver:
        """The receiving end of a channel, for `async with`. Values travel ahead of its calls."""
        return Receiver(
            self, Route("recv", [self._key_from(name, src, wildcard=False)], None, on_channel=True)
        )

    async def empty(self, shape: int | Sequence[int], dtype: Any, *, device: Any = None) -> Any:
        """An uninitialised array in pool memory: NumPy's on the host, CuPy's on a GPU."""
        with self._call("empty"):
            kind = parse_dtype(dtype)
            sizes = _parse_shape(shape)
            check_shape(sizes, kind.itemsize)
            if is_string(kind):
                raise InvalidArgumentError(f"dtype {kind} is encoded to travel, so it has no pool")
            gpu = None if device is None else parse_device(device)
            space, nbytes = self._endpoint.space, math.prod(sizes) * kind.itemsize
            framework = FRAMEWORKS["numpy" if gpu is None else "cupy"]
            framework.check(kind)
            if gpu is None:
                block = await space.pool.allocate(nbytes)
                mark_as_users([block.region()])
            else:
                block = await space.devices.allocate(gpu, nbytes, for_user=True)
            return framework.wrap(Layout(block.address, kind, sizes, None, block, gpu))

    async def flush(self, step: Step = None, *, timeout: float | None = None) -> None:
        """Wait until what this caller has sent, in one step or in all, has been received."""
        with self._call("flush", timeout):
            step = check_step(step)
            await self._sends_settled(step)
            await self._flush(step)

    async def abort(self, step: int | str, reason: str) -> None:
        """Free a step's values, and fail its present and later calls, on every worker."""
        with self._call("abort"):
            check_text("the reason", reason)
            if check_step(step) is None:
                raise InvalidArgumentError("step None cannot be aborted")
            await self._abort(check_step(step), reason)

    async def cleanup(self, step: Step) -> None:
        """On this worker: fail a step's waiters, free its values and forget its abort."""
        with self._call("cleanup"):
            await self._cleanup(check_step(step))

    async def add_peer(self, name: str, address: str) -> None:
        """Make a worker known. It need not be up yet. A TensorFlow server is "tf://host:port"."""
        with self._call("add_peer"):
            worker = DeviceName.parse(name).worker
            await self._add_peer(worker, parse_peer("the address", address))

    async def stats(self) -> Stats:
        """A frozen snapshot of the worker."""
        with self._call("stats"):
            return stats_from_wire(await self._stats())

    def rendezvous(self, step: Step = None) -> Rendezvous:
        """The layer below `send` and `recv`, which takes full keys."""
        return Rendezvous(self, check_step(step))

    def _keys_to(self, name: str, to: Any, *, wildcard: bool) -> list[Key]:
        self._check_open()
        devices = _parse_workers("to", to, wildcard)
        return [Key(self._device, ANY_INCARNATION, device, name) for device in devices]

    def _key_from(self, name: str, src: str, *, wildcard: bool) -> Key:
        self._check_open()
        return Key(DeviceName.parse(src, wildcard), ANY_INCARNATION, self._device, name)
