"""More than 2 GiB, which one protobuf message or one system call cannot carry."""

import numpy as np
import pytest

import tensorex as tx
from tests.harness import Daemon, assert_nothing_held

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(300)]


@pytest.mark.parametrize("transport", ["shm", "cma", "tcp", "grpc"])
async def test_a_tensor_of_more_than_two_gibibytes(transport):
    sent = np.arange((2**31 + 2**20) // 8 + 1)
    with Daemon("a", transports=transport) as daemon:
        async with tx.connect(daemon.address) as a, tx.Worker("b", peers={"a": a.address}) as b:
            await a.send("x", sent, to="b")
            assert np.array_equal(await b.recv("x", src="a", out=np.empty_like(sent)), sent)
            assert (await b.stats()).bytes_received == {transport: sent.nbytes}
            await assert_nothing_held(a, b)
