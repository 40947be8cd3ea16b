"""The shell command that installs pyverbs for this interpreter, on this machine.

pyverbs uses libibverbs' private ABI, so its release must fit the library that is installed. PyPI
has the source of a few releases, and pip compiles the one that fits.
"""

from __future__ import annotations

import ctypes
import importlib.util
import os
import platform
import re
import shlex
import shutil
import sys
import sysconfig
from functools import cache
from pathlib import Path

# By private ABI: 34 is that of libibverbs 36 to 56, 57 of 57 and 58, and 59 of 59 to 63.
_RELEASES = {34: "56.1rc0", 57: "57.0", 59: "59.0"}
# The private ABI of the libibverbs that a distribution would install.
_PACKAGED_ABIS = {"debian 12": 34, "debian 13": 34, "ubuntu 22.04": 34, "ubuntu 24.04": 34}
# The build also makes a libibverbs, which it throws away. These options leave out that library's
# need for libnl's headers, and the vendors' extensions, which a current Cython cannot compile.
_BUILD_OPTIONS = "CMAKE_ARGS='-DENABLE_RESOLVE_NEIGH=0 -DHAVE_COHERENT_DMA=0'"

_PACKAGES = {
    "apt-get": {
        "libibverbs": "libibverbs1 ibverbs-providers",
        "librdmacm": "librdmacm1",
        "a C compiler": "gcc libc6-dev",
        "pkg-config": "pkg-config",
        "Python's headers": f"python3.{sys.version_info.minor}-dev",
    },
    "dnf": {
        "libibverbs": "libibverbs",
        "librdmacm": "librdmacm",
        "a C compiler": "gcc",
        "pkg-config": "pkgconf-pkg-config",
        "Python's headers": f"python3.{sys.version_info.minor}-devel",
    },
}


@cache
def pyverbs_remedy() -> str:
    """What to do about a missing pyverbs. A shell command comes last, after ", run: "."""
    libibverbs = _load("libibverbs.so.1")
    abi = _private_abi(libibverbs) if libibverbs else _PACKAGED_ABIS.get(_distribution())
    if libibverbs and abi not in _RELEASES:
        return (
            f"no release on PyPI fits {libibverbs}, so build pyverbs from the same release of "
            "rdma-core, as docs/rdma-setup.md shows"
        )
    missing = _missing(libibverbs)
    steps = _system_steps(missing)
    lead = "to install it," if abi else "to install libibverbs and learn which pyverbs fits it,"
    if missing and not steps:
        lead = f"once you have installed {' and '.join(missing)},"
    steps += _pip_steps(_RELEASES[abi]) if abi else ["tensorex doctor --transports rdma"]
    return f"{lead} run: {' && '.join(steps)}"


def _load(soname: str) -> Path | None:
    """The file that the dynamic linker finds, which may be conda's or on LD_LIBRARY_PATH."""
    try:
        ctypes.CDLL(soname)
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    except OSError:
        return None
    found = re.search(rf" (/.*/{re.escape(soname)}[.\d]*)$", maps, re.MULTILINE)
    return Path(found[1]) if found else None


def _private_abi(libibverbs: Path) -> int | None:
    """None before release 36, which added the last of the calls that PyPI's oldest source makes."""
    versions = libibverbs.read_bytes()
    found = re.search(rb"IBVERBS_PRIVATE_(\d+)", versions)
    return int(found[1]) if found and b"IBVERBS_1.14" in versions else None


def _distribution() -> str:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return "unknown"
    return f"{release['ID']} {release.get('VERSION_ID')}"


def _missing(libibverbs: Path | None) -> list[str]:
    """Only these take root, which a user of a shared cluster does not have."""
    present = {
        "libibverbs": libibverbs and any(libibverbs.parent.glob("libibverbs/*.so")),  # providers
        "librdmacm": _load("librdmacm.so.1"),
        "a C compiler": shutil.which("cc"),
        "pkg-config": shutil.which("pkg-config"),
        "Python's headers": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    return [need for need, found in present.items() if not found]


def _system_steps(missing: list[str]) -> list[str]:
    manager = next(filter(shutil.which, _PACKAGES), None)
    if manager is None or not missing:
        return []
    sudo = "sudo " if os.geteuid() else ""
    packages = " ".join(_PACKAGES[manager][need] for need in missing)
    refresh = [f"{sudo}apt-get update"] if manager == "apt-get" else []  # images have no lists
    return [*refresh, f"{sudo}{manager} install -y {packages}"]


def _pip_steps(release: str) -> list[str]:
    python = shlex.quote(sys.executable)
    by_pip = f"{_BUILD_OPTIONS} {python} -m pip install pyverbs=={release}"
    if importlib.util.find_spec("pip"):
        return [by_pip]
    if shutil.which("uv"):
        return [f"{_BUILD_OPTIONS} uv pip install --python {python} pyverbs=={release}"]
    return [f"{python} -m ensurepip", by_pip]
