"""Builds the lab once per machine, in a cache folder outside the checkout."""

import compileall
import fcntl
import hashlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .apt import Archive, ensure_system_packages
from .errors import LabError
from .initramfs import write_initramfs

# Debian 12's default kernel, 6.1, limits Soft-RoCE messages to 8 MiB and completes transfers
# inside post_send, which would hide every ordering bug.
_KERNEL = "linux-image-6.12-amd64"
_RECIPE = ("apt.py", "build.py", "init.sh", "initramfs.py")
_LOCK_TIMEOUT = 1800.0


@dataclass(frozen=True)
class Lab:
    """The files of one build."""

    folder: Path

    @property
    def kernel(self) -> Path:
        return self.folder / "vmlinuz"

    @property
    def initramfs(self) -> Path:
        return self.folder / "initramfs.cpio"

    @property
    def python_path(self) -> Path:
        """Holds only pyverbs, so that no other Debian module shadows the environment's."""
        return self.folder / "python"


def build() -> Lab:
    """Return the lab, building it first if this recipe has not been built here."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = cache_home.resolve() / "tensorex/rdma-lab"
    cache.mkdir(parents=True, exist_ok=True)
    lab = Lab(cache / _recipe_digest())
    with _locked(cache / "lock"):
        ensure_system_packages()
        if not lab.folder.exists():
            print(f"Building the RDMA lab in {lab.folder}", file=sys.stderr)
            scratch = cache / "scratch"
            shutil.rmtree(scratch, ignore_errors=True)  # Left by a build that was interrupted.
            # The final name appears last, so a half-finished build never counts as built.
            _assemble(scratch).folder.rename(lab.folder)
            shutil.rmtree(scratch)
    return lab


def _assemble(scratch: Path) -> Lab:
    lab = Lab(scratch / "lab")
    lab.python_path.mkdir(parents=True)
    archive = Archive(scratch)

    kernel_tree = archive.unpack(archive.resolve(_KERNEL))
    (image,) = kernel_tree.glob("boot/vmlinuz-*")
    image.rename(lab.kernel)

    busybox = archive.unpack("busybox-static") / "bin/busybox"
    write_initramfs(lab.initramfs, kernel_tree=kernel_tree, busybox=busybox, scratch=scratch)

    pyverbs = archive.unpack("python3-pyverbs") / "usr/lib/python3/dist-packages/pyverbs"
    pyverbs.rename(lab.python_path / "pyverbs")
    compileall.compile_dir(lab.python_path, quiet=1)
    return lab


def _recipe_digest() -> str:
    """Name a build after its recipe: an edit rebuilds, and other checkouts keep their lab."""
    recipe = b"".join(Path(__file__).with_name(name).read_bytes() for name in _RECIPE)
    return hashlib.sha256(recipe).hexdigest()[:12]


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    deadline = time.monotonic() + _LOCK_TIMEOUT
    with path.open("w") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise LabError(f"another build still holds {path}") from None
                time.sleep(0.2)
        yield
