"""Whether a process's memory, descriptors and threads stay flat."""

import os
from pathlib import Path
from statistics import median

# What the late median may exceed the early one by. Pools and thread pools grow to their busiest
# moment and shrink when idle, so there is some play: for shared memory, one slab.
ALLOWANCES = {"private MiB": 24, "shared MiB": 128, "descriptors": 12, "threads": 6}
LEAST_MINUTES = 5  # before this the pools are still growing


def measure(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    return {
        "private MiB": int(status["RssAnon"].split()[0]) / 1024,
        "shared MiB": int(status["RssShmem"].split()[0]) / 1024,
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": int(status["Threads"]),
    }


def early_and_late(samples):
    """Each resource's median in the second and in the last quarter of the run."""
    quarter = len(samples) // 4
    parts = samples[quarter : 2 * quarter], samples[-quarter:]
    return {name: [median(each[name] for each in part) for part in parts] for name in ALLOWANCES}


def leaks(samples_by_process):
    return [
        f"leak: the {name} of {process} grew from {early:.0f} to {late:.0f}"
        for process, samples in samples_by_process.items()
        for name, (early, late) in early_and_late(samples).items()
        if late > early + ALLOWANCES[name]
    ]
