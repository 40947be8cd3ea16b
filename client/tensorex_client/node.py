"""The calls that a daemon's client and an embedded worker both offer."""

from __future__ import annotations

import asyncio
import math
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar, get_args

import numpy as np

from tensorex.dtypes import is_string, parse_dtype
from tensorex.errors import (
    InvalidArgumentError,
    NotFoundError,
    TensorexError,
)
from tensorex.frameworks import FRAMEWORKS
from tensorex.keys import ANY_INCARNATION, Key, Step, check_step, check_text
from tensorex.landing import Landing
from tensorex.memory.gpu.driver import parse_device
from tensorex.memory.layouts import Layout
from tensorex.names import DeviceName, WorkerName
from tensorex.quantities import check_seconds
from tensorex.stats import Stats, stats_from_wire
from tensorex.v1 import worker_pb2 as pb
from tensorex.v1.tensor_pb2 import Manifest
from tensorex.values import Outgoing
from tensorex_client.addresses import Address
from tensorex_client.delivery import Delivery, Use
from tensorex_client.lifecycle import Lifecycle, about

T = TypeVar("T")
P = ParamSpec("P")
Mode: TypeAlias = Literal["copy", "lend", "give"]
Call: TypeAlias = Coroutine[Any, Any, T]


@dataclass(eq=False)
class Dispatch:
    """One `send`, checked."""

    keys: list[Key]
    step: Step
    value: Outgoing
    mode: Mode
    ttl: float | None
    in_doubt: bool = False  # it failed, but a receiver may have the value


def _eager(prepare: Callable[P, Call[T]]) -> Callable[P, Call[T]]:
    """Read the arguments at the call, on the caller's thread, but raise only at the await."""

    async def fail(error: TensorexError) -> T:
        raise error

    @wraps(prepare)
    def call(*args: P.args, **kwargs: P.kwargs) -> Call[T]:
        try:
            return prepare(*args, **kwargs)
        except TensorexError as error:
            return fail(error)

    return call


def _label(verb: str, name: str, peers: Iterable[DeviceName], step: Step) -> str:
    whom = ", ".join(str(peer.worker) for peer in peers)
    when = "" if step is None else f" in step {step!r}"
    return f"{verb} {name!r} {'to' if verb == 'send' else 'from'} {whom}{when}"


class Node(Lifecycle):
    """What `tensorex.connect` and `tensorex.Worker` give."""

    _device: DeviceName

    def __init__(self) -> None:
        super().__init__()
        self._sends: dict[asyncio.Future[None], Step] = {}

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

    @_eager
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
        """Send a tensor, or a tree of them, to one worker or to several.

        `copy` returns once a snapshot is buffered. `lend` takes no snapshot and returns once the
        value has been received. `give` takes none either, and the caller never touches the value
        again. A value that is unclaimed after `ttl` seconds is dropped.
        """
        self._check_open()
        names: list[Any] = list(to) if isinstance(to, list | tuple | set | frozenset) else [to]
        devices = [DeviceName.parse(each) for each in names]
        if not devices or len({device.worker for device in devices}) < len(devices):
            raise InvalidArgumentError(f"`to` must name one or more different workers, not {to!r}")
        keys = [Key(self._device, ANY_INCARNATION, device, name) for device in devices]
        return self._prepare_send(keys, value, step, mode, ttl, timeout)

    @_eager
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
        """Wait for the next value under a name, and return it, or fill `out` and return that."""
        self._check_open()
        key = Key(DeviceName.parse(src), ANY_INCARNATION, self._device, name)
        landing = partial(Landing, out, device, framework, key.dst.gpu, full_key=False)
        return self._prepare_recv(key, step, landing, timeout)

    async def empty(self, shape: int | Sequence[int], dtype: Any, *, device: Any = None) -> Any:
        """An uninitialised array in pool memory: NumPy's on the host, CuPy's on a GPU."""
        with self._call("empty"):
            kind = parse_dtype(dtype)
            try:
                sizes = np.broadcast_to(np.empty((), kind), shape).shape
            except (OverflowError, TypeError, ValueError) as error:
                raise InvalidArgumentError(f"{shape!r} is not a shape: {error}") from None
            if is_string(kind):
                raise InvalidArgumentError(f"dtype {kind} is encoded to travel, so it has no pool")
            gpu = None if device is None else parse_device(device)
            space, nbytes = self._endpoint.space, math.prod(sizes) * kind.itemsize
            framework = FRAMEWORKS["numpy" if gpu is None else "cupy"]
            framework.check(kind)
            if gpu is None:
                block = await space.pool.allocate(nbytes)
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
        """Make a worker known. It need not be up yet."""
        with self._call("add_peer"):
            worker = DeviceName.parse(name).worker
            await self._add_peer(worker, Address.parse("the address", address))

    async def stats(self) -> Stats:
        """A frozen snapshot of the worker."""
        with self._call("stats"):
            return stats_from_wire(await self._stats())

    def rendezvous(self, step: Step = None) -> Rendezvous:
        """The layer below `send` and `recv`, which takes full keys."""
        return Rendezvous(self, check_step(step))

    def _prepare_send(
        self, keys: list[Key], value: Any, step: Step, mode: Mode, ttl: Any, timeout: Any
    ) -> Call[None]:
        what = _label("send", keys[0].name, (key.dst for key in keys), step)
        with about(what):
            if mode not in get_args(Mode):
                raise InvalidArgumentError(f"mode must be 'copy', 'lend' or 'give', not {mode!r}")
            seconds = check_seconds("ttl", ttl)
            dispatch = Dispatch(keys, check_step(step), Outgoing(value), mode, seconds)
        return self._send(what, dispatch, timeout)

    async def _send(self, what: str, dispatch: Dispatch, timeout: float | None) -> None:
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._sends[ended] = dispatch.step
        try:
            with self._call(what, timeout, lingers=True):
                await self._dispatch(dispatch)
        except TensorexError as error:
            if dispatch.in_doubt:
                doubt = "whether it was delivered cannot be known"
                if dispatch.mode == "give":
                    doubt += ", so its memory stays given"
                raise error.reworded(f"{error}; {doubt}") from None
            raise
        finally:
            del self._sends[ended]
            ended.set_result(None)

    async def _sends_settled(self, step: Step = None) -> None:
        if running := [ended for ended, its in self._sends.items() if step in (None, its)]:
            await asyncio.wait(running)

    def _prepare_recv(
        self, key: Key, step: Step, landing: Callable[[], Landing], timeout: Any
    ) -> Call[Any]:
        what = _label("recv", key.name, [key.src], step)
        with about(what):
            return self._recv(what, key, check_step(step), landing(), timeout)

    async def _recv(
        self, what: str, key: Key, step: Step, landing: Landing, timeout: float | None
    ) -> Any:
        async def land(delivery: Delivery) -> Any:
            manifest = Manifest.FromString(delivery.manifest)
            if manifest.expired:
                await delivery.consume()
                raise NotFoundError("the value expired: its ttl ran out before this call")
            plan = await landing.plan(manifest, delivery.destination_gpu, delivery.space)
            regions = await delivery.fill(plan.targets)
            await delivery.claim()
            value = await plan.finish(regions, delivery.space)
            await delivery.consume()
            return value

        with self._call(what, timeout):
            return await self._receive(key, step, land, await landing.gpu_uuid())

    @abstractmethod
    async def _dispatch(self, dispatch: Dispatch) -> None: ...

    @abstractmethod
    async def _receive(self, key: Key, step: Step, use: Use[T], gpu: bytes) -> T: ...

    @abstractmethod
    async def _flush(self, step: Step) -> None: ...

    @abstractmethod
    async def _abort(self, step: Step, reason: str) -> None: ...

    @abstractmethod
    async def _cleanup(self, step: Step) -> None: ...

    @abstractmethod
    async def _add_peer(self, name: WorkerName, address: Address) -> None: ...

    @abstractmethod
    async def _stats(self) -> pb.Stats: ...


class Rendezvous:
    """`send` and `recv` on full keys, within one step."""

    def __init__(self, node: Node, step: Step) -> None:
        self._node, self.step = node, step

    @_eager
    def send(
        self,
        key: Key | str,
        value: Any,
        *,
        mode: Mode = "copy",
        ttl: float | None = None,
        timeout: float | None = None,
    ) -> Call[None]:
        """Send on a key whose source is this worker."""
        keys = [self._own(key, "src")]
        return self._node._prepare_send(keys, value, self.step, mode, ttl, timeout)

    @_eager
    def recv(
        self,
        key: Key | str,
        *,
        out: Any = None,
        device: Any = None,
        framework: str | None = None,
        timeout: float | None = None,
    ) -> Call[Any]:
        """Receive on a key whose destination is this worker."""
        own = self._own(key, "dst")
        landing = partial(Landing, out, device, framework, own.dst.gpu, full_key=True)
        return self._node._prepare_recv(own, self.step, landing, timeout)

    def _own(self, key: Key | str, end: str) -> Key:
        self._node._check_open()
        parsed = key if isinstance(key, Key) else Key.parse(key)
        if getattr(parsed, end).worker != self._node._device.worker:
            raise InvalidArgumentError(
                f"the {end}_device of {str(parsed)!r} is not on this worker, {self._node.name}"
            )
        return parsed
