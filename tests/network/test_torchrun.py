"""`Worker.from_env` under a real torchrun, whose store listens on every interface."""

import asyncio
import json
import signal
import textwrap
from contextlib import ExitStack, contextmanager

import pytest

from tests.harness import Process, Program
from tests.namespaces import Namespace
from tests.network.topology import IPS

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(180)]

PRELUDE = """
import asyncio, json, os, signal, sys
import torch, torch.distributed as dist
import tensorex as tx
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

def trade(node, job="worker"):
    node.send("ring", torch.full((100_000,), RANK), to=f"{job}:{(RANK + 1) % SIZE}")
    before = (RANK - 1) % SIZE
    assert node.recv("ring", src=f"{job}:{before}").equal(torch.full((100_000,), before))
    node.flush()

def report(node, **more):
    peers = {peer.name: peer.address for peer in node.stats().peers}
    said = {"name": node.name, "address": node.address, "peers": peers} | more
    os.write(1, f"{json.dumps(said)}\\n".encode())
"""
AROUND_A_PROCESS_GROUP = """
    with tx.blocking.Worker.from_env() as first:
        trade(first)
        dist.init_process_group("gloo")
        with tx.blocking.Worker.from_env("trainer") as second:
            trade(second, "trainer")
            dist.all_reduce(total := torch.ones(1))
            report(second, total=total.item())
    dist.destroy_process_group()
"""
ONE_HOST = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def script(tmp_path):
    def write(source):
        (path := tmp_path / "task.py").write_text(PRELUDE + textwrap.dedent(source))
        return path

    return write


@contextmanager
def torchrun(host, *arguments, env=None):
    with host.start(Process, "-m", "torch.distributed.run", *arguments, env=env) as agent:
        try:
            yield agent
        finally:
            agent.signal(signal.SIGTERM)  # if killed, it would leave its tasks running
            agent.wait()


async def reports(*processes, each=1):
    said = [json.loads(await one.line(120)) for one in processes for _ in range(each)]
    for process in processes:
        await process.succeeds()
    return sorted(said, key=lambda report: report["name"])


def assert_acquainted(said):
    addresses = {report["name"]: report["address"] for report in said}
    for report in said:
        assert report["peers"] | {report["name"]: report["address"]} == addresses


@pytest.mark.parametrize("store_in_rank_0", ["0", "1"])
async def test_tasks_meet_on_loopback_before_and_after_a_process_group(script, store_in_rank_0):
    slurm = {"SLURM_PROCID": "0", "SLURM_STEP_NODELIST": "n1", "SLURM_STEP_TASKS_PER_NODE": "1"}
    env = ONE_HOST | slurm | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": store_in_rank_0}
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    with (
        Namespace() as host,
        torchrun(host, *flags, script(AROUND_A_PROCESS_GROUP), env=env) as run,
    ):
        said = await reports(run, each=2)
    assert [(one["name"], one["total"]) for one in said] == [("trainer", 2), ("trainer:1", 2)]
    assert all(one["address"].startswith("127.0.0.1:") for one in said)
    assert_acquainted(said)


async def test_two_hosts_meet_again_after_an_elastic_restart(network, script, tmp_path):
    """Only the agent whose task failed counts a restart, and the store keeps the old addresses."""
    task = script("""
        crashed = sys.argv[1]
        again = os.path.exists(crashed)
        with tx.blocking.Worker.from_env() as node:
            trade(node)
            if again:
                report(node, restarts=os.environ["TORCHELASTIC_RESTART_COUNT"])
            elif RANK:
                node.recv("crash", src="worker:0")
                open(crashed, "w").close()
                os._exit(1)
            else:
                node.send("crash", None, to="worker:1")
                signal.pause()
    """)
    flags = ["--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-id=job"]
    flags += [f"--rdzv-endpoint={IPS['holder']}:29400"]
    with ExitStack() as stack:
        agents = []
        for side, host in network.hosts.items():
            own = [f"--local-addr={IPS[side]}", f"--rdzv-conf=is_host={int(side == 'holder')}"]
            run = torchrun(host, *flags, *own, task, tmp_path / "crashed")
            agents.append(stack.enter_context(run))
        said = await reports(*agents)
    assert sorted(one["restarts"] for one in said) == ["0", "1"]
    assert {one["address"].rpartition(":")[0] for one in said} == set(IPS.values())
    assert_acquainted(said)


async def test_a_master_whose_name_is_loopback_at_home_and_ranks_with_jobs_of_their_own(network):
    """With no agent, as when an operator sets the variables."""
    source = PRELUDE + textwrap.dedent("""
        from tests.namespaces import use_hosts_file
        use_hosts_file(f"{argv[0]} master")
        jobs = ["trainer", "rollout"]
        with tx.blocking.Worker.from_env(jobs[RANK]) as node:
            trade(node, jobs[1 - RANK])
            report(node)
    """)
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "master", "MASTER_PORT": "29500"}
    holder, reader = network.hosts.values()
    with holder.start(Program, source, "127.0.1.1", env=env | {"RANK": "0"}) as first:
        with reader.start(Program, source, IPS["holder"], env=env | {"RANK": "1"}) as second:
            rollout, trainer = await reports(first, second)
    assert rollout["peers"] == {"trainer": trainer["address"].replace("[::]", "master")}
    assert trainer["peers"] == {"rollout:1": rollout["address"]}


async def test_a_rank_that_never_comes_is_named_and_the_wait_can_be_cancelled():
    source = PRELUDE + textwrap.dedent("""
        async def main():
            try:
                await tx.Worker.from_env(connect_timeout=1)
            except tx.UnavailableError as error:
                print(error)
            try:
                await asyncio.wait_for(tx.Worker.from_env(), 0.5)
            except TimeoutError:
                print("cancelled")
        asyncio.run(main())
    """)
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "::1", "MASTER_PORT": "29500"}
    with Namespace() as host, host.start(Program, source, env=env) as alone:
        assert (await alone.line(120)).startswith("rank 1 did not come within 1 s")
        assert await asyncio.wait_for(alone.line(), 20) == "cancelled"
        await alone.succeeds()
