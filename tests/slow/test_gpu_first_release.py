"""GPU tensors pass between this checkout and the first release, each on its own simulated GPU."""

import os
import textwrap

import pytest

from tests.harness import BULK, Process, assert_same, noise, workers
from tests.media import open_medium
from tests.slow.test_first_release import COMMIT, run

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(180)]
ROUNDS = 4  # from the second on, an offer comes with its value

ECHO = f"""
    import sys
    import tensorex as tx
    from tests.media import open_medium
    folder, kind, address = sys.argv[1:]
    assert tx.__file__.startswith(folder)
    with open_medium("simulated") as gpu:
        export = gpu.cuda.export_memory
        gpu.cuda.export_memory = lambda *arguments: export(*arguments).ljust(64)  # as CUDA's are
        is_worker = kind == "worker"
        start = tx.blocking.Worker if is_worker else tx.blocking.connect
        with start("old", peers={{"new": address}}) if is_worker else start(address) as node:
            out = gpu.cuda.new_array(0, None, ({BULK},), "u1")
            for _ in range({ROUNDS}):
                node.recv("there", src="new", out=out)
                node.send("back", out, to="new", mode="lend")
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = folder / "source.tar"
    run("git", "archive", f"--output={archive}", COMMIT, failure="git cannot read the release.")
    run("tar", "-xf", archive, "-C", folder, failure="tar cannot unpack the release.")
    return folder


@pytest.mark.parametrize("transport", ["cuda_ipc", "tcp"])
@pytest.mark.parametrize("kind", ["worker", "client"])
async def test_a_value_goes_there_and_back(release, kind, transport):
    paths = os.pathsep.join(str(release / each) for each in ("", "client", "server"))
    peer = "old" if kind == "worker" else "new"
    with open_medium("simulated") as gpu:
        value, out = gpu.upload(noise()), gpu.upload(noise())
        async with workers("new", transports=gpu.transports(transport)) as (new,):
            arguments = "-P", "-c", textwrap.dedent(ECHO), release, kind, new.address
            with Process(*arguments, env={"PYTHONPATH": paths}) as old:
                for seed in range(1, ROUNDS + 1):
                    gpu.write_slowly(value, noise(seed=seed), 0.05)
                    await new.send("there", value, to=peer, mode="lend")
                    await new.recv("back", src=peer, out=out)
                    assert_same(out.get(), noise(seed=seed))
                await old.succeeds()
            stats = await new.stats()
    received = stats.bytes_received if kind == "worker" else stats.client_bytes_received
    assert received == {transport: ROUNDS * BULK}
