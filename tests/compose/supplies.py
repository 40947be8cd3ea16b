"""What the suite downloads, once for a machine, into the user's cache folder.

All of it comes from where this machine's apt, pip and micromamba point.
"""

import fcntl
import hashlib
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

from tests.harness import ROOT
from tests.rdma.lab.apt import Archive
from tests.rdma.lab.tools import run_tool

MIRROR_HOST, MIRROR_PORT = "172.30.0.1", 8080  # on the engine's bridge, in its own namespace
SUITE = "bookworm"
ENGINE_PACKAGES = (
    "docker.io containerd runc tini iptables libip4tc2 libip6tc2 libxtables12 libmnl0"
    " libnetfilter-conntrack3 libnfnetlink0 libdevmapper1.02.1 libseccomp2"
)
# The stand-in for debian:12-slim leaves out what that does, and installs from `mirror`.
UNWANTED = ("usr/share/doc", "usr/share/info", "usr/share/locale", "usr/share/man")
BASE_FILES = {
    "etc/apt/sources.list": f"deb [trusted=yes] http://{MIRROR_HOST}:{MIRROR_PORT}/ ./\n",
    "etc/pip.conf": (
        "[global]\nno-index = true\n"
        f"find-links = http://{MIRROR_HOST}:{MIRROR_PORT}/wheels/\ntrusted-host = {MIRROR_HOST}\n"
    ),
    "etc/dpkg/dpkg.cfg.d/slim": "force-unsafe-io\n"
    + "".join(f"path-exclude /{folder}/*\n" for folder in UNWANTED),
    "etc/apt/apt.conf.d/slim": 'Dir::Cache::pkgcache "";\nDir::Cache::srcpkgcache "";\n'
    'DPkg::Post-Invoke { "rm -f /var/cache/apt/archives/*.deb"; };\n',
    "usr/sbin/policy-rc.d": "#!/bin/sh\nexit 101\n",
}


def engine():
    """A tree with Debian's Docker engine in it, and the Compose plug-in in `cli-plugins`."""
    return _cached("engine", _unpack_engine, ENGINE_PACKAGES)


def base():
    """A folder with `image.tar`, a minimal Debian 12, and that system's dpkg `status`."""
    return _cached("base", _bootstrap, BASE_FILES)


def mirror():
    """A flat apt repository and a folder of wheels, with all that the Dockerfile installs."""
    lines = re.findall(r"--no-install-recommends (.*) \\", (ROOT / "server/Dockerfile").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    requirements = project["build-system"]["requires"] + project["project"]["dependencies"]
    return _cached("mirror", _download, base() / "status", " ".join(lines).split(), requirements)


def _cached(name, make, *recipe):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tensorex/compose"
    cache.mkdir(parents=True, exist_ok=True)
    folder = cache.resolve() / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"Making {folder}", file=sys.stderr)
            scratch = folder.with_suffix(".scratch")
            shutil.rmtree(scratch, ignore_errors=True)
            (scratch / "made").mkdir(parents=True)
            make(scratch / "made", scratch, *recipe)
            (scratch / "made").rename(folder)  # last, so that half of one never counts as made
            shutil.rmtree(scratch)
    return folder


def _unpack_engine(made, scratch, packages):
    archive = Archive(scratch)
    for package in packages.split():
        run_tool("cp", "-a", f"{archive.unpack(package)}/.", made)
    (made / "usr/sbin/iptables").symlink_to("xtables-legacy-multi")
    # Debian 12 has only the Compose that came before `docker compose`.
    conda = scratch / "conda"
    run_tool("micromamba", "create", "-y", "-p", conda, "-c", "conda-forge", "docker-compose")
    (made / "cli-plugins").mkdir()
    shutil.copy(conda / "bin/docker-compose", made / "cli-plugins")


def _bootstrap(made, scratch, files):
    tool, root = Archive(scratch).unpack("debootstrap"), scratch / "root"
    targets = ("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    source = run_tool(*targets, f"Release: {SUITE}", "Component: main").split()[0]
    run_tool(
        *("unshare", "--mount", "env", f"DEBOOTSTRAP_DIR={tool}/usr/share/debootstrap"),
        *(tool / "usr/sbin/debootstrap", "--variant=minbase", SUITE, root, source),
    )
    for folder in (*UNWANTED, "var/cache/apt", "var/lib/apt/lists"):
        run_tool("find", root / folder, "-type", "f", "-delete")
    for path, text in files.items():
        (root / path).write_text(text)
    (root / "usr/sbin/policy-rc.d").chmod(0o755)
    shutil.copy(root / "var/lib/dpkg/status", made)
    run_tool("tar", "-C", root, "-cf", made / "image.tar", ".")


def _download(made, scratch, status, packages, requirements):
    (scratch / "lists/partial").mkdir(parents=True)
    folders = (f"State::Lists={scratch}/lists", f"State::status={status}", f"Cache={scratch}")
    apt = ("apt-get", *(f"-oDir::{folder}" for folder in folders), f"-oDir::Cache::archives={made}")
    run_tool(*apt, "update")
    run_tool(*apt, "install", "-y", "--download-only", "--no-install-recommends", *packages)
    with (made / "Packages").open("w") as index:
        for deb in list(made.glob("*.deb")):
            content = deb.read_bytes()
            deb = deb.rename(made / deb.name.replace("%", "_"))
            print(run_tool("dpkg-deb", "--field", deb), end="", file=index)
            print(f"Filename: ./{deb.name}\nSize: {len(content)}", file=index)
            print(f"SHA256: {hashlib.sha256(content).hexdigest()}\n", file=index)
    run_tool(
        *(sys.executable, "-m", "pip", "download", "--dest", made / "wheels"),
        *("--only-binary=:all:", "--python-version=3.11", *requirements),
    )
