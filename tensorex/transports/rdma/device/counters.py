"""What would set the speed on a real NIC, counted so that it can be tested without one."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    connections: int = 0  # made for reading
    registrations: int = 0
    deregistrations: int = 0
    work_requests: int = 0  # READs
    completions: int = 0  # of READs
    writes: int = 0  # on wires: frames' fragments, cargo, notices and credits
    bindings: int = 0  # requests that open or shut a memory window
    regrows: int = 0  # times that a value outgrew this end's tensor buffers
    payload_copies: int = 0  # of cargo that this end could not write from where it lay
