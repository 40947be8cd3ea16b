"""Starts the nodes of a case in the actors' processes, and connects them."""

from tests.sweep.cases import TOPOLOGIES
from tests.sweep.processes import wait_for_rest


class Cluster:
    def __init__(self, processes, case):
        self.case, self._processes = case, processes
        self.roles = TOPOLOGIES[case.topology]
        # The roles whose processes run the worker of each end, and that worker's name.
        hosts = self.roles[1:-1] or self.roles
        self.hosts = {"sender": hosts[0], "receiver": hosts[-1]}
        self._names = dict(zip(hosts, "ab", strict=False))
        self._addresses = {}

    def __getitem__(self, role):
        is_shared = role == "receiver" and role not in self.roles
        return self._processes["sender" if is_shared else role]

    def rest(self):
        roles = (*self.roles, "network") if self.case.action == "cut" else self.roles
        wait_for_rest([self[role] for role in roles])

    def start(self):
        for role in self._names:
            self._start_worker(role)
        self._introduce()
        for end, other in (("sender", "receiver"), ("receiver", "sender")):
            if self.case.has_daemons:
                self._connect(end)
            self[end].ask("open_end", end, self.case, self._names[self.hosts[other]])

    def replace(self, end):
        """Start a successor to a node that was closed."""
        if self.case.has_daemons:
            self._connect(end)
        else:
            self._start_worker(end)
            self._introduce()

    def stop(self):
        for end in self.hosts:
            self[end].ask("leave", end)
        for role in self._names:
            self[role].ask("assert_nothing_held")
        for role in ("sender", "receiver", *self.roles[1:-1], "network"):
            self[role].ask("reset")

    def _start_worker(self, role):
        name = self._names[role]
        self._addresses[role] = self[role].ask("start_worker", name, self.case.transport)

    def _introduce(self):
        for role in self._names:
            for other in self._names.keys() - {role}:
                self[role].ask("add_peer", self._names[other], self._route("peers", other))

    def _connect(self, end):
        self[end].ask("connect", self._route(end, self.hosts[end]), self.case.transport)

    def _route(self, connection, role):
        """A worker's address, or that of a proxy for it if this connection is to be cut."""
        if self.case.ending == f"cut_{connection}":
            return self["network"].ask("start_proxy", connection, self._addresses[role])
        return self._addresses[role]
