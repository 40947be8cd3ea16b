"""A job whose addresses are all known before it starts."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from tensorex.errors import FailedPreconditionError
from tensorex.names import WorkerName
from tensorex.net.addresses import Address
from tensorex_server.launchers.launch import LOOPBACK, Launch, every_interface, is_loopback
from tensorex_server.rpc.service import listening_address
from tensorex_server.settings import Peers, Settings


class Roster(Launch):
    def __init__(self, name: WorkerName, tasks: Mapping[WorkerName, Address]) -> None:
        self.name, self.tasks = name, tasks
        hosts = {address.host for address in tasks.values()}
        # All on one host, whose name then need not even resolve.
        self._at_home = name in tasks and len(hosts) == 1 and not is_loopback(*hosts)

    async def _addresses(self, settings: Settings) -> tuple[Address, Address | None]:
        own = self.tasks.get(self.name)
        if own is None:  # no one will call it
            return settings.listen, None
        if self._at_home:
            return Address(LOOPBACK, own.port), None
        if is_loopback(own.host):
            return own, None
        with suppress(OSError, FailedPreconditionError):
            found = (await own.resolve())[0]
            if not is_loopback(found.host):
                await listening_address(Address(found.host, 0))
                return found, own
        # Here its name means loopback, or a proxy, or nothing yet: the interface cannot be known.
        return Address(every_interface(), own.port), own

    async def meet(self, settings: Settings, address: str) -> Peers:
        others = [(name, at) for name, at in self.tasks.items() if name != self.name]
        if self._at_home and is_loopback(host := settings.listen.host):
            return tuple((name, Address(host, at.port)) for name, at in others)
        return tuple(others)
