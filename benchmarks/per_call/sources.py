"""The two versions' source code, and making sure that a process runs the one that it should."""

from __future__ import annotations

import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMMIT = "c8e04b0ed7cdfdbc19a9736df19814ac0ba2bcfd"  # the first release
CHECKOUT = Path(__file__).resolve().parents[2]
RELEASE = CHECKOUT / "benchmarks" / "build" / COMMIT[:7]
FOLDERS = {"tensorex": ".", "tensorex_client": "client", "tensorex_server": "server"}


def unpack_release() -> None:
    if RELEASE.exists():
        return
    archive = subprocess.run(
        ["git", "archive", COMMIT, "tensorex", "client", "server"],
        cwd=CHECKOUT,
        capture_output=True,
    )
    if archive.returncode:
        raise RuntimeError(
            f"git cannot read the first release, {COMMIT[:7]}: {archive.stderr.decode().strip()}. "
            "In a shallow clone, run `git fetch --unshallow`."
        )
    RELEASE.parent.mkdir(exist_ok=True)
    # Renamed when complete, so that an interrupted run leaves no half of a release.
    with tempfile.TemporaryDirectory(dir=RELEASE.parent) as unfinished:
        subprocess.run(["tar", "-x", "-C", unfinished], input=archive.stdout, check=True)
        Path(unfinished).rename(RELEASE)


def use(root: Path) -> None:
    """Import tensorex from that tree, here and in child processes, whatever is installed."""
    folders = [str(root / folder) for folder in FOLDERS.values()]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(folders)
    check_imports(root)


def check_imports(root: Path) -> None:
    for package, folder in FOLDERS.items():
        found = list(importlib.import_module(package).__path__)
        if found != [str(root / folder / package)]:
            raise RuntimeError(f"{package} was imported from {found}, not from {root}")
