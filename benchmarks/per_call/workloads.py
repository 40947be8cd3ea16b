"""The ways of calling that are timed, each with its target."""

from __future__ import annotations

from dataclasses import dataclass

from cases import CASES, KIB, MIB
from entries import ENTRIES, Entry

ARRAY = [KIB]
PAIR = [KIB - 64, 64]  # activations and their labels
ACK = [4]
FRESH_COPY = {"mode": "copy", "out": "0"}


@dataclass(frozen=True)
class Workload:
    title: str
    entry: Entry
    sizes: list[int]  # bytes of each tensor that rank 0 sends in an exchange
    replies: list[int]  # and of each that rank 1 sends back
    target: float  # the most time, as a share of the first release's
    rounds: int = 50
    against_gloo: bool = False
    is_tree: bool = False  # all of `sizes` make one value

    @property
    def values(self) -> int:
        """How many values an exchange's time is divided among."""
        return 1 if self.is_tree else 2 if self.replies == self.sizes else len(self.sizes)


WORKLOADS = {
    "channel": Workload(
        "One array on a channel", ENTRIES["tensorex-channel-copy"], ARRAY, ARRAY, target=0.7
    ),
    "tuple": Workload(
        "Two torch tensors on a channel",
        Entry("tensorex, a tuple", "tensorex_tuple", FRESH_COPY),
        PAIR,
        PAIR,
        target=0.4,
    ),
    "blocking": Workload(
        "The same by `tx.blocking`",
        Entry("tensorex, blocking", "tensorex_blocking"),
        PAIR,
        PAIR,
        target=0.35,
        against_gloo=True,
    ),
    "name": Workload(
        "`send` and `recv` by name", ENTRIES["tensorex-copy"], ARRAY, ARRAY, target=0.5
    ),
    "names": Workload(
        "10,000 names at once", ENTRIES["tensorex-names"], ARRAY * 10_000, ACK, target=0.4, rounds=8
    ),
    "stream": Workload(
        "A stream through two daemons",
        Entry("tensorex, a stream", "tensorex_stream", FRESH_COPY),
        ARRAY * 1000,
        ACK,
        target=0.35,
        rounds=24,
    ),
}
# Bulk transfers may take no longer than they did.
WORKLOADS |= {
    f"{mib}MiB{suffix}": Workload(
        f"{mib} MiB {how}", ENTRIES[f"tensorex{suffix}"], [mib * MIB], ACK, target=1.0, rounds=30
    )
    for suffix, how in (("", "between embedded workers"), ("-daemons", "through two daemons"))
    for mib in (1, 16, 256)
}
# With no `out`, each leaf must be a result that keeps no other alive.
WORKLOADS |= {
    f"{name}-daemons": Workload(
        f"{what} through two daemons",
        ENTRIES["tensorex-daemons"],
        sizes,
        ACK,
        target=1.0,
        rounds=20,
        is_tree=True,
    )
    for name, what, sizes in (
        ("gpt2", "GPT-2", CASES["gpt2"].sizes),
        ("4KiB-leaves", "10,000 leaves of 4 KiB", [4 * KIB] * 10_000),
        ("64KiB-leaves", "2,000 leaves of 64 KiB", [64 * KIB] * 2000),
    )
}
