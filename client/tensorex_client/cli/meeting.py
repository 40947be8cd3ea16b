"""How the two commands of `tensorex bench` find each other, each beside its own daemon.

They meet in a step of their own, and leave nothing on their workers when they end.
"""

from __future__ import annotations

import asyncio
import errno
import secrets
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorex.api.calls import Mode
from tensorex.api.node import Node
from tensorex.errors import (
    AbortedError,
    DeadlineExceededError,
    InvalidArgumentError,
    TensorexError,
)
from tensorex.names import DeviceName
from tensorex.net.addresses import Address

T = TypeVar("T")
NAME = "tensorex-bench"
FINISH_SECONDS = 0.5
CLEANUP_SECONDS = 3.0


@dataclass(frozen=True)
class Meeting:
    """One end of a conversation, in a step that nothing else uses."""

    node: Node
    other: str
    step: str
    timeout: float

    async def say(self, value: Any, mode: Mode = "copy") -> None:
        # The ttl frees the value even if this command is killed.
        await self.node.send(
            NAME,
            value,
            to=self.other,
            step=self.step,
            mode=mode,
            ttl=self.timeout,
            timeout=self.timeout,
        )

    async def hear(self) -> Any:
        return await self.node.recv(NAME, src=self.other, step=self.step, timeout=self.timeout)


async def meet(
    node: Node,
    other: str,
    talk: Callable[[Meeting], Coroutine[Any, Any, T]],
    *,
    sends: bool,
    timeout: float,
) -> T:
    """Wait for the command beside `other`, and run this end's `talk` with it."""
    other = str(DeviceName.parse(other).worker)
    if other == node.name:
        raise InvalidArgumentError(f"the daemon at {node.address} is {other}: name the other end")
    meeting = Meeting(node, other, await _agree_on_step(node, other, sends, timeout), timeout)
    talking = asyncio.create_task(talk(meeting))
    # Nothing is sent under this name, so the call ends only when the other end cleans up or dies.
    # An abort would say so too, but every worker of the job would have to remember it.
    peer_left = asyncio.create_task(node.recv(f"{NAME}-parted", src=other, step=meeting.step))
    try:
        await asyncio.wait([talking, peer_left], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([talking], timeout=FINISH_SECONDS)  # it may have left after success
        return talking.result() if talking.done() else peer_left.result()
    except AbortedError as error:
        raise error.reworded(f"the bench at {other} stopped early ({error})") from None
    finally:
        talking.cancel()
        peer_left.cancel()
        await asyncio.gather(talking, peer_left, return_exceptions=True)
        with suppress(TensorexError, TimeoutError):  # a daemon that is gone holds nothing
            await asyncio.wait_for(node.cleanup(meeting.step), CLEANUP_SECONDS)


async def _agree_on_step(node: Node, other: str, sends: bool, timeout: float) -> str:
    try:
        if not sends:
            return str(await node.recv(NAME, src=other, timeout=timeout))
        step = f"{NAME}-{secrets.token_hex(8)}"
        # Lent, so that the invitation ends with this command and no later one can find it.
        await node.send(NAME, step, to=other, mode="lend", timeout=timeout)
        return step
    except DeadlineExceededError as error:
        if any(peer.name == other and peer.connected for peer in (await node.stats()).peers):
            flag = "--from" if sends else "--to"
            remedy = f"run `tensorex bench ADDRESS {flag} {node.name}` on its host"
        else:
            remedy = f"{node.name} is not connected to a worker of that name"
        raise error.reworded(f"no answer from {other} in {timeout:g} s: {remedy}") from None


async def require_this_host(address: str) -> None:
    """Refuse a daemon elsewhere: the hop to it would pass for part of the link."""
    try:
        candidates = await Address.parse("the daemon's address", address).resolve()
    except OSError as error:
        raise InvalidArgumentError(f"cannot resolve {address}: {error.strerror}") from None
    if not any(_is_own(candidate.host) for candidate in candidates):
        raise InvalidArgumentError(
            f"{address} is on another host, and the hop to it would be timed too: "
            "run this command on the daemon's host"
        )


def _is_own(host: str) -> bool:
    """Only this host's own addresses can be bound."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as sock:
            sock.bind((host, 0))
    except OSError as error:
        return error.errno != errno.EADDRNOTAVAIL
    return True
