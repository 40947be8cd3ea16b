"""The RDMA_* variables, and NCCL's settings where those are not set.

A mistake in one of ours is an error. A mistake in NCCL's is a warning, and that setting is ignored,
because it was written for another program.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from tensorex.errors import InvalidArgumentError

T = TypeVar("T")
MTUS = (256, 512, 1024, 2048, 4096)
NCCL_NAMES = ("NCCL_IB_HCA", "NCCL_IB_GID_INDEX", "NCCL_IB_TC", "NCCL_IB_SL")
NCCL_SYSTEM_FILE = "/etc/nccl.conf"
_NCCL_UNSET = "-1"
_HCA_ENTRY = re.compile(r"([\w.-]+)(?::(\d*|-1)(?::-?\d*){0,2})?", re.ASCII)  # :port:rail:plane


class HcaEntry(NamedTuple):
    name: str
    port: int | None


class HcaList(NamedTuple):
    """NCCL_IB_HCA: prefixes with optional ports. `^` excludes them, and `=` makes them exact."""

    entries: tuple[HcaEntry, ...]
    excludes: bool
    is_exact: bool

    @staticmethod
    def parse(text: str) -> HcaList | None:
        listed = text.removeprefix("^")
        entries = []
        for entry in filter(None, map(str.strip, listed.removeprefix("=").split(","))):
            if not (match := _HCA_ENTRY.fullmatch(entry)):
                return None
            name, port = match.groups("")
            entries.append(HcaEntry(name, int(port) if port.isdecimal() else None))
        return HcaList(tuple(entries), text[0] == "^", listed[0] == "=") if entries else None

    def matches(self, entry: HcaEntry, name: str, port: int) -> bool:
        is_named = name == entry.name if self.is_exact else name.startswith(entry.name)
        return is_named and entry.port in (None, port)

    def allows(self, name: str, port: int) -> bool:
        return any(self.matches(entry, name, port) for entry in self.entries) != self.excludes


def nccl_settings() -> dict[str, str]:
    """As NCCL finds them: in the environment, then the user's file, then the system's."""
    found: dict[str, str] = {}
    users_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (NCCL_SYSTEM_FILE, users_file):
        with suppress(OSError):
            lines = Path(path).read_text(errors="replace").splitlines()
            found.update(line.partition("=")[::2] for line in reversed(lines))  # the first wins
    found.update(os.environ)
    return {name: text for name in NCCL_NAMES if (text := found.get(name, "").strip())}


class RdmaSettings:
    """The settings as they are now."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._nccl = nccl_settings()
        names = (name.strip() for name in os.environ.get("RDMA_DEVICE", "").split(","))
        self.devices = tuple(dict.fromkeys(filter(None, names)))  # empty for all
        self.hcas = None if self.devices else self._hca_list()
        self.port = _number("RDMA_DEVICE_PORT", range(1, 256), default=None)
        self.gid_index = _number("RDMA_GID_INDEX", range(256), default=None)
        self.nccl_gid_index = self._nccl_number("NCCL_IB_GID_INDEX", "RDMA_GID_INDEX", range(256))
        self.pkey_index = _number("RDMA_PKEY", range(1 << 16), default=0)
        self.queue_depth = _number("RDMA_QUEUE_DEPTH", range(1, 1 << 24), default=1024)
        self.timeout = _number("RDMA_TIMEOUT", range(32), default=18)
        self.retry_count = _number("RDMA_RETRY_CNT", range(8), default=7)
        self.service_level = self._either("RDMA_SL", "NCCL_IB_SL", range(16))
        self.mtu = _number("RDMA_MTU", MTUS, default=MTUS[-1])
        self.traffic_class = self._either("RDMA_TRAFFIC_CLASS", "NCCL_IB_TC", range(256))
        self.gpudirect = bool(_number("RDMA_GPUDIRECT", (0, 1), default=1))

    @property
    def resend_seconds(self) -> float:
        """How long a device waits for an answer before it sends a packet again."""
        return 4.096e-6 * (1 << self.timeout)

    @property
    def retry_seconds(self) -> float:
        """How long a device tries a silent peer for."""
        return self.resend_seconds * (self.retry_count + 1)

    def _hca_list(self) -> HcaList | None:
        if (text := self._nccl.get("NCCL_IB_HCA")) is None:
            return None
        if (hcas := HcaList.parse(text)) is None:
            self._ignore("NCCL_IB_HCA", "a list such as mlx5, =mlx5_0:1,mlx5_1:1 or ^mlx5_2")
        return hcas

    def _either(self, ours: str, nccls: str, allowed: range) -> int:
        return _number(ours, allowed, default=self._nccl_number(nccls, ours, allowed) or 0)

    def _nccl_number(self, name: str, unless: str, allowed: range) -> int | None:
        text = self._nccl.get(name, _NCCL_UNSET)
        if text == _NCCL_UNSET or os.environ.get(unless, "").strip():
            return None
        with suppress(ValueError):  # NCCL reads numbers as C does, so 0x6a and 0152 are 106
            if (
                number := int(text, 8 if text.startswith("0") and text.isdigit() else 0)
            ) in allowed:
                return number
        self._ignore(name, _describe(allowed))
        return None

    def _ignore(self, name: str, wanted: str) -> None:
        self.warnings.append(f"{name} is ignored: it must be {wanted}, not {self._nccl[name]!r}")


def _number(variable: str, allowed: Sequence[int], *, default: T) -> int | T:
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    if text.isdecimal() and int(text) in allowed:
        return int(text)
    raise InvalidArgumentError(f"{variable} must be {_describe(allowed)}, not {text!r}")


def _describe(allowed: Sequence[int]) -> str:
    if isinstance(allowed, range):
        return f"a whole number from {allowed[0]} to {allowed[-1]}"
    return f"one of {', '.join(map(str, allowed))}"
