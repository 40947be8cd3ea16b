"""What would set the speed on a real NIC, counted so that it can be tested without one."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    connections: int = 0  # made for reading
    registrations: int = 0
    deregistrations: int = 0
    work_requests: int = 0
    completions: int = 0
