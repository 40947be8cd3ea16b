"""How much a wire reads in one turn of the loop."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from tensorex.transports.socket_wire import SocketWire

pytestmark = pytest.mark.anyio


async def test_a_large_frame_holds_up_the_next_for_few_turns():
    ends, frames, turns = socket.socketpair(), [], 0
    ends[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 128 << 10)
    sender, receiver = map(SocketWire, ends)
    receiver.start(SimpleNamespace(on_frame=lambda frame, _: frames.append(frame)))
    sender.send(large := bytes(range(256)) * (16 << 10))
    sender.send(b"ack")
    while len(frames) < 2:
        await asyncio.sleep(0)
        turns += 1
    sender.close()
    receiver.close()
    assert frames == [large, b"ack"]
    assert turns < 64  # 32 KiB in each would take 128
