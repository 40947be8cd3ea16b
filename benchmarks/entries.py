"""Who is measured: each entry is an adapter with its options."""

from __future__ import annotations

from dataclasses import dataclass, field

from cases import CASES, MIB

PLACEMENTS = {"same-host": "One host", "tcp": "TCP"}
BOTH, HOST_ONLY, TCP_ONLY = tuple(PLACEMENTS), ("same-host",), ("tcp",)


@dataclass(frozen=True)
class Entry:
    title: str
    module: str
    options: dict[str, str] = field(default_factory=dict)
    placements: tuple[str, ...] = BOTH
    cases: tuple[str, ...] = tuple(CASES)  # those that it runs unless others are named
    in_all: bool = True


ENTRIES = {
    "tensorex": Entry("tensorex, `lend` into `out`", "tensorex_workers"),
    "tensorex-copy": Entry(
        "tensorex, `copy` into `out`", "tensorex_workers", {"mode": "copy"}, cases=("1KiB",)
    ),
    "tensorex-channel": Entry(
        "tensorex, channel, `lend` into `out`",
        "tensorex_channel",
        cases=("1KiB", "1MiB", "16MiB", "10000x4KiB"),
    ),
    "tensorex-channel-copy": Entry(
        "tensorex, channel, `copy` into `out`",
        "tensorex_channel",
        {"mode": "copy"},
        cases=("1KiB",),
    ),
    "tensorex-names": Entry(
        "tensorex, a name for each tensor", "tensorex_names", cases=("10000x4KiB",)
    ),
    "tensorex-give": Entry(
        "tensorex, `give` from `empty()`",
        "tensorex_give",
        {"mode": "give", "out": "0"},
        HOST_ONLY,
        cases=("256MiB",),
    ),
    "tensorex-daemons": Entry(
        "tensorex, two daemons, `copy`", "tensorex_daemons", {"mode": "copy", "out": "0"}
    ),
    "tensorex-tls": Entry(
        "tensorex, mutual TLS", "tensorex_tls", placements=TCP_ONLY, cases=("1KiB", "16MiB")
    ),
    "nixl-tuned": Entry(
        "NIXL, tuned", "nixl_ucx", {"progress_thread": "0", "error_handling": "none"}
    ),
    "nixl": Entry("NIXL, defaults", "nixl_ucx", in_all=False),
    "gloo": Entry("gloo", "torch_gloo", placements=TCP_ONLY),
    "zmq": Entry("ZeroMQ", "zeromq"),
    "tensorpipe": Entry("TensorPipe", "torch_rpc"),
    "tensorpipe-uv-cma": Entry(
        "TensorPipe, uv and cma",
        "torch_rpc",
        {"transports": "uv", "channels": "cma,basic"},
        HOST_ONLY,
        in_all=False,
    ),
    "tensorpipe-basic": Entry(
        "TensorPipe, basic channel", "torch_rpc", {"channels": "basic"}, TCP_ONLY, cases=("1KiB",)
    ),
    "mooncake-tuned": Entry(
        "Mooncake, tuned",
        "mooncake_tcp",
        {"pool": "1", "slice": str(4 * MIB), "notify": "pipe"},
        TCP_ONLY,
    ),
    "mooncake": Entry("Mooncake, defaults", "mooncake_tcp", placements=TCP_ONLY, in_all=False),
    "flight": Entry("Arrow Flight", "arrow_flight"),
    "grpc": Entry("plain gRPC", "grpc_bytes"),
    "socket": Entry("bare socket", "raw_socket"),
    "memcpy": Entry("memcpy, one thread", "memcpy", placements=HOST_ONLY),
}
