"""The resident memory of processes, as the kernel counts it."""

from collections.abc import Iterable
from pathlib import Path

RESET_PEAK = "5"  # see proc_pid_clear_refs(5)


def resident_mib(pids: Iterable[int]) -> float:
    return sum(_status_mib(pid, "VmRSS") for pid in pids)


def peak_mib(pids: Iterable[int]) -> float:
    """The sum of each process's highest resident size since `reset_peak`."""
    return sum(_status_mib(pid, "VmHWM") for pid in pids)


def reset_peak(pids: Iterable[int]) -> None:
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text(RESET_PEAK)


def _status_mib(pid: int, field: str) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024
