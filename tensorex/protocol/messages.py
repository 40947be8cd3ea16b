"""What a frame is made of. The messages that every value needs have a fixed header of their own,
because protobuf would cost more than the rest of a small value's way."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import TypeAlias

from tensorex.transports.wire import EagerData

# The kind, flags, a description's number, the sizes of the protobuf body and of the content that
# follow, a request id and a sequence number.
_HEADER = struct.Struct("<BBHIIQQ")
pack_header, unpack_header, HEADER_BYTES = _HEADER.pack, _HEADER.unpack_from, _HEADER.size

MESSAGE = 0  # the body is a Message
REQUEST = 1  # a RecvTensorRequest
VALUE = 2  # a leased value, and a RecvTensorResponse unless that would be empty
ACK = 3
SEND = 4  # a client's value, and a Send. The sequence number is the id of the reply.

# The flags of a VALUE or a SEND. With none, the body says where to read it.
CONTENT = 1  # its bytes follow the body
CARGO = 2  # its bytes are the frame's cargo
CLAIMED = 4  # they were copied while the lease stood
ANNOUNCED = 8  # a daemon has not read it yet: ask with a Fetch

DESCRIPTIONS = 128  # that each end remembers

LeaseId: TypeAlias = tuple[int, int]  # a request id, and the sequence number of a VALUE
PROBE_LEASE: LeaseId = (0, 0)

# Takes the flags, description, request id, sequence number, body, content and cargo.
RecordHandler: TypeAlias = Callable[[int, int, int, int, bytes, bytes, EagerData | None], object]


def record(kind: int, body: bytes, request_id: int = 0) -> bytes:
    return pack_header(kind, 0, 0, len(body), 0, request_id, 0) + body
