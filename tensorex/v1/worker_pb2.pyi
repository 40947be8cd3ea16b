from google.protobuf import any_pb2 as _any_pb2
from tensorex.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Memory(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MEMORY_HOST: _ClassVar[Memory]
    MEMORY_POOL: _ClassVar[Memory]
    MEMORY_GPU: _ClassVar[Memory]

class Parting(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PARTING_LEAVES: _ClassVar[Parting]
    PARTING_RETURNS: _ClassVar[Parting]
    PARTING_ABANDONS: _ClassVar[Parting]
MEMORY_HOST: Memory
MEMORY_POOL: Memory
MEMORY_GPU: Memory
PARTING_LEAVES: Parting
PARTING_RETURNS: Parting
PARTING_ABANDONS: Parting

class Step(_message.Message):
    __slots__ = ("number", "text")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    number: int
    text: str
    def __init__(self, number: _Optional[int] = ..., text: _Optional[str] = ...) -> None: ...

class RecvTensorRequest(_message.Message):
    __slots__ = ("step_id", "rendezvous_key", "dma_ok", "transport_options", "request_id", "step", "window", "query", "timeout")
    STEP_ID_FIELD_NUMBER: _ClassVar[int]
    RENDEZVOUS_KEY_FIELD_NUMBER: _ClassVar[int]
    DMA_OK_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    step_id: int
    rendezvous_key: str
    dma_ok: bool
    transport_options: _any_pb2.Any
    request_id: int
    step: Step
    window: int
    query: Query
    timeout: float
    def __init__(self, step_id: _Optional[int] = ..., rendezvous_key: _Optional[str] = ..., dma_ok: bool = ..., transport_options: _Optional[_Union[_any_pb2.Any, _Mapping]] = ..., request_id: _Optional[int] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., window: _Optional[int] = ..., query: _Optional[_Union[Query, _Mapping]] = ..., timeout: _Optional[float] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("if_present", "version", "read")
    IF_PRESENT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    if_present: Nothing
    version: VersionQuery
    read: Read
    def __init__(self, if_present: _Optional[_Union[Nothing, _Mapping]] = ..., version: _Optional[_Union[VersionQuery, _Mapping]] = ..., read: _Optional[_Union[Read, _Mapping]] = ...) -> None: ...

class VersionQuery(_message.Message):
    __slots__ = ("exactly", "above", "pin", "serial", "is_newer", "listing", "has_read")
    class Pin(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PIN_NONE: _ClassVar[VersionQuery.Pin]
        PIN_IT: _ClassVar[VersionQuery.Pin]
        PIN_ALL: _ClassVar[VersionQuery.Pin]
    PIN_NONE: VersionQuery.Pin
    PIN_IT: VersionQuery.Pin
    PIN_ALL: VersionQuery.Pin
    EXACTLY_FIELD_NUMBER: _ClassVar[int]
    ABOVE_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    IS_NEWER_FIELD_NUMBER: _ClassVar[int]
    LISTING_FIELD_NUMBER: _ClassVar[int]
    HAS_READ_FIELD_NUMBER: _ClassVar[int]
    exactly: int
    above: int
    pin: VersionQuery.Pin
    serial: int
    is_newer: bool
    listing: ListingQuery
    has_read: int
    def __init__(self, exactly: _Optional[int] = ..., above: _Optional[int] = ..., pin: _Optional[_Union[VersionQuery.Pin, str]] = ..., serial: _Optional[int] = ..., is_newer: bool = ..., listing: _Optional[_Union[ListingQuery, _Mapping]] = ..., has_read: _Optional[int] = ...) -> None: ...

class ListingQuery(_message.Message):
    __slots__ = ("unless", "at_once", "evict", "number")
    UNLESS_FIELD_NUMBER: _ClassVar[int]
    AT_ONCE_FIELD_NUMBER: _ClassVar[int]
    EVICT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    unless: int
    at_once: bool
    evict: _containers.RepeatedScalarFieldContainer[str]
    number: int
    def __init__(self, unless: _Optional[int] = ..., at_once: bool = ..., evict: _Optional[_Iterable[str]] = ..., number: _Optional[int] = ...) -> None: ...

class Listing(_message.Message):
    __slots__ = ("entries", "runs", "digest", "is_replacing", "withdrawn")
    class Entry(_message.Message):
        __slots__ = ("version", "serial", "group")
        VERSION_FIELD_NUMBER: _ClassVar[int]
        SERIAL_FIELD_NUMBER: _ClassVar[int]
        GROUP_FIELD_NUMBER: _ClassVar[int]
        version: int
        serial: int
        group: Group
        def __init__(self, version: _Optional[int] = ..., serial: _Optional[int] = ..., group: _Optional[_Union[Group, _Mapping]] = ...) -> None: ...
    class Run(_message.Message):
        __slots__ = ("name", "first_seen", "has_rank_zero")
        NAME_FIELD_NUMBER: _ClassVar[int]
        FIRST_SEEN_FIELD_NUMBER: _ClassVar[int]
        HAS_RANK_ZERO_FIELD_NUMBER: _ClassVar[int]
        name: str
        first_seen: int
        has_rank_zero: bool
        def __init__(self, name: _Optional[str] = ..., first_seen: _Optional[int] = ..., has_rank_zero: bool = ...) -> None: ...
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    IS_REPLACING_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[Listing.Entry]
    runs: _containers.RepeatedCompositeFieldContainer[Listing.Run]
    digest: int
    is_replacing: bool
    withdrawn: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, entries: _Optional[_Iterable[_Union[Listing.Entry, _Mapping]]] = ..., runs: _Optional[_Iterable[_Union[Listing.Run, _Mapping]]] = ..., digest: _Optional[int] = ..., is_replacing: bool = ..., withdrawn: _Optional[_Iterable[str]] = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ("rank", "size", "run")
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    rank: int
    size: int
    run: str
    def __init__(self, rank: _Optional[int] = ..., size: _Optional[int] = ..., run: _Optional[str] = ...) -> None: ...

class Edition(_message.Message):
    __slots__ = ("held", "version", "serial", "manifest", "sizes", "scalars", "listing", "readers")
    class HeldEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    HELD_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    SCALARS_FIELD_NUMBER: _ClassVar[int]
    LISTING_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    held: _containers.ScalarMap[int, int]
    version: int
    serial: int
    manifest: bytes
    sizes: _containers.RepeatedScalarFieldContainer[int]
    scalars: bytes
    listing: Listing
    readers: int
    def __init__(self, held: _Optional[_Mapping[int, int]] = ..., version: _Optional[int] = ..., serial: _Optional[int] = ..., manifest: _Optional[bytes] = ..., sizes: _Optional[_Iterable[int]] = ..., scalars: _Optional[bytes] = ..., listing: _Optional[_Union[Listing, _Mapping]] = ..., readers: _Optional[int] = ...) -> None: ...

class Read(_message.Message):
    __slots__ = ("serial", "boxes", "will_serve", "failed", "unreachable", "direct", "base", "element_bytes", "rank", "is_for_one")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    BOXES_FIELD_NUMBER: _ClassVar[int]
    WILL_SERVE_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    IS_FOR_ONE_FIELD_NUMBER: _ClassVar[int]
    serial: int
    boxes: bytes
    will_serve: bool
    failed: _containers.RepeatedScalarFieldContainer[str]
    unreachable: _containers.RepeatedScalarFieldContainer[str]
    direct: bool
    base: int
    element_bytes: int
    rank: int
    is_for_one: bool
    def __init__(self, serial: _Optional[int] = ..., boxes: _Optional[bytes] = ..., will_serve: bool = ..., failed: _Optional[_Iterable[str]] = ..., unreachable: _Optional[_Iterable[str]] = ..., direct: bool = ..., base: _Optional[int] = ..., element_bytes: _Optional[int] = ..., rank: _Optional[int] = ..., is_for_one: bool = ...) -> None: ...

class Boxes(_message.Message):
    __slots__ = ("boxes",)
    class Box(_message.Message):
        __slots__ = ("part", "offset", "shape", "strides")
        PART_FIELD_NUMBER: _ClassVar[int]
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        STRIDES_FIELD_NUMBER: _ClassVar[int]
        part: int
        offset: int
        shape: _containers.RepeatedScalarFieldContainer[int]
        strides: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, part: _Optional[int] = ..., offset: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ..., strides: _Optional[_Iterable[int]] = ...) -> None: ...
    BOXES_FIELD_NUMBER: _ClassVar[int]
    boxes: _containers.RepeatedCompositeFieldContainer[Boxes.Box]
    def __init__(self, boxes: _Optional[_Iterable[_Union[Boxes.Box, _Mapping]]] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("source", "incarnation", "sequence")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    source: str
    incarnation: int
    sequence: int
    def __init__(self, source: _Optional[str] = ..., incarnation: _Optional[int] = ..., sequence: _Optional[int] = ...) -> None: ...

class RecvTensorResponse(_message.Message):
    __slots__ = ("tensor", "is_dead", "send_start_micros", "transport_options", "require_ack", "manifest", "sizes", "scalars", "memories", "transport", "claimed", "exclusive", "transport_answer", "gpu", "arriving")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    IS_DEAD_FIELD_NUMBER: _ClassVar[int]
    SEND_START_MICROS_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    REQUIRE_ACK_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    SCALARS_FIELD_NUMBER: _ClassVar[int]
    MEMORIES_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    CLAIMED_FIELD_NUMBER: _ClassVar[int]
    EXCLUSIVE_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_ANSWER_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    ARRIVING_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.TensorProto
    is_dead: bool
    send_start_micros: int
    transport_options: _any_pb2.Any
    require_ack: bool
    manifest: bytes
    sizes: _containers.RepeatedScalarFieldContainer[int]
    scalars: bytes
    memories: _containers.RepeatedScalarFieldContainer[Memory]
    transport: str
    claimed: bool
    exclusive: bool
    transport_answer: _any_pb2.Any
    gpu: bytes
    arriving: bool
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., is_dead: bool = ..., send_start_micros: _Optional[int] = ..., transport_options: _Optional[_Union[_any_pb2.Any, _Mapping]] = ..., require_ack: bool = ..., manifest: _Optional[bytes] = ..., sizes: _Optional[_Iterable[int]] = ..., scalars: _Optional[bytes] = ..., memories: _Optional[_Iterable[_Union[Memory, str]]] = ..., transport: _Optional[str] = ..., claimed: bool = ..., exclusive: bool = ..., transport_answer: _Optional[_Union[_any_pb2.Any, _Mapping]] = ..., gpu: _Optional[bytes] = ..., arriving: bool = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("number", "manifest", "sizes", "incarnation", "source", "destination_gpu")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_GPU_FIELD_NUMBER: _ClassVar[int]
    number: int
    manifest: bytes
    sizes: _containers.RepeatedScalarFieldContainer[int]
    incarnation: int
    source: str
    destination_gpu: int
    def __init__(self, number: _Optional[int] = ..., manifest: _Optional[bytes] = ..., sizes: _Optional[_Iterable[int]] = ..., incarnation: _Optional[int] = ..., source: _Optional[str] = ..., destination_gpu: _Optional[int] = ...) -> None: ...

class MarkRecvFinishedRequest(_message.Message):
    __slots__ = ("request_id",)
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    def __init__(self, request_id: _Optional[int] = ...) -> None: ...

class MarkRecvFinishedResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Frame(_message.Message):
    __slots__ = ("greeting", "records")
    GREETING_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    greeting: Message
    records: bytes
    def __init__(self, greeting: _Optional[_Union[Message, _Mapping]] = ..., records: _Optional[bytes] = ...) -> None: ...

class Message(_message.Message):
    __slots__ = ("id", "is_reply", "hello", "error", "ping", "cancel", "switch", "description", "fetch", "await_value", "steps", "value", "window", "close_window", "transport", "claim", "settle", "abort", "revoked", "near_misses", "hint", "find_tasks", "roster", "open_channel", "unpublish", "flush", "cleanup", "add_peer", "remove_peer", "get_stats", "stats", "credit", "link")
    ID_FIELD_NUMBER: _ClassVar[int]
    IS_REPLY_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    SWITCH_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    AWAIT_VALUE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    CLOSE_WINDOW_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    SETTLE_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    REVOKED_FIELD_NUMBER: _ClassVar[int]
    NEAR_MISSES_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    FIND_TASKS_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    OPEN_CHANNEL_FIELD_NUMBER: _ClassVar[int]
    UNPUBLISH_FIELD_NUMBER: _ClassVar[int]
    FLUSH_FIELD_NUMBER: _ClassVar[int]
    CLEANUP_FIELD_NUMBER: _ClassVar[int]
    ADD_PEER_FIELD_NUMBER: _ClassVar[int]
    REMOVE_PEER_FIELD_NUMBER: _ClassVar[int]
    GET_STATS_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    LINK_FIELD_NUMBER: _ClassVar[int]
    id: int
    is_reply: bool
    hello: Hello
    error: Status
    ping: Nothing
    cancel: int
    switch: Nothing
    description: Description
    fetch: Fetch
    await_value: RecvTensorRequest
    steps: Steps
    value: RecvTensorResponse
    window: Window
    close_window: Window
    transport: TransportMessage
    claim: Claim
    settle: Settle
    abort: Abort
    revoked: Revoked
    near_misses: RecvTensorRequest
    hint: str
    find_tasks: RosterQuery
    roster: Roster
    open_channel: str
    unpublish: str
    flush: Flush
    cleanup: Step
    add_peer: AddPeer
    remove_peer: str
    get_stats: Nothing
    stats: Stats
    credit: Credit
    link: Link
    def __init__(self, id: _Optional[int] = ..., is_reply: bool = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., error: _Optional[_Union[Status, _Mapping]] = ..., ping: _Optional[_Union[Nothing, _Mapping]] = ..., cancel: _Optional[int] = ..., switch: _Optional[_Union[Nothing, _Mapping]] = ..., description: _Optional[_Union[Description, _Mapping]] = ..., fetch: _Optional[_Union[Fetch, _Mapping]] = ..., await_value: _Optional[_Union[RecvTensorRequest, _Mapping]] = ..., steps: _Optional[_Union[Steps, _Mapping]] = ..., value: _Optional[_Union[RecvTensorResponse, _Mapping]] = ..., window: _Optional[_Union[Window, _Mapping]] = ..., close_window: _Optional[_Union[Window, _Mapping]] = ..., transport: _Optional[_Union[TransportMessage, _Mapping]] = ..., claim: _Optional[_Union[Claim, _Mapping]] = ..., settle: _Optional[_Union[Settle, _Mapping]] = ..., abort: _Optional[_Union[Abort, _Mapping]] = ..., revoked: _Optional[_Union[Revoked, _Mapping]] = ..., near_misses: _Optional[_Union[RecvTensorRequest, _Mapping]] = ..., hint: _Optional[str] = ..., find_tasks: _Optional[_Union[RosterQuery, _Mapping]] = ..., roster: _Optional[_Union[Roster, _Mapping]] = ..., open_channel: _Optional[str] = ..., unpublish: _Optional[str] = ..., flush: _Optional[_Union[Flush, _Mapping]] = ..., cleanup: _Optional[_Union[Step, _Mapping]] = ..., add_peer: _Optional[_Union[AddPeer, _Mapping]] = ..., remove_peer: _Optional[str] = ..., get_stats: _Optional[_Union[Nothing, _Mapping]] = ..., stats: _Optional[_Union[Stats, _Mapping]] = ..., credit: _Optional[_Union[Credit, _Mapping]] = ..., link: _Optional[_Union[Link, _Mapping]] = ...) -> None: ...

class Nothing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RosterQuery(_message.Message):
    __slots__ = ("job", "known", "wait")
    JOB_FIELD_NUMBER: _ClassVar[int]
    KNOWN_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    job: str
    known: int
    wait: bool
    def __init__(self, job: _Optional[str] = ..., known: _Optional[int] = ..., wait: bool = ...) -> None: ...

class Roster(_message.Message):
    __slots__ = ("tasks", "digest", "problem")
    class Task(_message.Message):
        __slots__ = ("name", "incarnation", "address")
        NAME_FIELD_NUMBER: _ClassVar[int]
        INCARNATION_FIELD_NUMBER: _ClassVar[int]
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        name: str
        incarnation: int
        address: str
        def __init__(self, name: _Optional[str] = ..., incarnation: _Optional[int] = ..., address: _Optional[str] = ...) -> None: ...
    TASKS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    tasks: _containers.RepeatedCompositeFieldContainer[Roster.Task]
    digest: int
    problem: Status
    def __init__(self, tasks: _Optional[_Iterable[_Union[Roster.Task, _Mapping]]] = ..., digest: _Optional[int] = ..., problem: _Optional[_Union[Status, _Mapping]] = ...) -> None: ...

class Link(_message.Message):
    __slots__ = ("worker", "is_slow")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    IS_SLOW_FIELD_NUMBER: _ClassVar[int]
    worker: str
    is_slow: bool
    def __init__(self, worker: _Optional[str] = ..., is_slow: bool = ...) -> None: ...

class Steps(_message.Message):
    __slots__ = ("key", "from_start", "hashes")
    KEY_FIELD_NUMBER: _ClassVar[int]
    FROM_START_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    key: str
    from_start: bool
    hashes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, key: _Optional[str] = ..., from_start: bool = ..., hashes: _Optional[_Iterable[int]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("name", "incarnation", "address", "transports", "uptime", "expects", "unavailable", "protocol", "newest_protocol")
    class UnavailableEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TRANSPORTS_FIELD_NUMBER: _ClassVar[int]
    UPTIME_FIELD_NUMBER: _ClassVar[int]
    EXPECTS_FIELD_NUMBER: _ClassVar[int]
    UNAVAILABLE_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    NEWEST_PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    name: str
    incarnation: int
    address: str
    transports: _containers.RepeatedScalarFieldContainer[str]
    uptime: float
    expects: str
    unavailable: _containers.ScalarMap[str, str]
    protocol: int
    newest_protocol: int
    def __init__(self, name: _Optional[str] = ..., incarnation: _Optional[int] = ..., address: _Optional[str] = ..., transports: _Optional[_Iterable[str]] = ..., uptime: _Optional[float] = ..., expects: _Optional[str] = ..., unavailable: _Optional[_Mapping[str, str]] = ..., protocol: _Optional[int] = ..., newest_protocol: _Optional[int] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("type", "message")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    type: str
    message: str
    def __init__(self, type: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Fetch(_message.Message):
    __slots__ = ("request_id", "sequence", "gpu")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    sequence: int
    gpu: bytes
    def __init__(self, request_id: _Optional[int] = ..., sequence: _Optional[int] = ..., gpu: _Optional[bytes] = ...) -> None: ...

class Window(_message.Message):
    __slots__ = ("request_id", "sequence", "window", "transport", "may_stage", "parts", "offsets", "sizes", "path")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    MAY_STAGE_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    sequence: int
    window: int
    transport: str
    may_stage: bool
    parts: _containers.RepeatedScalarFieldContainer[int]
    offsets: _containers.RepeatedScalarFieldContainer[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    path: _any_pb2.Any
    def __init__(self, request_id: _Optional[int] = ..., sequence: _Optional[int] = ..., window: _Optional[int] = ..., transport: _Optional[str] = ..., may_stage: bool = ..., parts: _Optional[_Iterable[int]] = ..., offsets: _Optional[_Iterable[int]] = ..., sizes: _Optional[_Iterable[int]] = ..., path: _Optional[_Union[_any_pb2.Any, _Mapping]] = ...) -> None: ...

class TransportMessage(_message.Message):
    __slots__ = ("transport", "body")
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    transport: str
    body: _any_pb2.Any
    def __init__(self, transport: _Optional[str] = ..., body: _Optional[_Union[_any_pb2.Any, _Mapping]] = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("request_id", "sequence", "adopted")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ADOPTED_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    sequence: int
    adopted: bool
    def __init__(self, request_id: _Optional[int] = ..., sequence: _Optional[int] = ..., adopted: bool = ...) -> None: ...

class Revoked(_message.Message):
    __slots__ = ("request_id", "sequence", "error")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    sequence: int
    error: Status
    def __init__(self, request_id: _Optional[int] = ..., sequence: _Optional[int] = ..., error: _Optional[_Union[Status, _Mapping]] = ...) -> None: ...

class Settle(_message.Message):
    __slots__ = ("request_id", "done", "receipt", "parting", "lend")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    PARTING_FIELD_NUMBER: _ClassVar[int]
    LEND_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    done: bool
    receipt: Receipt
    parting: Parting
    lend: bytes
    def __init__(self, request_id: _Optional[int] = ..., done: bool = ..., receipt: _Optional[_Union[Receipt, _Mapping]] = ..., parting: _Optional[_Union[Parting, str]] = ..., lend: _Optional[bytes] = ...) -> None: ...

class Abort(_message.Message):
    __slots__ = ("step", "reason", "id", "informed")
    STEP_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    INFORMED_FIELD_NUMBER: _ClassVar[int]
    step: Step
    reason: str
    id: int
    informed: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, step: _Optional[_Union[Step, _Mapping]] = ..., reason: _Optional[str] = ..., id: _Optional[int] = ..., informed: _Optional[_Iterable[int]] = ...) -> None: ...

class Send(_message.Message):
    __slots__ = ("keys", "step", "ttl", "lend", "value", "on_channel", "version", "keep", "group", "readers")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    LEND_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    ON_CHANNEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[str]
    step: Step
    ttl: float
    lend: bool
    value: RecvTensorResponse
    on_channel: bool
    version: int
    keep: int
    group: Group
    readers: int
    def __init__(self, keys: _Optional[_Iterable[str]] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., ttl: _Optional[float] = ..., lend: bool = ..., value: _Optional[_Union[RecvTensorResponse, _Mapping]] = ..., on_channel: bool = ..., version: _Optional[int] = ..., keep: _Optional[int] = ..., group: _Optional[_Union[Group, _Mapping]] = ..., readers: _Optional[int] = ...) -> None: ...

class Credit(_message.Message):
    __slots__ = ("nbytes",)
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    nbytes: int
    def __init__(self, nbytes: _Optional[int] = ...) -> None: ...

class Flush(_message.Message):
    __slots__ = ("step", "request_id")
    STEP_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    step: Step
    request_id: int
    def __init__(self, step: _Optional[_Union[Step, _Mapping]] = ..., request_id: _Optional[int] = ...) -> None: ...

class AddPeer(_message.Message):
    __slots__ = ("name", "address")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    name: str
    address: str
    def __init__(self, name: _Optional[str] = ..., address: _Optional[str] = ...) -> None: ...

class Stats(_message.Message):
    __slots__ = ("buffered_bytes", "leases", "bytes_received", "client_bytes_received", "peers", "values", "waiters", "pool_bytes", "buffered_device_bytes", "device_pool_bytes", "versions", "cached_bytes", "bytes_sent", "memory", "headroom_bytes", "idle_bytes", "shared_bytes", "nic_bytes_received")
    class Peer(_message.Message):
        __slots__ = ("name", "address", "connected", "incarnation", "transports", "refused", "transport", "wire", "problem")
        class RefusedEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        NAME_FIELD_NUMBER: _ClassVar[int]
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        CONNECTED_FIELD_NUMBER: _ClassVar[int]
        INCARNATION_FIELD_NUMBER: _ClassVar[int]
        TRANSPORTS_FIELD_NUMBER: _ClassVar[int]
        REFUSED_FIELD_NUMBER: _ClassVar[int]
        TRANSPORT_FIELD_NUMBER: _ClassVar[int]
        WIRE_FIELD_NUMBER: _ClassVar[int]
        PROBLEM_FIELD_NUMBER: _ClassVar[int]
        name: str
        address: str
        connected: bool
        incarnation: int
        transports: _containers.RepeatedScalarFieldContainer[str]
        refused: _containers.ScalarMap[str, str]
        transport: str
        wire: str
        problem: str
        def __init__(self, name: _Optional[str] = ..., address: _Optional[str] = ..., connected: bool = ..., incarnation: _Optional[int] = ..., transports: _Optional[_Iterable[str]] = ..., refused: _Optional[_Mapping[str, str]] = ..., transport: _Optional[str] = ..., wire: _Optional[str] = ..., problem: _Optional[str] = ...) -> None: ...
    class Value(_message.Message):
        __slots__ = ("key", "step", "nbytes", "age", "leased")
        KEY_FIELD_NUMBER: _ClassVar[int]
        STEP_FIELD_NUMBER: _ClassVar[int]
        NBYTES_FIELD_NUMBER: _ClassVar[int]
        AGE_FIELD_NUMBER: _ClassVar[int]
        LEASED_FIELD_NUMBER: _ClassVar[int]
        key: str
        step: Step
        nbytes: int
        age: float
        leased: bool
        def __init__(self, key: _Optional[str] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., nbytes: _Optional[int] = ..., age: _Optional[float] = ..., leased: bool = ...) -> None: ...
    class Waiter(_message.Message):
        __slots__ = ("key", "step", "age")
        KEY_FIELD_NUMBER: _ClassVar[int]
        STEP_FIELD_NUMBER: _ClassVar[int]
        AGE_FIELD_NUMBER: _ClassVar[int]
        key: str
        step: Step
        age: float
        def __init__(self, key: _Optional[str] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., age: _Optional[float] = ...) -> None: ...
    class Version(_message.Message):
        __slots__ = ("name", "version", "nbytes", "pins", "group")
        NAME_FIELD_NUMBER: _ClassVar[int]
        VERSION_FIELD_NUMBER: _ClassVar[int]
        NBYTES_FIELD_NUMBER: _ClassVar[int]
        PINS_FIELD_NUMBER: _ClassVar[int]
        GROUP_FIELD_NUMBER: _ClassVar[int]
        name: str
        version: int
        nbytes: int
        pins: int
        group: Group
        def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., nbytes: _Optional[int] = ..., pins: _Optional[int] = ..., group: _Optional[_Union[Group, _Mapping]] = ...) -> None: ...
    class BytesReceivedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class ClientBytesReceivedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class NicBytesReceivedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    BUFFERED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    CLIENT_BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    WAITERS_FIELD_NUMBER: _ClassVar[int]
    POOL_BYTES_FIELD_NUMBER: _ClassVar[int]
    BUFFERED_DEVICE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_POOL_BYTES_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    CACHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    HEADROOM_BYTES_FIELD_NUMBER: _ClassVar[int]
    IDLE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHARED_BYTES_FIELD_NUMBER: _ClassVar[int]
    NIC_BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    buffered_bytes: int
    leases: int
    bytes_received: _containers.ScalarMap[str, int]
    client_bytes_received: _containers.ScalarMap[str, int]
    peers: _containers.RepeatedCompositeFieldContainer[Stats.Peer]
    values: _containers.RepeatedCompositeFieldContainer[Stats.Value]
    waiters: _containers.RepeatedCompositeFieldContainer[Stats.Waiter]
    pool_bytes: int
    buffered_device_bytes: int
    device_pool_bytes: int
    versions: _containers.RepeatedCompositeFieldContainer[Stats.Version]
    cached_bytes: int
    bytes_sent: int
    memory: int
    headroom_bytes: int
    idle_bytes: int
    shared_bytes: int
    nic_bytes_received: _containers.ScalarMap[str, int]
    def __init__(self, buffered_bytes: _Optional[int] = ..., leases: _Optional[int] = ..., bytes_received: _Optional[_Mapping[str, int]] = ..., client_bytes_received: _Optional[_Mapping[str, int]] = ..., peers: _Optional[_Iterable[_Union[Stats.Peer, _Mapping]]] = ..., values: _Optional[_Iterable[_Union[Stats.Value, _Mapping]]] = ..., waiters: _Optional[_Iterable[_Union[Stats.Waiter, _Mapping]]] = ..., pool_bytes: _Optional[int] = ..., buffered_device_bytes: _Optional[int] = ..., device_pool_bytes: _Optional[int] = ..., versions: _Optional[_Iterable[_Union[Stats.Version, _Mapping]]] = ..., cached_bytes: _Optional[int] = ..., bytes_sent: _Optional[int] = ..., memory: _Optional[int] = ..., headroom_bytes: _Optional[int] = ..., idle_bytes: _Optional[int] = ..., shared_bytes: _Optional[int] = ..., nic_bytes_received: _Optional[_Mapping[str, int]] = ...) -> None: ...
