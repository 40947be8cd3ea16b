"""What is sent: the cases, and the memory that their tensors are cut from."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from peer import Tensor

KIB, MIB = 1 << 10, 1 << 20
PAGE = 4 * KIB
GAP = 64  # bytes between tensors, so that no peer can merge neighbours into one


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    unit: str
    sizes: list[int]  # bytes of each tensor that rank 0 sends in a round
    reply: int = 4  # bytes that rank 1 sends back

    @property
    def ping_pong(self) -> bool:
        """Whether the reply is as large as the payload, so that one way is half a round."""
        return self.sizes == [self.reply]

    def score(self, seconds: float) -> float:
        return {
            "µs": seconds * 1e6,
            "ms": seconds * 1e3,
            "GB/s": sum(self.sizes) / seconds / 1e9,
            "tensors/s": len(self.sizes) / seconds,
        }[self.unit]


def gpt2_shapes() -> list[tuple[int, ...]]:
    """GPT-2 small's 148 parameters (497.8 MB in float32)."""
    d = 768
    norm = [(d,), (d,)]
    attention = [(d, 3 * d), (3 * d,), (d, d), (d,)]
    mlp = [(d, 4 * d), (4 * d,), (4 * d, d), (d,)]
    return [(50257, d), (1024, d), *(norm + attention + norm + mlp) * 12, *norm]


CASES = {
    case.name: case
    for case in (
        Case("1KiB", "1 KiB one way", "µs", [KIB], reply=KIB),
        Case("1MiB", "1 MiB", "GB/s", [MIB]),
        Case("16MiB", "16 MiB", "GB/s", [16 * MIB]),
        Case("256MiB", "256 MiB", "GB/s", [256 * MIB]),
        Case("gpt2", "GPT-2", "ms", [4 * math.prod(shape) for shape in gpt2_shapes()]),
        Case("10000x4KiB", "10,000 of 4 KiB", "tensors/s", [4 * KIB] * 10_000),
    )
}


def arena(size: int) -> Tensor:
    """Page-aligned random bytes, already faulted in."""
    raw = np.random.default_rng().bit_generator.random_raw((size + PAGE) // 8 + 1).view(np.uint8)
    start = -raw.ctypes.data % PAGE
    return raw[start : start + size].view(np.float32)


def carve(source: Tensor, sizes: list[int]) -> list[Tensor]:
    tensors, offset = [], 0
    for size in sizes:
        tensors.append(source[offset // 4 : (offset + size) // 4])
        offset += size + GAP
    return tensors


def renew(tensors: Sequence[Tensor]) -> None:
    """Change every word, so that bytes left over from an earlier round cannot pass for new."""
    for tensor in tensors:
        words = tensor.view(np.uint32)
        words += 1


def checksum(tensors: Sequence[Tensor]) -> tuple[int, int]:
    crc = 0
    for tensor in tensors:
        crc = zlib.crc32(tensor.data, crc)
    return len(tensors), crc
