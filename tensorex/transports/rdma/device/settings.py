"""The RDMA_* environment variables."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from tensorex.errors import InvalidArgumentError

MTUS = (256, 512, 1024, 2048, 4096)


@dataclass(frozen=True)
class Settings:
    devices: tuple[str, ...]  # empty for all
    port: int | None
    gid_index: int | None
    pkey_index: int
    queue_depth: int
    timeout: int
    retry_count: int
    service_level: int
    mtu: int
    traffic_class: int

    @property
    def retry_seconds(self) -> float:
        """How long a device tries a silent peer for."""
        return 4.096e-6 * (1 << self.timeout) * (self.retry_count + 1)


def read_settings() -> Settings:
    names = (name.strip() for name in os.environ.get("RDMA_DEVICE", "").split(","))
    return Settings(
        devices=tuple(dict.fromkeys(filter(None, names))),
        port=_optional("RDMA_DEVICE_PORT", range(1, 256)),
        gid_index=_optional("RDMA_GID_INDEX", range(256)),
        pkey_index=_number("RDMA_PKEY", range(1 << 16), default=0),
        queue_depth=_number("RDMA_QUEUE_DEPTH", range(1, 1 << 24), default=1024),
        timeout=_number("RDMA_TIMEOUT", range(32), default=14),
        retry_count=_number("RDMA_RETRY_CNT", range(8), default=7),
        service_level=_number("RDMA_SL", range(16), default=0),
        mtu=_number("RDMA_MTU", MTUS, default=MTUS[-1]),
        traffic_class=_number("RDMA_TRAFFIC_CLASS", range(256), default=0),
    )


def _number(variable: str, allowed: Sequence[int], *, default: int) -> int:
    number = _optional(variable, allowed)
    return default if number is None else number


def _optional(variable: str, allowed: Sequence[int]) -> int | None:
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    if text.isdecimal() and int(text) in allowed:
        return int(text)
    if isinstance(allowed, range):
        wanted = f"a whole number from {allowed[0]} to {allowed[-1]}"
    else:
        wanted = f"one of {', '.join(map(str, allowed))}"
    raise InvalidArgumentError(f"{variable} must be {wanted}, not {text!r}")
