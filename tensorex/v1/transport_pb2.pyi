from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Accepts(_message.Message):
    __slots__ = ("transports",)
    TRANSPORTS_FIELD_NUMBER: _ClassVar[int]
    transports: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, transports: _Optional[_Iterable[str]] = ...) -> None: ...

class GrpcOptions(_message.Message):
    __slots__ = ("content",)
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    content: bytes
    def __init__(self, content: _Optional[bytes] = ...) -> None: ...

class TcpDial(_message.Message):
    __slots__ = ("secret", "port", "wire", "extra")
    SECRET_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    WIRE_FIELD_NUMBER: _ClassVar[int]
    EXTRA_FIELD_NUMBER: _ClassVar[int]
    secret: bytes
    port: int
    wire: bool
    extra: bool
    def __init__(self, secret: _Optional[bytes] = ..., port: _Optional[int] = ..., wire: bool = ..., extra: bool = ...) -> None: ...

class TcpProgress(_message.Message):
    __slots__ = ("bytes_acked",)
    BYTES_ACKED_FIELD_NUMBER: _ClassVar[int]
    bytes_acked: int
    def __init__(self, bytes_acked: _Optional[int] = ...) -> None: ...

class TcpOptions(_message.Message):
    __slots__ = ("ticket", "connections")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    CONNECTIONS_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    connections: int
    def __init__(self, ticket: _Optional[int] = ..., connections: _Optional[int] = ...) -> None: ...

class LocalDial(_message.Message):
    __slots__ = ("name", "secret", "wire")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    WIRE_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    secret: bytes
    wire: bool
    def __init__(self, name: _Optional[bytes] = ..., secret: _Optional[bytes] = ..., wire: bool = ...) -> None: ...

class Pattern(_message.Message):
    __slots__ = ("extents", "origins")
    EXTENTS_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    extents: bytes
    origins: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, extents: _Optional[bytes] = ..., origins: _Optional[_Iterable[int]] = ...) -> None: ...

class CmaOptions(_message.Message):
    __slots__ = ("addresses", "patterns")
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    PATTERNS_FIELD_NUMBER: _ClassVar[int]
    addresses: _containers.RepeatedScalarFieldContainer[int]
    patterns: _containers.RepeatedCompositeFieldContainer[Pattern]
    def __init__(self, addresses: _Optional[_Iterable[int]] = ..., patterns: _Optional[_Iterable[_Union[Pattern, _Mapping]]] = ...) -> None: ...

class ShmOptions(_message.Message):
    __slots__ = ("ticket", "blocks", "piece_blocks", "piece_offsets", "patterns")
    class Block(_message.Message):
        __slots__ = ("slab", "offset", "size")
        SLAB_FIELD_NUMBER: _ClassVar[int]
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        slab: int
        offset: int
        size: int
        def __init__(self, slab: _Optional[int] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...
    TICKET_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PIECE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PIECE_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    PATTERNS_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    blocks: _containers.RepeatedCompositeFieldContainer[ShmOptions.Block]
    piece_blocks: _containers.RepeatedScalarFieldContainer[int]
    piece_offsets: _containers.RepeatedScalarFieldContainer[int]
    patterns: _containers.RepeatedCompositeFieldContainer[Pattern]
    def __init__(self, ticket: _Optional[int] = ..., blocks: _Optional[_Iterable[_Union[ShmOptions.Block, _Mapping]]] = ..., piece_blocks: _Optional[_Iterable[int]] = ..., piece_offsets: _Optional[_Iterable[int]] = ..., patterns: _Optional[_Iterable[_Union[Pattern, _Mapping]]] = ...) -> None: ...

class ShmMap(_message.Message):
    __slots__ = ("ticket", "slab")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SLAB_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    slab: int
    def __init__(self, ticket: _Optional[int] = ..., slab: _Optional[int] = ...) -> None: ...

class ShmBorrow(_message.Message):
    __slots__ = ("ticket", "blocks", "loans")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LOANS_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    blocks: _containers.RepeatedScalarFieldContainer[int]
    loans: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ticket: _Optional[int] = ..., blocks: _Optional[_Iterable[int]] = ..., loans: _Optional[_Iterable[int]] = ...) -> None: ...

class ShmReturn(_message.Message):
    __slots__ = ("loan", "retired")
    LOAN_FIELD_NUMBER: _ClassVar[int]
    RETIRED_FIELD_NUMBER: _ClassVar[int]
    loan: int
    retired: bool
    def __init__(self, loan: _Optional[int] = ..., retired: bool = ...) -> None: ...

class ShmForget(_message.Message):
    __slots__ = ("slab",)
    SLAB_FIELD_NUMBER: _ClassVar[int]
    slab: int
    def __init__(self, slab: _Optional[int] = ...) -> None: ...
