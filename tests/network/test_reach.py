"""Who can reach a worker, at what address, and by which transports."""

import pytest

from tests.harness import BULK, Program
from tests.namespaces import Namespace
from tests.network.topology import IPS

pytestmark = pytest.mark.anyio

# Each passes a value to the other by name, on a channel and as a version.
TRADER = """
    import ast
    from tests.namespaces import use_hosts_file
    name, peer, settings = argv[0], argv[1], ast.literal_eval(argv[2])
    if "hosts" in settings:
        use_hosts_file(settings.pop("hosts"))
    with tx.blocking.Worker(name, **settings) as node:
        print(node.address)
        node.send("keyed", noise(), to=peer)
        node.publish("version", noise(), version=1)
        with node.sender("channel", to=peer) as sender:
            sender.send(noise())
        with node.receiver("channel", src=peer) as receiver:
            assert_same(list(receiver), [noise()])
        assert_same(node.recv("keyed", src=peer), noise())
        assert_same(node.fetch("version", src=peer), (1, noise()))
        stats = node.stats()
        print(stats.peers[0].address)
        print(stats.bytes_received["tcp"], stats.bytes_received["shm"], stats.bytes_received["cma"])
        input()
"""
ALL_BY_TCP = f"{3 * BULK} 0 0"


async def trade(network, called, caller):
    """Returns the address that the one who was called has for its caller."""
    holder, reader = network.hosts.values()
    with holder.start(Program, TRADER, "a", "b", called) as a:
        with reader.start(Program, TRADER, "b", "a", caller) as b:
            said = [[await program.line() for _ in range(3)] for program in (a, b)]
    assert said[0][2] == said[1][2] == ALL_BY_TCP
    return said[0][1]


async def test_workers_that_listen_everywhere_are_known_by_where_they_call_from(network):
    everywhere = {"listen": "0.0.0.0:7001"}
    caller = everywhere | {"peers": {"a": f"{IPS['holder']}:7001"}}
    assert await trade(network, everywhere, caller) == f"{IPS['reader']}:7001"


async def test_a_name_that_means_loopback_at_home_reaches_its_worker_from_elsewhere(network):
    """Debian gives a machine's own name the address 127.0.1.1."""
    called, caller = (
        {
            "listen": "0.0.0.0:7001",
            "advertise": f"{own}:7001",
            "hosts": f"127.0.1.1 {own}\n{IPS[other]} {other}",
            "peers": {"a": "holder:7001"},
        }
        for own, other in (("holder", "reader"), ("reader", "holder"))
    )
    assert await trade(network, called, caller) == "reader:7001"


async def test_a_worker_on_loopback_can_still_call_another_host(network):
    address = f"{IPS['holder']}:7001"
    await trade(network, {"listen": address}, {"peers": {"a": address}})


async def test_another_user_with_the_token_shares_no_memory():
    # The checkout may be closed to that user, so a first trade loads all that is needed.
    as_nobody = """
    with tx.blocking.Worker("warm", token="t") as warm, tx.blocking.connect(
        warm.address, token="t"
    ) as client:
        client.send("x", noise(), to="warm")
        client.recv("x", src="warm")
    import ast, tests.namespaces
    os.setgroups([]); os.setgid(65534); os.setuid(65534)
    """
    token = {"token": "shared-by-both-users"}
    with Namespace() as host, host.start(Program, TRADER, "a", "b", token) as root:
        settings = token | {"peers": {"a": await root.line()}}
        with host.start(Program, as_nobody + TRADER, "b", "a", settings) as nobody:
            assert [await nobody.line() for _ in range(3)][2] == ALL_BY_TCP
            assert [await root.line() for _ in range(2)][1] == ALL_BY_TCP
