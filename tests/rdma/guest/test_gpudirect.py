"""Simulated GPUs on a real verbs device. Registering by dma-buf can only be seen to fail here."""

import asyncio
import logging
import time

import numpy as np
import pytest

from tensorex.errors import NeedsStagingError
from tensorex.memory.gpu import driver
from tensorex.memory.gpu.cuda import RemoteWrites, out_of_memory
from tensorex.memory.layouts import region_of
from tensorex.memory.regions import Region
from tensorex.transports.rdma.device import nics
from tensorex.transports.rdma.gpu import registry as gpu_registry
from tests.harness import assert_same, eventually, noise
from tests.media import open_medium
from tests.rdma.guest.support import (
    MIB,
    Caches,
    Ends,
    counters,
    lend,
    pinned_bytes,
    resources,
    two_workers,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def gpu(caplog):
    caplog.set_level(logging.INFO, "tensorex")
    with open_medium("simulated") as medium:
        medium.cuda.calls.clear()
        yield medium


@pytest.fixture
def reachable(gpu, monkeypatch):
    monkeypatch.setattr(gpu.cuda, "peer_memory", True)
    return gpu


def settled(gpu, array, index=0):
    """A region that carries no ready event, so its upload must have ended."""
    tensor = gpu.upload(array, index)
    tensor.get()
    return Region(tensor.data.ptr, array.nbytes, tensor, index)


def blank(nbytes=MIB):
    return np.zeros(nbytes, np.uint8)


def said(caplog, text):
    return [message for message in caplog.messages if text in message]


async def test_an_unreachable_gpu_is_staged_and_the_reason_is_logged_once(gpu, caplog):
    async with two_workers() as (a, b):
        before = (await b.stats()).bytes_received["rdma"]
        for seed in range(2):
            out = gpu.place(blank())
            await lend(a, b, gpu.place(noise(MIB, seed)), out)
            assert_same(out.get(), noise(MIB, seed))
        assert (await b.stats()).bytes_received["rdma"] == before + 2 * MIB
    assert (gpu.cuda.calls["pinned bytes"], gpu.cuda.calls["pageable bytes"]) == (4 * MIB, 0)
    reasons = said(caplog, "GPUDirect")
    assert len(reasons) == 2  # one from each worker
    for reason in reasons:
        assert "unavailable between cuda:0 and rxe0" in reason
        by_dma_buf, by_peer_memory = reason.split("By peer memory")
        assert "Operation not supported" in by_dma_buf and "open kernel modules" in by_dma_buf
        assert "Bad address" in by_peer_memory and "modprobe nvidia-peermem" in by_peer_memory


async def test_every_pairing_is_direct_and_registered_once(reachable, caplog):
    calls = reachable.cuda.calls
    sources, outs = ([reachable.place(blank()), blank()] for _ in range(2))
    async with two_workers() as (a, b):
        await lend(a, b, reachable.place(blank()), reachable.place(blank()))
        assert len(said(caplog, "works between cuda:0 and rxe0 by peer memory")) == 2
        calls.clear()
        before = counters(a).registrations, counters(b).registrations
        for seed, (i, j) in enumerate([(0, 0), (0, 1), (1, 0), (0, 0)]):
            if i:
                sources[i][:] = noise(MIB, seed)
            else:
                sources[i].set(noise(MIB, seed))
            await lend(a, b, sources[i], outs[j])
            assert_same(outs[j] if j else outs[j].get(), noise(MIB, seed))
        assert calls == {"flush_remote_writes": 3}  # and no copy
        assert (counters(a).registrations, counters(b).registrations) == tuple(np.add(before, 2))


async def test_one_offer_may_cross_granules_gpus_and_the_host(reachable, monkeypatch):
    monkeypatch.setattr(gpu_registry, "GRANULE_BYTES", MIB // 4)
    sent = [noise(MIB, seed) for seed in range(3)]
    sources = [settled(reachable, sent[0]), region_of(sent[1]), settled(reachable, sent[2], 1)]
    out = settled(reachable, blank(3 * MIB))
    async with Ends() as ends:
        parts = [source.slice(1001, MIB - 2002) for source in sources]
        await ends.copy_regions(parts, [out.slice(3003, 3 * MIB - 6006)])
        assert ends.counters.registrations == 12
    expected = np.concatenate([blank(3003), *(each[1001:-1001] for each in sent), blank(3003)])
    assert_same(out.owner.get(), expected)


async def test_blocks_are_read_and_written_where_they_lie(reachable, monkeypatch, copied):
    monkeypatch.setattr(gpu_registry, "GRANULE_BYTES", MIB // 4)
    caches = Caches(2, 50, 20_000, reachable)  # three pages of each layer straddle granules
    async with two_workers() as (a, b):
        await lend(a, b, reachable.place(blank()), reachable.place(blank()))  # the trials
        copied.clear()
        reachable.cuda.calls.clear()
        before = counters(a).registrations, counters(b).registrations
        for count in (50, 20, 20):
            await caches.request(a, b, count)
            assert (counters(a).registrations, counters(b).registrations) == tuple(
                np.add(before, 8)
            )
        assert (sum(copied), reachable.cuda.calls) == (0, {"flush_remote_writes": 3})


@pytest.mark.parametrize(("is_reachable", "page_bytes"), [(False, 20_000), (True, 1000)])
async def test_blocks_that_are_unreachable_or_short_are_staged(
    gpu, monkeypatch, is_reachable, page_bytes
):
    monkeypatch.setattr(gpu.cuda, "peer_memory", is_reachable)
    count = 200_000 // page_bytes
    caches = Caches(2, 2 * count, page_bytes, gpu)
    async with two_workers() as (a, b):
        await caches.request(a, b, count)
    assert gpu.cuda.calls["pinned bytes"] == 2 * 400_000  # once at each end


async def test_a_new_allocation_at_an_old_address_is_registered_anew(reachable, monkeypatch):
    monkeypatch.setattr(gpu_registry, "CENSUS_SECONDS", 3600)
    addresses, out = set(), blank(MIB + 8)
    async with Ends() as ends:
        for seed in range(3):
            source = settled(reachable, noise(out.nbytes, seed))
            addresses.add(source.address)
            await ends.copy_regions([source], [region_of(out)])
            assert_same(out, noise(out.nbytes, seed))
            del source
            await eventually(lambda: not any(map(reachable.cuda.allocation, addresses)))
        assert (len(addresses), ends.transports[0].counters.registrations) == (1, 3)


async def test_a_registration_ends_after_its_allocation_and_no_sooner(reachable):
    async with Ends() as ends:
        before = pinned_bytes()
        source, out = settled(reachable, noise(MIB)), settled(reachable, blank())
        await ends.copy_regions([source], [out])
        assert pinned_bytes() == before + 2 * MIB
        del source
        await eventually(lambda: pinned_bytes() == before + MIB)
        await asyncio.sleep(1.5 * gpu_registry.CENSUS_SECONDS)
        assert ends.counters.deregistrations == 0
        del out
        await eventually(lambda: pinned_bytes() == before)


async def test_trials_and_registrations_leave_nothing_open(reachable):
    source, out = settled(reachable, noise(MIB)), settled(reachable, blank())
    before = resources()
    async with Ends() as ends:
        await asyncio.gather(*(ends.copy_regions([source], [out]) for _ in range(3)))
        assert ends.counters.registrations == 1
    await eventually(lambda: all(count <= before[kind] for kind, count in resources().items()))


@pytest.mark.parametrize("slow", ["source", "out"])
async def test_the_nic_waits_for_a_slow_kernel(reachable, slow):
    cuda = reachable.cuda
    source, out = settled(reachable, noise(MIB)), settled(reachable, blank())
    async with Ends() as ends:
        await ends.copy_regions([source], [out])  # so that no trial hides a missing wait
        late, stream = source if slow == "source" else out, cuda.current_stream(0)
        reachable.write_slowly(late.owner, noise(MIB, 1), 2.0)
        late.ready = cuda.new_event(0)
        cuda.record(late.ready, stream)
        await ends.copy_regions([source], [out])
    assert_same(out.owner.get(), noise(MIB, 1 if slow == "source" else 0))


async def test_the_flush_follows_the_reads_and_precedes_the_return(reachable, monkeypatch):
    out, flushed = reachable.place(blank()), []

    def flush(gpu):
        seen = out.get()
        time.sleep(0.5)
        flushed.append(seen)

    async with two_workers() as (a, b):
        await lend(a, b, noise(MIB, 1), out)
        monkeypatch.setattr(reachable.cuda, "flush_remote_writes", flush)
        await lend(a, b, noise(MIB, 2), out)
        assert_same(flushed, [noise(MIB, 2)])


@pytest.mark.parametrize(
    ("order", "staged"), [(RemoteWrites.AT_ONCE, 0), (RemoteWrites.UNORDERED, MIB)]
)
async def test_a_gpu_with_no_flush_is_a_target_only_if_it_orders_writes(
    reachable, monkeypatch, order, staged
):
    monkeypatch.setattr(reachable.cuda, "write_order", order)
    out = reachable.place(blank())
    async with two_workers() as (a, b):
        await lend(a, b, reachable.place(noise(MIB)), out)
    assert_same(out.get(), noise(MIB))
    assert reachable.cuda.calls["pinned bytes"] == staged


async def test_a_trial_that_brings_the_wrong_bytes_fails(reachable, monkeypatch, caplog):
    source = settled(reachable, noise(MIB))
    monkeypatch.setattr(reachable.cuda, "copy", lambda *_: None)
    async with Ends() as ends:
        with pytest.raises(NeedsStagingError):
            await ends.copy_regions([source], [region_of(blank())])
    assert len(said(caplog, "a READ from the GPU brought the wrong bytes")) == 1


async def test_a_full_gpu_only_puts_the_trial_off(reachable, monkeypatch):
    source, out = settled(reachable, noise(MIB)), blank()
    async with Ends() as ends:
        with monkeypatch.context() as full, pytest.raises(NeedsStagingError):
            full.setattr(reachable.cuda, "capacity", 0)
            await ends.copy_regions([source], [region_of(out)])
        await ends.copy_regions([source], [region_of(out)])
    assert_same(out, noise(MIB))


async def test_memory_that_cannot_be_registered_is_staged(reachable, monkeypatch):
    def exhausted(gpu, address):
        raise out_of_memory("no BAR space")

    good, refused, out = reachable.place(noise(MIB)), reachable.place(noise(MIB, 1)), blank()
    monkeypatch.setattr(reachable.cuda, "exportable", False)
    pooled = reachable.place(noise(MIB, 2))
    async with two_workers() as (a, b):
        await lend(a, b, good, out)
        assert reachable.cuda.calls["pinned bytes"] == 0
        assert_same(await lend(a, b, pooled, out), noise(MIB, 2))
        monkeypatch.setattr(reachable.cuda, "sync_memory_operations", exhausted)
        assert_same(await lend(a, b, refused, out), noise(MIB, 1))
    assert reachable.cuda.calls["pinned bytes"] == 2 * MIB


async def test_registrations_stay_within_the_bar(reachable, monkeypatch, tmp_path):
    device = tmp_path / "bus/pci/devices" / reachable.cuda.pci_bus_id(0)
    device.mkdir(parents=True)
    (device / "resource").write_text(f"0x0 {4 * MIB - 1:#x} 0x200\n")
    (tmp_path / "class").symlink_to(nics.SYSFS / "class")
    monkeypatch.setattr(nics, "SYSFS", tmp_path)
    monkeypatch.setattr("tensorex.transports.rdma.registration.quotas._by_limit", {})
    sources, out = [settled(reachable, noise(MIB, seed)) for seed in range(5)], blank()
    async with Ends() as ends:
        for seed, source in enumerate(sources):
            await ends.copy_regions([source], [region_of(out)])
            assert_same(out, noise(MIB, seed))
        assert ends.transports[0].counters.deregistrations == 2
        with pytest.raises(NeedsStagingError, match="BAR space"):
            await ends.copy_regions(sources, [region_of(blank(5 * MIB))])


async def test_host_tensors_never_load_cuda(monkeypatch):
    loads = []
    monkeypatch.setattr(driver, "Cuda", lambda: loads.append("CUDA"))
    async with two_workers() as (a, b):
        assert_same(await lend(a, b, noise(MIB)), noise(MIB))
    assert (loads, driver.loaded()) == ([], None)
