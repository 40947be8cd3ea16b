"""A wire carries a session's frames. A busy session leaves gRPC for one that costs a tenth."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol

from tensorex.errors import ProtocolError
from tensorex.memory.regions import Region


class EagerData(NamedTuple):
    """The regions that were pushed with a frame, at the offsets that `lay_out` gives them."""

    region: Region  # on the host; the wire does not reuse it while it is referenced
    keepable: bool  # it is pool memory of the receiver's own, which a user may keep


class Sink(Protocol):
    def on_frame(self, frame: bytes, eager_data: EagerData | None) -> None: ...

    def close(self) -> None:
        """The wire broke."""

    def refuse(self, error: ProtocolError) -> None:
        """The wire brought something malformed."""


class Wire(ABC):
    """Carries frames both ways, whole and in order. Every call is made on the event loop."""

    # False if `send` may read the eager data after it has returned. The receiver of lent memory
    # must then claim it, as after any one-sided read.
    copies_eager_data: ClassVar[bool] = True
    # True if a read fills a `recv`'s target with no copy, which eager data cannot do. Then only a
    # channel's values, which travel ahead of their `recv`, are sent as eager data.
    prefers_reads: ClassVar[bool] = False

    @property
    def outlives_this_process(self) -> bool:
        """Whether the other end would get every frame that was sent, were this one killed now."""
        return False

    @abstractmethod
    def start(self, sink: Sink) -> None:
        """Deliver frames from now on, beginning with those that came before."""

    def poll(self) -> bool:
        """Deliver what has come, before the loop has noticed it. False if nothing had."""
        return False

    def takes(self, regions: Sequence[Region]) -> bool:
        """Whether a value of over SMALL_BYTES can be the eager data of the next frame."""
        return False

    @abstractmethod
    def send(self, frame: bytes, eager_data: Sequence[Region] = ()) -> None:
        """Send a frame of any size now, or queue it. This neither raises nor calls the sink."""

    @abstractmethod
    async def drain(self) -> None:
        """Wait until nothing is queued, or the wire has closed."""

    @abstractmethod
    def close(self) -> None:
        """Drop what is queued, and deliver no more. Eager data that was delivered stays valid."""
