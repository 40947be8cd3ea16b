"""Guarantee 7: nobody synchronises. These run on GPUs only, real or simulated."""

import asyncio
import time

import numpy as np
import pytest

import tensorex as tx
from tests import harness
from tests.harness import BULK, assert_same, noise

pytestmark = [pytest.mark.anyio, pytest.mark.gpu_only]


@pytest.mark.parametrize("nbytes", [64, BULK], ids=["small", "bulk"])
@pytest.mark.parametrize("mode", ["copy", "lend", "give"])
async def test_send_follows_a_slow_kernel_on_the_callers_stream(pair, mode, nbytes):
    await pair.cross(noise(nbytes, 1))
    with pair.medium.side_stream():
        value = pair.place(np.zeros(nbytes, np.uint8))
        pair.medium.write_slowly(value, noise(nbytes), 0.1 * harness.SLOW)
        sending = asyncio.create_task(pair.send(value, mode=mode))
    del value
    assert_same(pair.fetch(await pair.recv()), noise(nbytes))
    await sending


async def test_recv_follows_a_slow_kernel_that_writes_to_out(pair):
    await pair.send(pair.place(noise()))
    with pair.medium.side_stream():
        out = pair.place(np.zeros(BULK, np.uint8))
        pair.medium.write_slowly(out, noise(seed=1), 0.1 * harness.SLOW)
        await pair.recv(out=out)
        assert_same(pair.fetch(out), noise())


async def test_a_slow_kernel_holds_up_no_other_call_and_no_timeout(pair):
    other = pair.place(noise(seed=1))
    await pair.send(other, "other")
    out, seconds = await pair.recv("other"), 1.0 * harness.SLOW
    with pair.medium.side_stream():
        value = pair.place(np.zeros(BULK, np.uint8))
        pair.medium.write_slowly(value, noise(), seconds)
        began, sending = time.monotonic(), pair.send(value, timeout=0.02)
    with pytest.raises(tx.DeadlineExceededError):
        await sending
    await asyncio.gather(pair.send(other, mode="lend"), pair.recv(out=out))
    assert time.monotonic() - began < seconds, "they waited for the kernel"


async def test_every_pairing_of_host_and_gpu(pair):
    sent = {"gpu": noise(seed=1), "host": noise(seed=2)}
    value = {"gpu": pair.place(sent["gpu"]), "host": sent["host"]}
    for _ in range(3):
        await pair.send(value)
    assert_same(await pair.recv(device=None), sent)
    assert_same(pair.fetch(await pair.recv()), sent)
    crossed = {"gpu": np.zeros(BULK, np.uint8), "host": pair.place(np.zeros(BULK, np.uint8))}
    await pair.recv(out=crossed, device=None)
    assert_same(crossed | {"host": pair.fetch(crossed["host"])}, sent)
