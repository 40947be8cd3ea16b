"""What every launcher tells a worker, and the parts that they share."""

from __future__ import annotations

import os
import re
import socket
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address

from tensorex.errors import InvalidArgumentError
from tensorex.names import DeviceName, WorkerName
from tensorex.net.addresses import Address
from tensorex.quoting import quoted
from tensorex_server.settings import Peers, Settings

LOOPBACK = "127.0.0.1"
MAX_TASKS = 2**20


class Launch(ABC):
    name: WorkerName

    async def place(self, settings: Settings) -> Settings:
        """The settings, with where to listen if the user has not said."""
        if settings.listen is not Settings.listen:  # one that was given may equal the default
            return settings
        listen, advertise = await self._addresses(settings)
        return replace(settings, listen=listen, advertise=settings.advertise or advertise)

    @abstractmethod
    async def _addresses(self, settings: Settings) -> tuple[Address, Address | None]:
        """The narrowest address to listen on that the job can reach, and the one to advertise."""

    @abstractmethod
    async def meet(self, settings: Settings, address: str) -> Peers:
        """The job's workers, once this one listens at `address`."""


def is_loopback(host: str) -> bool:
    """By its spelling alone: another name may mean loopback here and not elsewhere."""
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def every_interface() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def check_job(what: str, job: object) -> str:
    with suppress(InvalidArgumentError):
        if isinstance(job, str) and DeviceName.parse(job).worker.job == job:
            return job
    raise InvalidArgumentError(f"{what} must be a job's name, such as 'trainer', not {quoted(job)}")


def variable(*names: str) -> tuple[str, str]:
    """The first of these variables that is set, and its value."""
    for name in names:
        if value := os.environ.get(name):
            return name, value
    raise InvalidArgumentError(f"`from_env` needs {' or '.join(names)}, which is not set")


def number(what: str, value: object, least: int = 0, most: int = MAX_TASKS) -> int:
    if not re.fullmatch("[0-9]{1,18}", str(value)) or not least <= int(str(value)) <= most:
        raise InvalidArgumentError(
            f"{what} must be a number from {least} to {most}, not {quoted(value)}"
        )
    return int(str(value))
