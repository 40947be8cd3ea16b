"""Where each flow is limited, a large value takes many connections, and each a like share."""

import pytest

from tensorex.quantities import MIB
from tests.harness import Program
from tests.network.topology import DATA_PORTS, IPS

pytestmark = pytest.mark.anyio
NBYTES = 64 * MIB
END = f"""
    import ast
    from tensorex.transports.tcp import connection_pool, manager, striping
    striping.CORES = 96  # as a GPU instance has
    connection_pool.IDLE_SECONDS = 60  # so that the test finds them all open
    way, settings = argv[1], ast.literal_eval(argv[2])
    # Pages of 1 KiB are too short to send in place.
    cache, pages = noise(2 * {NBYTES}).reshape(-1, 1024), np.arange(0, 2 * {NBYTES} // 1024, 2)
    value, sizes, cut = cache[pages], [], manager.cut_stripes
    manager.cut_stripes = lambda nbytes, width: sizes.append(nbytes) or cut(nbytes, width)
    with tx.blocking.Worker(argv[0], **settings) as node:
        if node.name == "reader":
            read = node.fetch if way == "chunks" else node.recv
            assert_same(read("x", src="holder"), (1, value) if way == "chunks" else value)
            assert (max(sizes) == {NBYTES}) == (way == "whole"), sizes
            print(node.stats().bytes_received["tcp"])
        elif way == "chunks":
            node.publish("x", value, version=1)
        else:
            sent = tx.Blocks(cache, pages) if way == "staged" else value
            node.send("x", sent, to="reader", mode="lend")
        input()
"""


@pytest.mark.parametrize(
    ("way", "called", "setting"),
    [
        ("whole", "holder", None),
        ("whole", "reader", 12),
        ("staged", "reader", None),
        ("chunks", "holder", None),
    ],
)
async def test_each_connection_carries_a_like_share(network, way, called, setting):
    connections = setting or 32
    network.cap_each_flow(f"{400 // connections}mbit")

    def start(side):
        settings = {"data_port": DATA_PORTS[0], "listen": f"{IPS[side]}:7001"}
        settings |= {"peers": {called: f"{IPS[called]}:7001"}, "tcp_connections": setting}
        return network.hosts[side].start(Program, END, side, way, settings)

    with start("holder"), start("reader") as reader:
        assert await reader.line() == str(NBYTES)
        shares = [count for count in network.bytes_to_reader() if count > 100_000]  # not the wire
    assert len(shares) == connections
    assert sum(shares) == pytest.approx(NBYTES, rel=0.01)
    assert max(shares) <= 2.1 * NBYTES / connections
    assert min(shares) >= 0.45 * NBYTES / connections
