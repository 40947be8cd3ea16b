import grpc
import pytest

import tensorex as tx
from tests.harness import assert_nothing_held, free_address


@pytest.fixture(scope="session", autouse=True)
def private_network():
    with open("/proc/net/route") as routes:
        is_routed = len(routes.readlines()) > 1
    if is_routed:
        pytest.exit("TensorFlow listens on every interface: use scripts/test-tensorflow", 1)


@pytest.fixture
async def ext():
    """A tensorex worker that TensorFlow can pull from."""
    async with tx.Worker("ext", tensorflow=True, insecure=True, linger=0) as worker:
        yield worker
        await assert_nothing_held(worker)


@pytest.fixture
async def server(ext):
    """A TensorFlow server, "worker". It and `ext` know each other."""
    from tests.tensorflow.server import Server

    address = free_address()
    async with grpc.aio.insecure_channel(address) as channel:
        started = await Server(address, channel).start(ext.address)
        await ext.add_peer("worker", f"tf://{address}")
        yield started
