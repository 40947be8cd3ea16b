"""The command for a missing pyverbs, on made-up machines."""

import ctypes
import os
import platform
import shlex
import subprocess
import sys
import sysconfig

import pytest

from tensorex.transports.rdma.device import installation

PYTHON = "/envs/my model/bin/python"
OPTIONS = "CMAKE_ARGS='-DENABLE_RESOLVE_NEIGH=0 -DHAVE_COHERENT_DMA=0'"
BY_PIP = f"{OPTIONS} '{PYTHON}' -m pip install pyverbs==56.1rc0"
DOCTOR = "tensorex doctor --transports rdma"
VERSIONS = "IBVERBS_1.1 IBVERBS_1.14 IBVERBS_PRIVATE_34"
TOOLS = ("cc", "pkg-config")
MINOR = sys.version_info.minor


@pytest.fixture
def remedy(tmp_path, monkeypatch):
    """The remedy on a machine that lacks only pyverbs, but for what the arguments change."""

    def remedy(
        *, versions=VERSIONS, lacks=(), programs=("apt-get", *TOOLS), system="debian 12", uid=0
    ):
        files = {"libibverbs.so.1", "librdmacm.so.1", "libibverbs/librxe-rdmav34.so", "Python.h"}
        (tmp_path / "libibverbs").mkdir()
        for name in files - set(lacks) | set(programs):
            (tmp_path / name).write_text(versions.replace(" ", "\0"))
            (tmp_path / name).chmod(0o755)
        release = dict(zip(("ID", "VERSION_ID"), system.split(), strict=False))
        with monkeypatch.context() as patch:
            patch.setenv("PATH", str(tmp_path))
            patch.setattr(sys, "executable", PYTHON)
            patch.setattr(os, "geteuid", lambda: uid)
            patch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
            patch.setattr(platform, "freedesktop_os_release", lambda: release)
            patch.setattr(
                installation, "_load", lambda name: None if name in lacks else tmp_path / name
            )
            patch.setattr(installation.importlib.util, "find_spec", lambda name: name not in lacks)
            return installation.pyverbs_remedy.__wrapped__()

    return remedy


def command(remedy):
    return remedy.partition(", run: ")[2]


@pytest.mark.parametrize(("abi", "release"), [(34, "56.1rc0"), (57, "57.0"), (59, "59.0")])
def test_the_release_fits_the_private_abi_and_needs_no_root(remedy, abi, release):
    found = remedy(versions=f"IBVERBS_1.14 IBVERBS_PRIVATE_{abi}", uid=1000)
    assert shlex.split(command(found))[1:] == [
        PYTHON,
        "-m",
        "pip",
        "install",
        f"pyverbs=={release}",
    ]


@pytest.mark.parametrize(
    "versions",
    ["IBVERBS_1.14 IBVERBS_PRIVATE_64", "IBVERBS_1.13 IBVERBS_PRIVATE_34", "IBVERBS_1.1"],
    ids=["release 64", "release 35", "not rdma-core"],
)
def test_no_command_is_given_for_a_library_that_no_release_fits(remedy, tmp_path, versions):
    found = remedy(versions=versions)
    assert found.startswith(f"no release on PyPI fits {tmp_path}/libibverbs.so.1, so build")
    assert not command(found)


@pytest.mark.parametrize(
    ("lacks", "programs", "expected"),
    [
        ([], [*TOOLS, "uv"], BY_PIP),
        (["pip"], [*TOOLS, "uv"], f"{OPTIONS} uv pip install --python '{PYTHON}' pyverbs==56.1rc0"),
        (["pip"], TOOLS, f"'{PYTHON}' -m ensurepip && {BY_PIP}"),
    ],
    ids=["pip", "uv", "neither"],
)
def test_the_installer_is_one_that_this_environment_has(remedy, lacks, programs, expected):
    assert command(remedy(lacks=lacks, programs=programs)) == expected


@pytest.mark.parametrize(
    ("lacks", "packages"),
    [
        ("libibverbs.so.1", "libibverbs1 ibverbs-providers"),
        ("libibverbs/librxe-rdmav34.so", "libibverbs1 ibverbs-providers"),
        ("librdmacm.so.1", "librdmacm1"),
        ("Python.h", f"python3.{MINOR}-dev"),
    ],
)
def test_only_the_missing_system_packages_are_installed(remedy, lacks, packages):
    expected = f"apt-get update && apt-get install -y {packages} && {BY_PIP}"
    assert command(remedy(lacks=[lacks])) == expected


def test_an_ordinary_user_calls_the_package_manager_by_sudo(remedy):
    found = remedy(lacks=["Python.h"], programs=["dnf"], system="rocky 9.4", uid=1000)
    packages = f"gcc pkgconf-pkg-config python3.{MINOR}-devel"
    assert command(found) == f"sudo dnf install -y {packages} && {BY_PIP}"


def test_no_release_is_guessed_for_the_libibverbs_of_an_unknown_distribution(remedy):
    found = remedy(lacks=["libibverbs.so.1"], programs=["dnf", *TOOLS], system="fedora 43")
    assert command(found) == f"dnf install -y libibverbs && {DOCTOR}"


def test_what_is_missing_is_named_if_the_package_manager_is_unknown(remedy):
    found = remedy(lacks=["librdmacm.so.1"], programs=["cc"], system="arch")
    assert found == f"once you have installed librdmacm and pkg-config, run: {BY_PIP}"


def test_the_library_is_the_one_that_the_dynamic_linker_finds(tmp_path):
    library = tmp_path / "libibverbs.so.1.16.99.0"
    source = b'char versions[] = "IBVERBS_1.14 IBVERBS_PRIVATE_99";'
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=source, check=True)
    (tmp_path / "libibverbs.so.1").symlink_to(library)
    program = f"from {installation.__name__} import pyverbs_remedy; print(pyverbs_remedy())"
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    found = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert found.startswith(f"no release on PyPI fits {library},")


def test_a_library_that_cannot_be_loaded_is_missing(monkeypatch):
    def refuse(name):
        raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr(ctypes, "CDLL", refuse)
    assert "libibverbs" in installation.pyverbs_remedy.__wrapped__()
