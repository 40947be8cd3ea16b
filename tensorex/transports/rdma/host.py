"""This worker's devices: which are up, and how near each is to the host's memory or a GPU's."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from functools import partial

from tensorex.errors import TransportError
from tensorex.memory.gpu.driver import cuda, load
from tensorex.threads import waiters
from tensorex.transports.rdma.device import topology, verbs
from tensorex.transports.rdma.device.devices import describe_exclusions, open_devices
from tensorex.transports.rdma.device.nics import Nic, find_nics
from tensorex.transports.rdma.device.ports import Port
from tensorex.transports.rdma.device.settings import RdmaSettings
from tensorex.v1.rdma_pb2 import RdmaDevices

log = logging.getLogger("tensorex")
REFRESH_SECONDS = 1.0  # between looks at the ports that are down, each of which asks the firmware


def check_for_devices(settings: RdmaSettings) -> list[Nic]:
    """Raises unless pyverbs is there, or before that if no NIC would have a use for it."""
    nics = find_nics(settings)
    if nics and all(nic.excluded for nic in nics):
        raise TransportError(describe_exclusions(nics))
    verbs.library()
    return nics


class HostDevices:
    def __init__(self, nics: Sequence[Nic], settings: RdmaSettings, listen_ip: str | None) -> None:
        verbs.protect_from_forks()
        self.settings = settings
        self.devices, self.excluded = open_devices(nics, settings, listen_ip)
        self._refreshed, self._uses_last_resort = -math.inf, False
        # By GPU, with the NICs that were up when it was made.
        self._rankings: dict[int | None, tuple[list[Nic], topology.Ranking]] = {}
        names = ", ".join(nic.name for nic in nics)
        self.warnings = [*settings.warnings, *self._gid_warnings()]
        for warning in self.warnings:
            log.warning("%s. The RDMA devices here are %s", warning, names)

    def close(self) -> None:
        for device in self.devices:
            device.close()

    def note_last_resort(self, name: str) -> None:
        if not self._uses_last_resort:
            self._uses_last_resort = True
            log.warning("a peer is read from by %s, as no path on the fabric reaches it", name)

    def fabric(self, up: Sequence[Nic]) -> Sequence[Nic]:
        """Those that carry values while any of them works. A user's own choice is taken whole."""
        return up if self.settings.devices else topology.on_fabric(up)

    def up(self) -> list[Nic]:
        if time.monotonic() > self._refreshed + REFRESH_SECONDS:
            for device in self.devices:
                if device.port is None:
                    device.refresh()
            self._refreshed = time.monotonic()
        return [device.nic for device in self.devices if device.port is not None]

    async def describe(self, gpu: int | None) -> RdmaDevices:
        """The devices that are up, the best first for the memory of a GPU or of the host."""
        up = self.up()
        problems = "; ".join(f"{d.name}: {d.problem}" for d in self.devices if d.port is None)
        described = RdmaDevices(problems=problems)
        numbers = {device.name: number for number, device in enumerate(self.devices)}
        for nic, distance in await self._ranking(up, gpu) if up else ():
            described.devices.add(
                number=numbers[nic.name],
                name=nic.name,
                infiniband=nic.infiniband,
                megabits_per_second=round(nic.rate * 1000),
                distance=distance,
            )
        return described

    async def _ranking(self, up: list[Nic], gpu: int | None) -> topology.Ranking:
        known, ranking = self._rankings.get(gpu, ([], []))
        if known != up:
            if gpu is None:
                ranking = topology.rank_for_host(up, self.fabric(up))
            else:
                await load()
                ranking = await waiters.run(partial(self._rank_for_gpu, up, gpu))
            self._rankings[gpu] = up, ranking
        return ranking

    def _rank_for_gpu(self, up: list[Nic], gpu: int) -> topology.Ranking:
        return topology.rank_for_gpu(up, self.fabric(up), cuda().pci_bus_id(gpu))

    def _gid_warnings(self) -> list[str]:
        index = self.settings.nccl_gid_index

        def lacks_it(port: Port | None) -> bool:
            return bool(port and not port.infiniband and index not in (None, port.gid.table_index))

        lacking = ", ".join(device.name for device in self.devices if lacks_it(device.port))
        warning = f"NCCL_IB_GID_INDEX is ignored on {lacking}, where there is no GID {index}"
        return [warning] if lacking else []
