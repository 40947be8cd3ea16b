import pytest

from tests.network.flows import Flows
from tests.network.topology import Network


@pytest.fixture
def network():
    with Network() as made:
        yield made


@pytest.fixture
async def flows(network):
    with Flows(network) as made:
        yield made
