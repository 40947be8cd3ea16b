import pytest

from tests.network.flows import Agent, Flows
from tests.network.topology import Network


@pytest.fixture
def network():
    with Network() as made:
        yield made


@pytest.fixture
async def flows(network):
    hosts = network.hosts.items()
    agents = {side: network.enter_context(host.start(Agent, side)) for side, host in hosts}
    yield Flows(agents)
    for side, agent in agents.items():
        print(f"The {side}'s log:\n{agent.stderr}")
        assert "Traceback" not in agent.stderr
