"""Gets Debian packages: some installed on the host, some only unpacked."""

import os
import re
import sys
from pathlib import Path

from .errors import LabError
from .tools import run_tool

_SYSTEM_PACKAGES = Path(__file__).with_name("apt-packages.txt")
_APT_GET = ("apt-get", "-o", "DPkg::Lock::Timeout=600", "-o", "Acquire::Retries=3")


def ensure_system_packages() -> None:
    """Install what is missing from apt-packages.txt, or say how to when not root."""
    wanted = _SYSTEM_PACKAGES.read_text().split()
    # dpkg-query exits with 1 when it has never heard of a package, which is an answer too.
    states = run_tool(
        "dpkg-query",
        "--show",
        "--showformat=${Package} ${db:Status-Status}\n",
        *wanted,
        check=False,
    ).splitlines()
    missing = [name for name in wanted if f"{name} installed" not in states]
    if not missing:
        return
    install = ["install", "-y", "--no-install-recommends", *missing]
    if os.geteuid() != 0:
        raise LabError(
            "the RDMA lab needs system packages; run: "
            f"sudo apt-get update && sudo apt-get {' '.join(install)}"
        )
    print(f"Installing {' '.join(missing)}", file=sys.stderr)
    run_tool(*_APT_GET, "update")
    run_tool(*_APT_GET, *install)


class Archive:
    """Unpacks packages under `scratch` without installing them.

    It fetches its own package lists: the system's may be stale, and only root can refresh them.
    """

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        (scratch / "lists/partial").mkdir(parents=True)
        self._options = ("-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}")
        run_tool(*_APT_GET, *self._options, "update")

    def resolve(self, metapackage: str) -> str:
        """Return the name of the package that `metapackage` stands for today."""
        listing = run_tool("apt-cache", *self._options, "depends", metapackage, check=False)
        match = re.search(r"Depends: (\S+)", listing)
        if match is None:
            raise LabError(f"apt does not know {metapackage}; it is in Debian 12's security suite")
        return match[1]

    def unpack(self, package: str) -> Path:
        """Return a folder that holds the package's files."""
        run_tool(*_APT_GET, *self._options, "download", package, cwd=self._scratch)
        (deb,) = self._scratch.glob(f"{package}_*.deb")
        tree = self._scratch / package
        run_tool("dpkg", "-x", deb, tree)
        return tree
