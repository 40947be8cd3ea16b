"""What users get from pip, in an environment that has nothing else."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.harness import ROOT

pytestmark = pytest.mark.timeout(600)

PACKAGES = {"tensorex", "tensorex_client", "tensorex_server"}


def run(*command, cwd):
    # A hook's GIT_* variables, or a PYTHONPATH, would lead back to the checkout.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that what is tested is what would be committed."""
    copy = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", *identity, "commit", "--no-gpg-sign", "--message=Snapshot", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", dist, cwd=repository)  # by way of the sdist
    [built] = dist.glob("*.whl")
    return built


def assert_demo_runs(requirement, folder):
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    programs = folder / "venv" / "bin"
    run(programs / "pip", "install", requirement, cwd=folder)
    home = run(programs / "python", "-c", "import tensorex; print(tensorex.__file__)", cwd=folder)
    assert home.startswith(str(folder))
    table = run(programs / "tensorex", "demo", cwd=folder)
    for transport in ("shm", "tcp", "grpc"):
        assert f"identical, path {transport}" in table


def test_the_wheel_is_pure_python_and_typed(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
    assert {name.partition("/")[0] for name in names} == PACKAGES
    others = {name for name in names if not name.endswith((".py", ".pyi"))}
    assert others == {f"{package}/py.typed" for package in PACKAGES}


def test_the_demo_runs_from_the_wheel(wheel, tmp_path):
    assert_demo_runs(wheel, tmp_path)


def test_the_demo_runs_from_a_git_url(repository, tmp_path):
    assert_demo_runs(f"git+{repository.as_uri()}", tmp_path)
