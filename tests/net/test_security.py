"""Mutual TLS, tokens, and whom the Unix sockets admit."""

import asyncio
import datetime
import logging
import os
import socket
import ssl
import time

import grpc
import numpy as np
import pytest

import tensorex as tx
from tensorex.net.addresses import Address
from tensorex.net.dialing import open_session
from tensorex.transports import local
from tensorex.transports.tcp import sockets as listener_module
from tensorex.v1.transport_pb2 import LocalDial
from tests.certificates import Authority
from tests.harness import Daemon, assert_same, eventually, free_address, noise, workers
from tests.proxy import Proxy

pytestmark = pytest.mark.anyio
SECRET = b"a phrase that no listener may overhear."


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.mark.parametrize("encrypted", [True, False])
async def test_tls_hides_the_token_the_names_and_the_bytes_on_every_path(authority, encrypted):
    settings = {"transports": ["tcp"], "token": "hush-hush-token", "advertise": free_address()}
    settings |= authority.issue("127.0.0.2") if encrypted else {}
    listen, port = free_address(), free_address().rpartition(":")[2]
    async with (
        Proxy(listen, "127.0.0.2:0") as control,
        Proxy(f"127.0.0.1:{port}", f"127.0.0.2:{port}") as data,
    ):
        control.overheard, data.overheard = bytearray(), bytearray()
        async with (
            tx.Worker("a", listen=listen, data_port=port, **settings) as a,
            tx.Worker("b", peers={"a": control.address}, **settings) as b,
        ):
            values = [np.frombuffer(SECRET * count, np.uint8) for count in (1, 10_000, 100_000)]
            for sender, receiver in ((a, b), (b, a)):
                for value in values:
                    await sender.send("confidential", value, to=receiver.name)
                    assert_same(await receiver.recv("confidential", src=sender.name), value)
            async with a.sender("c", to="b") as sender, b.receiver("c", src="a") as receiver:
                session = b._backend.exchange.peers[a._backend.device.worker].connections[0].session
                await eventually(lambda: session.reads_by == "tcp")
                for value in values:
                    await sender.send(value)
                    assert_same(await receiver.recv(), value)
            await b.publish("w", values[2], version=1)
            assert_same(await a.fetch("w", src="b"), (1, values[2]))
    assert len(data.overheard) > 4 * values[2].nbytes
    heard = [SECRET in data.overheard]
    heard += [each in control.overheard for each in (SECRET, b"confidential", b"hush-hush")]
    assert heard == [not encrypted] * 4


async def test_a_tls_wire_carries_more_than_its_socket_holds(authority):
    settings = {"transports": ["tcp"], **authority.issue("127.0.0.1")}
    async with workers("a", "b", **settings) as (a, b):
        async with a.sender("c", to="b") as sender, b.receiver("c", src="a") as receiver:
            session = b._backend.exchange.peers[a._backend.device.worker].connections[0].session
            await eventually(lambda: session.reads_by == "tcp")
            values = [noise(size, size) for size in (2_000_000, 9, 16_385, 70_001) * 8]
            for value in values:
                await sender.send(value)
            assert_same([await receiver.recv() for _ in values], values)
        assert not session.closed


async def test_a_busy_loop_does_not_fail_the_data_ports_handshake(authority, monkeypatch):
    monkeypatch.setattr(listener_module, "GREETING_SECONDS", 2)
    settings = {"transports": ["tcp"], **authority.issue("127.0.0.1")}

    async def hog():
        while not ports._unauthenticated:
            await asyncio.sleep(0)
        time.sleep(2.5)

    async with workers("a", "b", **settings) as (a, b):
        ports = a._backend.endpoint.transports["tcp"]._listener
        await a.send("x", noise(), to="b")
        assert_same((await asyncio.gather(b.recv("x", src="a"), hog()))[0], noise())


async def test_a_worker_that_cannot_prove_itself_is_refused_at_once(authority, tmp_path):
    caller, past = authority.issue("caller"), datetime.datetime(2020, 1, 1)
    for settings, cause in [
        ({}, "does not use TLS"),
        (Authority(tmp_path).issue("127.0.0.1", trusting=authority), "not signed by `tls_ca`"),
        (authority.issue("127.0.0.1", not_after=past), "expired"),
        (authority.issue("elsewhere"), "another name"),
    ]:
        async with tx.Worker("a", **settings) as a:
            with pytest.raises(tx.UnauthenticatedError, match=cause):
                await tx.connect(a.address, **caller)


async def test_a_caller_needs_a_trusted_certificate_and_the_token(authority, tmp_path):
    async with tx.Worker("a", **authority.issue("127.0.0.1")) as a:
        for settings in ({}, Authority(tmp_path).issue("caller", trusting=authority)):
            with pytest.raises(tx.UnavailableError, match="needs a certificate that it trusts"):
                await tx.connect(a.address, connect_timeout=1, **settings)
        with pytest.raises(tx.UnauthenticatedError, match="token is wrong"):
            await tx.connect(a.address, token="guess", **authority.issue("caller"))


async def test_the_data_port_needs_a_trusted_certificate_even_with_its_secret(authority, tmp_path):
    def knock(settings):
        context = ssl.create_default_context(cafile=own["tls_ca"])
        if settings:
            context.load_cert_chain(settings["tls_cert"], settings["tls_key"])
        with socket.create_connection(("127.0.0.1", listener.port), 20) as raw:
            with context.wrap_socket(raw, server_hostname="127.0.0.1") as sock:
                sock.sendall(bytes(16))
                return sock.recv(1)

    def welcome(sock):
        with sock:
            sock.send(b"!")

    async with tx.Worker("a", **(own := authority.issue("127.0.0.1"))) as a:
        listener = a._backend.endpoint.transports["tcp"]._listener
        listener.expected[listener_module.fingerprint(bytes(16))] = welcome
        for settings in ({}, Authority(tmp_path).issue("caller")):
            with pytest.raises(OSError):
                await asyncio.to_thread(knock, settings)
        assert await asyncio.to_thread(knock, authority.issue("caller")) == b"!"


@pytest.mark.parametrize("names", [{"tls_name": "cluster"}, {}])
async def test_a_certificate_bears_the_host_as_dialled_or_the_tls_name(authority, names):
    settings = authority.issue(names.get("tls_name", "localhost")) | names
    with Daemon("a", transports="tcp", **settings) as daemon:
        address = daemon.address.replace("127.0.0.1", "localhost")
        async with tx.connect(address, **settings) as client:
            await client.send("x", noise(), to="a")
            assert_same(await client.recv("x", src="a"), noise())
            assert (await client.stats()).client_bytes_received["tcp"] == noise().nbytes


async def test_with_tls_rdma_is_used_only_if_allowed(authority):
    settings = authority.issue("127.0.0.1")
    with pytest.raises(tx.FailedPreconditionError, match="set `plaintext_rdma`"):
        await tx.Worker("a", transports=["rdma"], **settings)
    async with tx.Worker("a", **settings) as a, tx.connect(a.address, **settings) as client:
        assert all("TLS" in node._backend.endpoint.unavailable["rdma"] for node in (a, client))
    async with tx.Worker("a", plaintext_rdma=True, **settings) as a:
        assert "TLS" not in a._backend.endpoint.unavailable.get("rdma", "")


async def test_bad_tls_settings_are_named(authority, tmp_path):
    good, other = authority.issue("127.0.0.1"), authority.issue("127.0.0.1")
    for settings, cause in [
        ({"tls_cert": good["tls_cert"]}, "also needs `tls_key` and `tls_ca`"),
        ({"tls_name": "cluster"}, "also needs `tls_cert`"),
        (good | {"tls_ca": tmp_path / "absent"}, "`tls_ca` .*absent.* No such file"),
        (good | {"tls_ca": good["tls_key"]}, "`tls_ca` .* must hold PEM certificates"),
        (good | {"tls_key": other["tls_key"]}, "must be a PEM certificate and its key"),
    ]:
        with pytest.raises(tx.InvalidArgumentError, match=cause):
            await tx.Worker("a", **settings)


async def test_tls_files_are_found_beside_the_settings_file(authority):
    files = authority.issue("127.0.0.1")
    config = files["tls_ca"].with_name("worker.toml")
    config.write_text("".join(f"{name} = '{path.name}'\n" for name, path in files.items()))
    async with tx.Worker("a", config=config) as a, tx.connect(a.address, **files) as client:
        assert client.name == "a"


async def test_a_refusal_is_reported_although_the_hello_was_being_written(monkeypatch):
    async def write_too_late(call, message):
        monkeypatch.undo()
        await call.code()
        call._cython_call.set_internal_error("")  # as `write` does when gRPC's core refuses it
        raise asyncio.InvalidStateError

    async with tx.Worker("a", token="right") as a:
        monkeypatch.setattr(grpc.aio._call.StreamStreamCall, "write", write_too_late)
        async with tx.Worker("b", token="wrong") as b:
            address = Address.parse("a", a.address)
            with pytest.raises(tx.UnauthenticatedError, match="token is wrong"):
                async with open_session(address, b._backend.endpoint, "a", address.host):
                    pass


async def test_no_token_reaches_a_log_an_error_or_the_stats(caplog, capfd):
    caplog.set_level(logging.DEBUG)
    async with workers("a", "b", token="right-secret") as (a, b):
        with pytest.raises(tx.UnauthenticatedError) as refused:
            await tx.connect(a.address, token="wrong-secret")
        async with tx.Worker("c", peers={"a": a.address}, token="wrong-secret") as c:
            await a.send("x", noise(), to="b")
            await b.recv("x", src="a")
            seen = [refused.value, await a.stats(), await c.stats(), vars(a), capfd.readouterr()]
    assert "token is wrong" in caplog.text
    assert "-secret" not in f"{seen}{caplog.text}"


async def test_another_users_process_gets_no_shared_memory(monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    async with workers("a", "b") as (a, b):
        async with a.sender("c", to="b") as sender, b.receiver("c", src="a") as receiver:
            await sender.send(noise())
            assert_same(await receiver.recv(), noise())
        stats = await b.stats()
        assert stats.bytes_received["tcp"] == noise().nbytes
        assert all("different users" in stats.peers[0].refused[name] for name in ("shm", "cma"))


async def test_an_invitation_passes_over_strangers_and_other_users(monkeypatch):
    class ControlChannel:
        async def ask(self, dial):
            wrong = LocalDial(name=dial.name, secret=bytes(16))
            self.callers = [local.accept_invitation(each) for each in (wrong, dial, dial)]
            users = iter([own, own + 1, own])
            monkeypatch.setattr(os, "geteuid", lambda: next(users))

    own = os.geteuid()
    with await local.invite(line := ControlChannel()) as sock:
        monkeypatch.undo()
        sock.send(b"!")
        with line.callers[0], line.callers[1], line.callers[2] as admitted:
            assert admitted.recv(1) == b"!"
