"""Times a large value between two namespaces whose flows are capped. It needs root."""

from tests.harness import Program
from tests.network.topology import DATA_PORTS, IPS, Network

FLOW_RATE = "100mbit"  # low enough that the cores are not the limit
END = """
    import ast, statistics
    value, seconds = noise(64 << 20), []
    with tx.blocking.Worker(argv[0], **ast.literal_eval(argv[1])) as node:
        for _ in range(3):
            if node.name == "holder":
                node.send("x", value, to="reader", mode="lend")
            else:
                began = time.monotonic()
                node.recv("x", src="holder", out=value)
                seconds.append(time.monotonic() - began)
    print(8e-6 * value.nbytes / statistics.median(seconds) if seconds else "")
"""


def measure(connections):
    with Network() as network:
        network.cap_each_flow(FLOW_RATE)
        ends = {}
        for side, host in network.hosts.items():
            settings = {"listen": f"{IPS[side]}:7001", "data_port": DATA_PORTS[0]}
            settings |= {"peers": {"holder": f"{IPS['holder']}:7001"}}
            settings |= {"tcp_connections": connections}
            ends[side] = network.enter_context(host.start(Program, END, side, settings))
        return float(ends["reader"].read_line(timeout=60))


if __name__ == "__main__":
    for connections in (2, 4, 20, 32):
        print(f"tcp_connections={connections}: {measure(connections):,.0f} Mb/s")
