"""Packs busybox, the kernel modules and init.sh into the guests' initramfs."""

import lzma
import shutil
from pathlib import Path

from .tools import run_tool

_MODULES = (
    "9pnet_virtio",
    "9p",
    "overlay",
    "dummy",
    "virtio_net",
    "crc32_generic",  # Soft-RoCE asks for it at run time, so it is not listed as a dependency.
    "ib_uverbs",
    "rdma_ucm",
    "rdma_rxe",
)


def write_initramfs(target: Path, *, kernel_tree: Path, busybox: Path, scratch: Path) -> None:
    root = scratch / "initramfs"
    for folder in ("bin", "modules"):
        (root / folder).mkdir(parents=True)
    shutil.copy(busybox, root / "bin/busybox")
    shutil.copy(Path(__file__).with_name("init.sh"), root / "init")
    (root / "init").chmod(0o755)

    # Numbered, so that init loads them in order; uncompressed, as an emulated CPU is slow at xz.
    for index, module in enumerate(_modules_in_load_order(kernel_tree)):
        code = module.read_bytes()
        name = f"{index:02}-{module.name.removesuffix('.xz')}"
        (root / "modules" / name).write_bytes(
            lzma.decompress(code) if module.suffix == ".xz" else code
        )

    names = "".join(f"{path.relative_to(root)}\n" for path in sorted(root.rglob("*")))
    run_tool(busybox, "cpio", "-o", "-H", "newc", "-F", target, cwd=root, stdin=names)


def _modules_in_load_order(kernel_tree: Path) -> list[Path]:
    (release,) = (path.name for path in (kernel_tree / "lib/modules").iterdir())
    run_tool("depmod", "--basedir", kernel_tree, release)
    plan = run_tool(
        "modprobe",
        "--config=/dev/null",  # The host's blacklists are not the guest's.
        f"--dirname={kernel_tree}",
        f"--set-version={release}",
        "--show-depends",
        "--all",
        *_MODULES,
    )
    steps = (line.strip().partition(" ") for line in plan.splitlines())
    return list(dict.fromkeys(Path(path) for verb, _, path in steps if verb == "insmod"))
