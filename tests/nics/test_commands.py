"""What `tensorex doctor` and `tensorex bench` show of the NICs."""

import asyncio
import sys
from functools import partial

import pytest

from tensorex.transports.rdma.device import nics
from tensorex_client.cli import bench
from tensorex_client.cli.meeting import meet
from tensorex_server.cli.doctor.examination import Finding, print_report
from tensorex_server.cli.doctor.facts import machine_facts, transport_facts
from tests.harness import workers
from tests.nics import machines
from tests.nics.model import modelled

pytestmark = pytest.mark.anyio


@pytest.fixture
def rows(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    return lambda: [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


async def test_the_doctor_says_of_each_nic_why_it_is_used_or_not(tmp_path, monkeypatch, rows):
    machine = machines.b200(tmp_path / "sys", "InfiniBand", as_root=False)
    machine.nic("mlx5_12", machines.at_root(0xF0), 1, rate=25)
    machine.set_link("mlx5_11", None)
    monkeypatch.setenv("NCCL_IB_HCA", "^mlx5_5")
    with modelled(machine):
        async with workers("a", transports=["rdma"]) as (a,):
            facts = machine_facts("rdma") | transport_facts(a._backend.endpoint.transports["rdma"])
    facts["gpus"], facts["driver_cuda"] = [{"index": 0, "name": "", "pci": machine.gpus[2]}], "13"
    print_report({"rdma": Finding(True, None, facts)}, is_well=True, as_json=False)
    shown = [row for row in rows() if row.startswith("mlx5_")]
    assert [row.partition(":")[0] for row in shown] == [f"mlx5_{number}" for number in range(13)]
    assert "InfiniBand 100" in shown[0] and "no: it manages the NVSwitches" in shown[0]
    assert (
        shown[4]
        == f"mlx5_4:1 InfiniBand 400 0 (fe80::1) {machine.gpus[0]} yes: it is on the fabric"
    )
    assert shown[5].endswith(f"400 {machine.gpus[1]} no: NCCL_IB_HCA leaves it out")
    assert "cuda:0 yes" in shown[6]
    assert f"down {machine.gpus[7]} no: port 1 is not active" in shown[11]
    assert "no: a last resort" in shown[12]


def test_without_pyverbs_it_lists_the_nics_and_prints_the_command_whole(
    tmp_path, monkeypatch, rows
):
    monkeypatch.setattr(nics, "SYSFS", machines.flat(tmp_path / "sys").root)
    command = " && ".join([f"{sys.executable} -m pip install pyverbs"] * 9)
    finding = Finding(False, f"to install it, run: {command}", machine_facts("rdma"))
    print_report({"rdma": finding}, is_well=False, as_json=False)
    *table, last = rows()
    assert last == command
    assert "mlx5_7:1 InfiniBand 400 0008:00:00.0 no: rdma did not start" in table


async def test_the_bench_shows_the_bytes_on_each_nic(tmp_path, rows):
    size = 64 << 20
    with modelled(machines.without_gpus(tmp_path / "sys", 400, 400, 25)):
        async with workers("a", "b", transports=["rdma"]) as (a, b):
            lead = partial(bench.lead, sizes=[size], seconds=0)
            report, _ = await asyncio.gather(
                meet(a, "b", lead, sends=True, timeout=50),
                meet(b, "a", bench.follow, sends=False, timeout=50),
            )
    half = bench.MIN_ROUNDS * size // 2
    assert report["transfers"][0]["nic_bytes"] == {"mlx5_0": half, "mlx5_1": half, "mlx5_2": 0}
    bench.print_report(report, as_json=False)
    assert {"receiver's NIC MB at 64 MiB", "mlx5_1 100.7", "mlx5_2 0.0"} <= set(rows())
