"""The interface that every transport implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeVar

from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.message import DecodeError, Message

from tensorex.errors import (
    NeedsStagingError,
    ResourceExhaustedError,
    TensorexError,
    TransportError,
    UnavailableError,
)
from tensorex.memory.allocator import Allocator
from tensorex.memory.regions import Region
from tensorex.memory.staging import BUFFER_BYTES
from tensorex.quoting import quoted
from tensorex.tls import Tls
from tensorex.transports.wire import Wire

M = TypeVar("M", bound=Message)


@dataclass(frozen=True)
class TransportContext:
    """What a transport may know of the worker or client that it serves."""

    allocator: Allocator
    listen_ip: str | None = None  # None for a client, which opens no port
    data_port: int = 0
    tls: Tls | None = None
    tcp_connections: int | None = None  # None leaves their number to the transport


class ControlChannel(Protocol):
    """A manager's way to its peer, the manager at the other end, over the authenticated session."""

    @property
    def dialed_ip(self) -> str | None:
        """The peer's address, if this end dialled it. If not, only the peer can connect."""

    @property
    def dialed_name(self) -> str:
        """The name that the peer's certificate must bear, if this end dialled it."""

    @property
    def is_first_release(self) -> bool:
        """Whether the peer is that old, and so knows neither extents nor paths."""

    async def ask(self, question: Message) -> Packed:
        """Have the peer `answer`, and return what it says or raise what it raises."""

    def tell(self, message: Message) -> None:
        """Have the peer `answer`, in order with questions, and do not wait."""

    def tell_by_grpc(self, message: Message) -> None:
        """The same, but never on the wire, and so in no order with other messages."""

    async def ping(self) -> None:
        """Wait for a turn of the peer's loop."""

    def accept_wire(self, wire: Wire) -> None:
        """Hand over this end of the wire that the peer is opening. The session closes it."""


class Transport(ABC):
    """One way to move bytes, with what all of its managers share."""

    name: ClassVar[str]

    def __init__(self, context: TransportContext) -> None:
        self.context = context

    @staticmethod
    def has_device() -> bool:
        """Whether this machine has hardware for it, whether or not it can start."""
        return False

    async def start(self) -> None:  # noqa: B027
        """Raise TransportError, with the reason, if it cannot work on this machine."""

    async def stop(self) -> None:  # noqa: B027
        """Release what `start` took. Every manager has been stopped."""

    @abstractmethod
    def manager(self, control: ControlChannel) -> RemoteMemoryManager: ...

    def bytes_received_by_nic(self) -> dict[str, int]:
        """Empty, unless the transport chooses its NICs itself."""
        return {}


class ReadPath(Protocol):
    """One of the ways by which a transport can read from its peer. Most have only the manager."""

    @property
    def request(self) -> Message | None:
        """What names the path to the holder's `offer_on`."""

    async def tensor_from_transport_options(
        self, options: Packed, targets: Sequence[Region]
    ) -> None: ...


class Striping:
    """How one read is divided among paths. A stripe is a read window that is never staged."""

    stripe_bytes: int | None = None  # None leaves the read whole
    in_flight = 1  # how many stripes are read at once

    def __init__(self, only_path: ReadPath) -> None:
        self._only_path = only_path

    async def carry(self, stripe: int, read: Callable[[ReadPath], Awaitable[None]]) -> None:
        """Call `read` with the path of a stripe, and again with another if that path breaks."""
        await read(self._only_path)


class RemoteMemoryManager(ABC):
    """One transport towards one peer, for the life of one session.

    Either end may hold or read. A holder offers regions, and a reader fills as many regions of the
    same sizes, none of them empty. A holder may take its memory back at any time. A read may then
    bring wrong bytes, as long as it does not crash, because the reader's claim will fail.

    Either side raises NeedsStagingError for memory that it cannot reach, or that is so finely
    scattered that a copy is quicker. The transfer is then repeated in windows of `window_bytes`,
    and a window that raises it again goes through a staging buffer.
    A transport that reaches GPU memory waits for each region's ready event.
    After a TransportError the transfer is tried once more, so a manager mends its own connections.
    """

    window_bytes: int = BUFFER_BYTES
    gpu_only: ClassVar[bool] = False  # it stages on the GPU, and its first transfer is its trial
    request: Message | None = None  # as a ReadPath

    def __init__(self, control: ControlChannel) -> None:
        self.control = control

    async def start(self) -> None:  # noqa: B027
        """Get ready to read from the peer, or raise TransportError with the reason.

        A trial transfer follows. If either fails, this may be called again much later.
        """

    async def stop(self) -> None:  # noqa: B027
        """Fail the transfers in progress, and release everything."""

    def hear(self, message: Packed) -> bool:
        """Handle at once a message that nothing may overtake. False leaves it to `answer`."""
        return False

    async def answer(self, question: Packed) -> Message | None:
        """Handle what the peer asked or told."""
        raise TransportError(f"unexpected transport message {quoted(question.type_url)}")

    @abstractmethod
    def transport_options_from_tensor(
        self, regions: Sequence[Region]
    ) -> AbstractAsyncContextManager[Message]:
        """Offer regions to the peer for as long as the context lasts."""

    def offer_on(
        self, path: Packed, regions: Sequence[Region]
    ) -> AbstractAsyncContextManager[Message]:
        """The same, on the path that the reader has named, if it has named one."""
        return self.transport_options_from_tensor(regions)

    @abstractmethod
    async def tensor_from_transport_options(
        self, options: Packed, targets: Sequence[Region]
    ) -> None:
        """Fill the targets from an offer. However it ends, nothing writes to them afterwards."""

    async def striping(self, holder_gpu: bytes, targets: Sequence[Region]) -> Striping:
        """`holder_gpu` is the UUID of the GPU that the value lies on, or is empty."""
        return Striping(self)

    async def open_wire(self) -> Wire:
        """A wire to the peer, which has passed its end to `accept_wire` by now.

        Only the end that dialled calls this, whether or not either end has called `start`.
        """
        raise TransportError("this transport has no wire")

    async def borrow(self, options: Packed, sizes: Sequence[int]) -> list[Region]:
        """Keep the offered pool memory itself, with no copy."""
        raise TransportError("this transport cannot hand memory over")


class PromptManager(RemoteMemoryManager):
    """A manager that makes an offer without waiting, so that it goes in the value's message."""

    @abstractmethod
    def offer(self, regions: Sequence[Region]) -> tuple[Message, Callable[[], object]]:
        """The options, and the function that ends the offer."""

    @asynccontextmanager
    async def transport_options_from_tensor(
        self, regions: Sequence[Region]
    ) -> AsyncIterator[Message]:
        options, end = self.offer(regions)
        try:
            yield options
        finally:
            end()


def pack(message: Message | None) -> Packed:
    packed = Packed()
    if message is not None:
        packed.Pack(message)
    return packed


def holds(packed: Packed, kind: type[Message]) -> bool:
    return packed.TypeName() == kind.DESCRIPTOR.full_name


def unpack(packed: Packed, kind: type[M]) -> M:
    message = kind()
    try:
        is_right = packed.Unpack(message)
    except DecodeError:
        raise TransportError(f"the peer sent a malformed {kind.__name__}") from None
    if not is_right:
        raise TransportError(f"expected {kind.__name__}, but got {quoted(packed.type_url)}")
    return message


def as_transport_error(error: OSError | ResourceExhaustedError) -> TensorexError:
    """What this end lacks, another transport may not need, so the other end is to try the next."""
    if isinstance(error, UnavailableError):
        return error
    return TransportError(f"at the other end, {error}")


def require_host(regions: Sequence[Region]) -> None:
    if any(region.gpu is not None for region in regions):
        raise NeedsStagingError("this transport reaches host memory only")
