"""The calls that a daemon's client and an embedded worker both offer."""

from __future__ import annotations

import asyncio
import math
import operator
from collections.abc import Generator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, Self

import numpy as np

from tensorex.api.backend import Backend
from tensorex.api.calls import Mode, Pending, about, failing
from tensorex.api.channels import Receiver, Sender
from tensorex.api.runner import Runner
from tensorex.api.versions.fetching import Search, fetch
from tensorex.api.versions.open_versions import OpenVersion
from tensorex.api.versions.reads import OnProgress
from tensorex.dtypes import is_string, parse_dtype
from tensorex.errors import InvalidArgumentError, TensorexError
from tensorex.keys import ANY_INCARNATION, Key, Step, check_step, check_text, check_version
from tensorex.limits import MAX_RANK, MAX_WORKERS_PER_CALL
from tensorex.memory.gpu.driver import parse_device
from tensorex.memory.layouts import Layout
from tensorex.memory.results import mark_as_users
from tensorex.names import DeviceName
from tensorex.net.addresses import parse_peer
from tensorex.protocol.groups import Member
from tensorex.protocol.routes import CACHED_ROUTES, MAX_CACHED_LENGTH, Publication, Route, Verb
from tensorex.quoting import quoted
from tensorex.stats import Stats, stats_from_wire
from tensorex.values.destinations import NewTensors
from tensorex.values.frameworks import FRAMEWORKS
from tensorex.values.frameworks.casts import parse_cast
from tensorex.values.specs import check_shape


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


def _keys(verb: str, own: DeviceName, name: str, others: Any, wildcard: bool) -> list[Key]:
    if verb == "send":
        receivers = _parse_workers("to", others, wildcard)
        return [Key(own, ANY_INCARNATION, receiver, name) for receiver in receivers]
    return [Key(DeviceName.parse(others, wildcard), ANY_INCARNATION, own, name)]


@lru_cache(CACHED_ROUTES)
def _cached_route(verb: Literal["send", "recv"], own: DeviceName, name: str, other: str) -> Route:
    return Route(verb, _keys(verb, own, name, other, True))


class Node:
    """What `tensorex.connect` and `tensorex.Worker` give."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._runner = backend, Runner(backend)

    async def start(self) -> Self:
        """Start without `async with`. Awaiting the object does the same."""
        await self._runner.start()
        return self

    async def close(self) -> None:
        """Flush for up to `linger`, then stop. Cancelling cuts the flush short, and still stops."""
        await self._runner.close(linger=True)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.start().__await__()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._runner.close(linger=kind not in (asyncio.CancelledError, KeyboardInterrupt))

    @property
    def name(self) -> str:
        """The worker's name."""
        return str((self._backend.device or self._runner.device()).worker)

    @property
    def address(self) -> str:
        """The worker's `host:port`."""
        return self._backend.address

    @property
    def incarnation(self) -> int:
        """The number that the worker drew when it started."""
        return self._backend.incarnation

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
    ) -> Pending[None]:
        """Send a tensor or a tree: to one worker, to several, or to the first of "job:*" to ask.

        `copy` returns once a snapshot is buffered. `lend` takes no snapshot and returns once the
        value has been received. `give` takes none either, and the caller never touches the value
        again. A value that is unclaimed after `ttl` seconds is dropped.
        """
        try:
            route = self._route("send", name, to, step)
        except TensorexError as error:
            return failing(error)
        return self._runner.send(route, value, mode, ttl, timeout)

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
    ) -> Pending[Any]:
        """Wait for the next value under a name, and return it, or fill `out` and return that.

        `src="job:*"` takes in turn from every task of a job, and outlives any one of them.
        """
        try:
            route = self._route("recv", name, src, step)
        except TensorexError as error:
            return failing(error)
        return self._runner.recv(route, out, device, framework, timeout)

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
    ) -> Pending[tuple[str, Any]]:
        """As `recv`, but returns the name of the worker that sent the value too."""
        try:
            route = self._route("recv", name, src, step)
        except TensorexError as error:
            return failing(error)
        return self._runner.recv(route, out, device, framework, timeout, with_source=True)

    def publish(
        self,
        name: str,
        value: Any,
        *,
        version: int,
        keep: int = 2,
        mode: Mode = "copy",
        timeout: float | None = None,
        dtype: Any = None,
        group: Member | None = None,
        readers: int | None = 1,
    ) -> Pending[None]:
        """Offer a version that any number of workers can `fetch`. The last `keep` stay.

        `dtype` casts the floating-point tensors. `group` says that the value is one rank's.
        `lend` takes no snapshot, and withdraws the version and returns after `readers` reads.
        """
        try:
            own = self._runner.device()
            wanted = Publication(check_version("version", version), check_version("keep", keep))
            route = Route("publish", [Key(own, ANY_INCARNATION, own, name)], publication=wanted)
        except TensorexError as error:
            return failing(error)
        try:
            if not 0 < wanted.keep < 2**32:
                raise InvalidArgumentError(f"keep must be 1 or more, not {keep}")
            readers = None if readers is None else check_version("readers", readers)
            if readers is not None and not 0 < readers < 2**32:
                raise InvalidArgumentError(f"readers must be 1 or more, or None, not {readers}")
            if readers != 1 and mode != "lend":
                raise InvalidArgumentError("`readers` needs mode='lend', since no other waits")
            if dtype is not None and mode in ("lend", "give"):
                raise InvalidArgumentError(f"`dtype` casts a snapshot, and {mode!r} takes none")
            if not isinstance(group, Member | None):
                raise InvalidArgumentError(f"`group` must be a tensorex.Group, not {quoted(group)}")
            cast = None if dtype is None else parse_cast(dtype)
        except TensorexError as error:
            return failing(about(route, error))
        wanted = Publication(wanted.version, wanted.keep, group, mode == "lend", readers)
        route = Route("publish", route.keys, publication=wanted)
        if wanted.is_lent:
            return self._runner.lend(route, value, timeout)
        return self._runner.send(route, value, mode, None, timeout, cast)

    async def unpublish(self, name: str) -> None:
        """Evict every version of a name. Fetches of those that are not lent get to finish."""
        with self._runner.call("unpublish"):
            check_text("a tensor's name", name)
            await self._runner.end_lends(name)
            await self._backend.unpublish(name)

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
        base: int | None = None,
        progress: OnProgress | None = None,
    ) -> Pending[tuple[int, Any]]:
        """Wait for a version, or the newest above `after` that `src` holds all of.

        Returns it and the value. With `out`, only the leaves and shards in it are read, and if
        `out` probably holds the version `base`, only what has changed since.
        """
        try:
            route = self._sources("fetch", name, src)
        except TensorexError as error:
            return failing(error)
        try:
            search = Search(self._runner, route, version, after, timeout)
            results = NewTensors(device, framework, route.keys[0].dst.gpu, True)
            return fetch(search, out, results, base, progress)
        except TensorexError as error:
            return failing(about(route, error))

    def open(
        self,
        name: str,
        *,
        src: str | Sequence[str],
        version: int | None = None,
        after: int | None = None,
        device: Any = None,
        framework: str | None = None,
        timeout: float | None = None,
    ) -> OpenVersion:
        """For `async with`, which waits as `fetch` does, and pins the version for its block."""
        route = self._sources("open", name, src)
        try:
            search = Search(self._runner, route, version, after, timeout)
            return OpenVersion(search, device, framework)
        except TensorexError as error:
            raise about(route, error) from None

    async def versions(
        self, name: str, *, src: str | Sequence[str], timeout: float | None = None
    ) -> list[int]:
        """The versions that could be fetched now, oldest first. It waits for none."""
        route = self._sources("versions of", name, src)
        return await Search(self._runner, route, None, None, timeout).versions()

    def _sources(self, verb: Verb, name: str, src: Any) -> Route:
        own, sources = self._runner.device(), _parse_workers("src", src, isinstance(src, str))
        return Route(verb, [Key(source, ANY_INCARNATION, own, name) for source in sources])

    def sender(self, name: str, *, to: str | Sequence[str]) -> Sender:
        """The sending end of a channel, for `async with`. It does not wait for the other end."""
        keys = _keys("send", self._runner.device(), name, to, False)
        return Sender(self._runner, Route("send", keys, on_channel=True))

    def receiver(self, name: str, *, src: str) -> Receiver:
        """The receiving end of a channel, for `async with`. Values travel ahead of its calls."""
        keys = _keys("recv", self._runner.device(), name, src, False)
        return Receiver(self._runner, Route("recv", keys, on_channel=True))

    async def empty(self, shape: int | Sequence[int], dtype: Any, *, device: Any = None) -> Any:
        """An uninitialised array in pool memory: NumPy's on the host, CuPy's on a GPU."""
        with self._runner.call("empty"):
            kind = parse_dtype(dtype)
            sizes = _parse_shape(shape)
            check_shape(sizes, kind.itemsize)
            if is_string(kind):
                raise InvalidArgumentError(f"dtype {kind} is encoded to travel, so it has no pool")
            gpu = None if device is None else parse_device(device)
            allocator, nbytes = self._backend.endpoint.allocator, math.prod(sizes) * kind.itemsize
            framework = FRAMEWORKS["numpy" if gpu is None else "cupy"]
            framework.check(kind)
            if gpu is None:
                block = await allocator.pool.allocate(nbytes)
                mark_as_users([block.region()])
            else:
                block = await allocator.devices.allocate_for_user(gpu, nbytes)
            return framework.wrap(Layout(block.address, kind, sizes, None, block, gpu))

    async def flush(self, step: Step = None, *, timeout: float | None = None) -> None:
        """Wait until what this caller has sent, in one step or in all, has been received."""
        with self._runner.call("flush", timeout):
            step = check_step(step)
            await self._runner.until_sent(step)
            await self._backend.flush(step)

    async def abort(self, step: int | str, reason: str) -> None:
        """Free a step's values, and fail its present and later calls, on every worker."""
        with self._runner.call("abort"):
            check_text("the reason", reason)
            if check_step(step) is None:
                raise InvalidArgumentError("step None cannot be aborted")
            await self._backend.abort(check_step(step), reason)

    async def cleanup(self, step: Step) -> None:
        """On this worker: fail a step's waiters, free its values and forget its abort."""
        with self._runner.call("cleanup"):
            await self._backend.cleanup(check_step(step))

    async def add_peer(self, name: str, address: str) -> None:
        """Make a worker known. It need not be up yet. A TensorFlow server is "tf://host:port"."""
        with self._runner.call("add_peer"):
            worker = DeviceName.parse(name).worker
            await self._backend.add_peer(worker, parse_peer("the address", address))

    async def remove_peer(self, name: str) -> None:
        """Undo `add_peer`, so that a worker which has gone for good is no longer dialled."""
        with self._runner.call("remove_peer"):
            await self._backend.remove_peer(DeviceName.parse(name).worker)

    async def stats(self) -> Stats:
        """A frozen snapshot of the worker."""
        with self._runner.call("stats"):
            return stats_from_wire(await self._backend.stats())

    def rendezvous(self, step: Step = None) -> Rendezvous:
        """The layer below `send` and `recv`, which takes full keys."""
        return Rendezvous(self._runner, check_step(step))

    def _route(self, verb: Literal["send", "recv"], name: str, others: Any, step: Step) -> Route:
        own = self._runner.device()
        if type(name) is str and type(others) is str and len(name) <= MAX_CACHED_LENGTH:
            route = _cached_route(verb, own, name, others)
            return route if step is None else Route(verb, route.keys, check_step(step))
        return Route(verb, _keys(verb, own, name, others, True), check_step(step))


class Rendezvous:
    """`send` and `recv` on full keys, within one step."""

    def __init__(self, runner: Runner, step: Step) -> None:
        self._runner, self.step = runner, step

    def send(
        self,
        key: Key | str,
        value: Any,
        *,
        mode: Mode = "copy",
        ttl: float | None = None,
        timeout: float | None = None,
    ) -> Pending[None]:
        """Send on a key whose source is this worker."""
        try:
            route = Route("send", [self._own(key, "src")], self.step)
        except TensorexError as error:
            return failing(error)
        return self._runner.send(route, value, mode, ttl, timeout)

    def recv(
        self,
        key: Key | str,
        *,
        out: Any = None,
        device: Any = None,
        framework: str | None = None,
        timeout: float | None = None,
    ) -> Pending[Any]:
        """Receive on a key whose destination is this worker."""
        try:
            route = Route("recv", [self._own(key, "dst")], self.step)
        except TensorexError as error:
            return failing(error)
        return self._runner.recv(route, out, device, framework, timeout, is_full_key=True)

    def _own(self, key: Key | str, end: str) -> Key:
        worker = self._runner.device().worker
        parsed = key if isinstance(key, Key) else Key.parse(key)
        if getattr(parsed, end).worker != worker:
            raise InvalidArgumentError(
                f"the {end}_device of {quoted(str(parsed))} is not on this worker, {worker}"
            )
        return parsed
