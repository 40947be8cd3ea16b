"""The same requests to a real server and to tensorex's door."""

import grpc
import numpy as np
import pytest

from tests.tensorflow.server import EXT, WORKER, Service, message

pytestmark = pytest.mark.anyio


async def statuses(service, receiver):
    """Its step 1 holds a value "x" for the receiver."""
    device = await service.device()
    src, now = device.name, f"{device.incarnation:016x}"
    good = f"{src};{now};{receiver};x;0:0"

    def recv(key, step=1, request_id=0):
        request = message({1: step, 2: key.encode(), 7: request_id})
        return service.status_of("RecvTensor", request)

    def finish(request_id):
        return service.status_of("MarkRecvFinished", message({1: request_id}))

    def cleanup(step):
        return service.status_of("CleanupGraph", message({1: step}))

    return {
        "no key": await recv(""),
        "four fields": await recv(good.rpartition(";")[0]),
        "six fields": await recv(f"{good};0"),
        "no name": await recv(good.replace(";x;", ";;")),
        "no frame": await recv(good.removesuffix("0:0")),
        "incarnation that is no number": await recv(good.replace(now, "z" * 16)),
        "short name": await recv(good.replace(receiver, "ext")),
        "foreign source": await recv(good.replace(src, WORKER.replace("worker", "other"))),
        "unknown device": await recv(good.replace("CPU:0", "CPU:7", 1)),
        "wrong incarnation": await recv(good.replace(now, f"{device.incarnation ^ 1:016x}")),
        "good": await recv(good, request_id=-9),
        "acknowledgement": await finish(-9),
        "repeated request": await recv(good, request_id=-9),
        "unknown acknowledgement": await finish(404),
        "cleanup of an unknown step": await cleanup(404),
        "malformed": await service.status_of("RecvTensor", b"\xff"),
        "unknown method": await service.status_of("NoSuchMethod", b""),
    }


async def test_bad_requests_get_the_same_statuses(ext, server):
    await server.send(1, x=np.int8(1))
    await ext.send("x", np.int8(1), to="worker", step=1)
    theirs = await statuses(server, EXT)
    async with grpc.aio.insecure_channel(ext.address) as channel:
        assert await statuses(Service(channel), WORKER) == theirs
    assert [name for name, status in theirs.items() if status == "ABORTED"] == [
        "wrong incarnation",
        "repeated request",
    ]
