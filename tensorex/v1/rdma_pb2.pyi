from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RdmaAddress(_message.Message):
    __slots__ = ("queue_pair", "first_packet", "infiniband", "lid", "gid", "routed", "mtu", "read_depth", "max_message")
    QUEUE_PAIR_FIELD_NUMBER: _ClassVar[int]
    FIRST_PACKET_FIELD_NUMBER: _ClassVar[int]
    INFINIBAND_FIELD_NUMBER: _ClassVar[int]
    LID_FIELD_NUMBER: _ClassVar[int]
    GID_FIELD_NUMBER: _ClassVar[int]
    ROUTED_FIELD_NUMBER: _ClassVar[int]
    MTU_FIELD_NUMBER: _ClassVar[int]
    READ_DEPTH_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    queue_pair: int
    first_packet: int
    infiniband: bool
    lid: int
    gid: bytes
    routed: bool
    mtu: int
    read_depth: int
    max_message: int
    def __init__(self, queue_pair: _Optional[int] = ..., first_packet: _Optional[int] = ..., infiniband: bool = ..., lid: _Optional[int] = ..., gid: _Optional[bytes] = ..., routed: bool = ..., mtu: _Optional[int] = ..., read_depth: _Optional[int] = ..., max_message: _Optional[int] = ...) -> None: ...

class RdmaSurvey(_message.Message):
    __slots__ = ("gpu",)
    GPU_FIELD_NUMBER: _ClassVar[int]
    gpu: bytes
    def __init__(self, gpu: _Optional[bytes] = ...) -> None: ...

class RdmaDevices(_message.Message):
    __slots__ = ("devices", "problems")
    class Device(_message.Message):
        __slots__ = ("number", "name", "infiniband", "megabits_per_second", "distance")
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        INFINIBAND_FIELD_NUMBER: _ClassVar[int]
        MEGABITS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
        DISTANCE_FIELD_NUMBER: _ClassVar[int]
        number: int
        name: str
        infiniband: bool
        megabits_per_second: int
        distance: int
        def __init__(self, number: _Optional[int] = ..., name: _Optional[str] = ..., infiniband: bool = ..., megabits_per_second: _Optional[int] = ..., distance: _Optional[int] = ...) -> None: ...
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[RdmaDevices.Device]
    problems: str
    def __init__(self, devices: _Optional[_Iterable[_Union[RdmaDevices.Device, _Mapping]]] = ..., problems: _Optional[str] = ...) -> None: ...

class RdmaPath(_message.Message):
    __slots__ = ("holder_device",)
    HOLDER_DEVICE_FIELD_NUMBER: _ClassVar[int]
    holder_device: int
    def __init__(self, holder_device: _Optional[int] = ...) -> None: ...

class RdmaConnect(_message.Message):
    __slots__ = ("reader_device", "holder_device", "address")
    READER_DEVICE_FIELD_NUMBER: _ClassVar[int]
    HOLDER_DEVICE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    reader_device: int
    holder_device: int
    address: RdmaAddress
    def __init__(self, reader_device: _Optional[int] = ..., holder_device: _Optional[int] = ..., address: _Optional[_Union[RdmaAddress, _Mapping]] = ...) -> None: ...

class RdmaAccept(_message.Message):
    __slots__ = ("address", "window_bytes")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_BYTES_FIELD_NUMBER: _ClassVar[int]
    address: RdmaAddress
    window_bytes: int
    def __init__(self, address: _Optional[_Union[RdmaAddress, _Mapping]] = ..., window_bytes: _Optional[int] = ...) -> None: ...

class RdmaOptions(_message.Message):
    __slots__ = ("device", "addresses", "sizes", "keys")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    device: int
    addresses: _containers.RepeatedScalarFieldContainer[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    keys: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, device: _Optional[int] = ..., addresses: _Optional[_Iterable[int]] = ..., sizes: _Optional[_Iterable[int]] = ..., keys: _Optional[_Iterable[int]] = ...) -> None: ...

class RdmaWireEnd(_message.Message):
    __slots__ = ("address", "ring_address", "ring_key", "ring_bytes", "cargo", "answerer_device")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    RING_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    RING_KEY_FIELD_NUMBER: _ClassVar[int]
    RING_BYTES_FIELD_NUMBER: _ClassVar[int]
    CARGO_FIELD_NUMBER: _ClassVar[int]
    ANSWERER_DEVICE_FIELD_NUMBER: _ClassVar[int]
    address: RdmaAddress
    ring_address: int
    ring_key: int
    ring_bytes: int
    cargo: bool
    answerer_device: int
    def __init__(self, address: _Optional[_Union[RdmaAddress, _Mapping]] = ..., ring_address: _Optional[int] = ..., ring_key: _Optional[int] = ..., ring_bytes: _Optional[int] = ..., cargo: bool = ..., answerer_device: _Optional[int] = ...) -> None: ...

class RdmaWireTrial(_message.Message):
    __slots__ = ("passed",)
    PASSED_FIELD_NUMBER: _ClassVar[int]
    passed: bool
    def __init__(self, passed: bool = ...) -> None: ...

class RdmaNotice(_message.Message):
    __slots__ = ("posted", "want", "refused")
    POSTED_FIELD_NUMBER: _ClassVar[int]
    WANT_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    posted: RdmaOptions
    want: RdmaWant
    refused: str
    def __init__(self, posted: _Optional[_Union[RdmaOptions, _Mapping]] = ..., want: _Optional[_Union[RdmaWant, _Mapping]] = ..., refused: _Optional[str] = ...) -> None: ...

class RdmaWant(_message.Message):
    __slots__ = ("nbytes", "returned")
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    RETURNED_FIELD_NUMBER: _ClassVar[int]
    nbytes: int
    returned: int
    def __init__(self, nbytes: _Optional[int] = ..., returned: _Optional[int] = ...) -> None: ...
