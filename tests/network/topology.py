"""Two hosts with a router between them. Faults are made in the router, unseen by either kernel."""

import json
import re
import tempfile
from contextlib import ExitStack

from tests.namespaces import Namespace

IPS = {"holder": "10.0.1.2", "reader": "10.0.2.2"}
DATA_PORTS = range(7100, 7200)
_FLOW_PORTS = range(40000, 40128)
_DATA_FILTER = " or ".join(
    f"( {end} >= :{DATA_PORTS[0]} and {end} <= :{DATA_PORTS[-1]} )" for end in ("sport", "dport")
)


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        self.router = self.enter_context(Namespace())
        self.hosts = {side: self.enter_context(Namespace()) for side in IPS}
        self._rules = []
        with self.router.entered(), open("/proc/sys/net/ipv4/ip_forward", "w") as forwarding:
            forwarding.write("1")
        for side, host in self.hosts.items():
            gateway = IPS[side].removesuffix("2") + "1"
            self.router.run(
                f"ip link add name {side} up type veth peer name eth0 netns {host.path}",
                f"ip address add {gateway}/24 dev {side}",
            )
            host.run(
                f"ip address add {IPS[side]}/24 dev eth0",
                "ip link set eth0 up",
                f"ip route add default via {gateway}",
            )

    def _drop(self, selector):
        self.router.run(f"ip rule add {selector} blackhole")
        self._rules.append(selector)

    def partition(self, *unheard):
        """Drop whatever these sides send."""
        for side in unheard:
            self._drop(f"iif {side}")

    def silence_data_ports(self):
        for end in ("sport", "dport"):
            self._drop(f"ipproto tcp {end} {DATA_PORTS[0]}-{DATA_PORTS[-1]}")

    def heal(self):
        while self._rules:
            self.router.run(f"ip rule del {self._rules.pop()} blackhole")

    def throttle(self):
        """Slow the way to the reader, so that a transfer lasts long enough to be disturbed."""
        self.router.run("tc qdisc add dev reader root tbf rate 16mbit burst 128k latency 100ms")

    def unthrottle(self):
        self.router.run("tc qdisc del dev reader root")

    def cap_each_flow(self, rate):
        """As a cloud does, on the way to the reader. Data ports must be among DATA_PORTS."""
        for host in self.hosts.values():
            with host.entered(), open("/proc/sys/net/ipv4/ip_local_port_range", "w") as ports:
                ports.write(f"{_FLOW_PORTS[0]} {_FLOW_PORTS[-1]}")
        with tempfile.NamedTemporaryFile("w") as batch:
            print("qdisc add dev reader root handle 1: htb", file=batch)
            for port in _FLOW_PORTS:
                where, flow = "add dev reader parent 1:", f"1:{port:x}"
                print(f"class {where} classid {flow} htb rate {rate} quantum 65536", file=batch)
                for end in ("sport", "dport"):
                    match = f"u32 match ip {end} {port} 0xffff"
                    print(f"filter {where} protocol ip prio 1 {match} flowid {flow}", file=batch)
            batch.flush()
            self.router.run(f"tc -batch {batch.name}")

    def bytes_to_reader(self):
        """What each open connection to a data port has brought, by the kernel's count."""
        sockets = self.hosts["reader"].run(f"ss -Htni state established {_DATA_FILTER}")
        return [int(count) for count in re.findall(r"bytes_received:(\d+)", sockets)]

    def lose_packets(self, one_in):
        """Each way, by the low bits of the IP identifier. Not 0, which every SYN-ACK has."""
        for side, host in self.hosts.items():
            host.run("ip link set eth0 gso_max_segs 1")  # so that packets are lost one by one
            self.router.run(
                f"tc qdisc add dev {side} root handle 1: htb",
                f"tc class add dev {side} parent 1: classid 1:1 htb rate 1gbit",
                f"tc qdisc add dev {side} parent 1:1 handle 2: pfifo limit 0",
                f"tc filter add dev {side} parent 1: protocol ip "
                f"u32 match u16 1 {one_in - 1:#x} at 4 flowid 1:1",
            )

    def packets_lost(self, towards):
        return json.loads(self.router.run(f"tc -s -j qdisc show dev {towards} root"))[0]["drops"]

    def reset(self, side, *, data_only):
        """Abort a host's connections, which sends resets to the other. Returns how many."""
        chosen = _DATA_FILTER if data_only else ""
        return len(self.hosts[side].run(f"ss -HKtn state established {chosen}").splitlines())
