"""Slurm's and TensorFlow's variables on two hosts, and IPv6 between them."""

import json

import pytest

from tests.harness import BULK, Program
from tests.network.test_reach import trade
from tests.network.topology import IPS

pytestmark = pytest.mark.anyio

TASK = """
    from tests.namespaces import use_hosts_file
    use_hosts_file(argv[0])
    with tx.blocking.Worker.from_env() as node:
        node.send("x", noise(), to=argv[1])
        assert_same(node.recv("x", src=argv[1]), noise())
        print(node.address, node.stats().bytes_received["tcp"])
        input()
"""
CLUSTER = {"worker": ["n1:7000", "n2:7000"]}
SLURM = {
    "SLURM_STEP_NODELIST": "n[1-2]",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    "TENSOREX_BASE_PORT": "7000",
}


def variables(launcher, rank):
    if launcher == "slurm":
        return SLURM | {"SLURM_PROCID": str(rank)}
    task = {"type": "worker", "index": rank}
    return {"TF_CONFIG": json.dumps({"cluster": CLUSTER, "task": task})}


@pytest.mark.parametrize(("launcher", "n1_at_home"), [("slurm", "127.0.1.1"), ("tf", "10.0.9.9")])
async def test_a_task_listens_everywhere_only_if_its_name_is_no_interface(
    network, launcher, n1_at_home
):
    holder, reader = network.hosts.values()
    hosts = [f"{n1} n1\n{IPS['reader']} n2" for n1 in (n1_at_home, IPS["holder"])]
    with holder.start(Program, TASK, hosts[0], "worker:1", env=variables(launcher, 0)) as n1:
        with reader.start(Program, TASK, hosts[1], "worker:0", env=variables(launcher, 1)) as n2:
            assert [await n1.line(), await n2.line()] == [f"n{n}:7000 {BULK}" for n in (1, 2)]
            assert "*:7000" in holder.run("ss -Hltn")
            assert IPS["reader"] in reader.run("ss -Hltn sport = :7000")


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
async def test_a_worker_on_every_ipv6_interface_takes_both_families(network, family):
    holder, reader = network.hosts.values()
    holder.run(f"ip link add name six up type veth peer name six netns {reader.path}")
    holder.run("ip address add fd00::1/64 dev six nodad")
    reader.run("ip address add fd00::2/64 dev six nodad", "ip link set six up")
    called, caller = ("[fd00::1]", "[fd00::2]") if family == "ipv6" else IPS.values()
    everywhere = {"listen": "[::]:7001"}
    knowing = everywhere | {"peers": {"a": f"{called}:7001"}}
    assert await trade(network, everywhere, knowing) == f"{caller}:7001"
