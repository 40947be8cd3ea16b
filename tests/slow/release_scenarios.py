"""What the nodes of test_first_release.py do. Both versions run this, so it uses the public API.

A scenario is two functions, `send_X` and `recv_X`, which run at once in two processes. Each gets
its node, the other end's name, and a name for its values that no other run uses.
"""

import asyncio
import collections
import itertools
import threading

import numpy as np

import tensorex as tx
from tests.harness import BULK, assert_same, eventually, noise

MIB = 2**20
SIZES = (1000, MIB, BULK)  # inline, pushed and read
MODES = ("copy", "lend", "give")
STREAM = [{100: BULK, 200: MIB}.get(i, 1000) for i in range(250)]


def tree(nbytes, seed):
    weights = noise(nbytes, seed, np.float32)
    layers = [{"bias": noise(96, seed + i, np.int16).reshape(6, 8)} for i in range(1, 4)]
    return {"weights": weights, "layers": layers, 7: (None, True, seed, 0.5, "text", b"bytes")}


def blank(value):
    """An `out` for the value."""
    if isinstance(value, dict):
        return {key: blank(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(blank, value))
    return np.zeros_like(value) if isinstance(value, np.ndarray) else value


def assortment():
    """Every size, mode and shape, each with bytes of its own."""
    for seed, (nbytes, mode) in enumerate(itertools.product(SIZES, MODES)):
        into_out = seed % 2 == 0  # so that every size and mode goes both with and without
        yield noise(nbytes, 2 * seed), mode, into_out
        yield tree(nbytes, 2 * seed + 1), mode, not into_out


async def error_of(call, kind):
    try:
        await call
    except kind as error:
        return error
    raise AssertionError(f"it did not raise {kind.__name__}")


async def send_values(node, other, name):
    for value, mode, _ in assortment():
        await node.send(name, value, to=other, step=name, mode=mode)
    await node.flush(name)


async def recv_values(node, other, name):
    results = []
    for value, _, into_out in assortment():
        out = blank(value) if into_out else None
        results.append((await node.recv(name, src=other, step=name, out=out), value))
    for got, value in results:  # at the end, so that a result that was overwritten shows
        assert_same(got, value)


Pair = collections.namedtuple("Pair", "tokens rewards")
IS_NEW = hasattr(tx, "register")
LISTS = [list(range(-300 * n, 300 * n, n)) for n in (1, 1000, 2**40)], [0.5] * 40 + [True] * 40
if IS_NEW:
    tx.register(Pair)


async def send_objects(node, other, name):
    (state := collections.OrderedDict(w=noise(8), pair=Pair(*LISTS)))._metadata = {"": {"v": 2}}
    await node.publish(name, state, version=1)
    await node.send(name, (IS_NEW, state), to=other, step=name)
    await node.recv(f"{name}/done", src=other)
    await node.unpublish(name)


async def recv_objects(node, other, name):
    """Classes pass through an old daemon, and an old end sees plain containers."""
    sender_is_new, state = await node.recv(name, src=other, step=name)
    for got in (state, (await node.fetch(name, src=other))[1]):
        if sender_is_new and IS_NEW:
            assert got._metadata == {"": {"v": 2}}
            assert_same(dict(got), {"w": noise(8), "pair": Pair(*LISTS)})
        else:
            assert_same(got, {"w": noise(8), "pair": LISTS})
    await node.send(f"{name}/done", None, to=other, mode="lend")


async def send_float4(node, other):
    packed = np.zeros(4, np.dtype([("float4_e2m1fn_x2", "u1")], align=True))
    await node.send("float4", packed, to=other)


async def recv_float4(node, other):
    await node.recv("float4", src=other, timeout=20)


async def send_pool_memory(node, other, name):
    for seed in range(4):
        array = await node.empty((BULK,), np.uint8)
        array[:] = noise(BULK, seed)
        await node.send(name, array, to=other, step=name, mode="give")
        del array
        await node.flush(name)


async def recv_pool_memory(node, other, name):
    kept = {}
    for seed in range(4):
        got = await node.recv(name, src=other, step=name)
        assert_same(got, noise(BULK, seed))
        if seed % 2:  # the others go back to the sender, which may fill them again
            kept[seed] = got
    for seed, got in kept.items():
        assert_same(got, noise(BULK, seed))


def stream():
    for seed, nbytes in enumerate(STREAM):
        yield (tree if seed % 7 == 0 else noise)(nbytes, seed)


async def send_channel(node, other, name):
    async with node.sender(name, to=other) as sender:
        for value, mode in zip(stream(), itertools.cycle(("copy",) * 9 + ("lend", "give"))):
            await sender.send(value, mode=mode)
    await node.flush()


async def recv_channel(node, other, name):
    async with node.receiver(name, src=other) as receiver:
        results = [value async for value in receiver]
        await error_of(receiver.recv(), tx.ChannelClosedError)
    assert_same(results, list(stream()))


async def send_broken_channel(node, other, name):
    async def fail():
        async with node.sender(name, to=other) as sender:
            await sender.send(noise(1000))
            raise ZeroDivisionError

    await error_of(fail(), ZeroDivisionError)
    await node.flush()


async def recv_broken_channel(node, other, name):
    async with node.receiver(name, src=other) as receiver:
        assert_same(await receiver.recv(), noise(1000))
        await error_of(receiver.recv(), tx.AbortedError)


async def send_expired(node, other, name):
    async def all_expired():
        return not any(held.nbytes in SIZES for held in (await node.stats()).values)

    for nbytes in SIZES:
        await node.send(name, noise(nbytes), to=other, step=name, ttl=0.02)
    await eventually(all_expired)
    await node.send(name, "in time", to=other, step=name, ttl=60)
    await node.send(f"{name}/ready", None, to=other, mode="lend")


async def recv_expired(node, other, name):
    await node.recv(f"{name}/ready", src=other)
    for _ in SIZES:
        await error_of(node.recv(name, src=other, step=name), tx.NotFoundError)
    assert await node.recv(name, src=other, step=name) == "in time"


async def send_versions(node, other, name):
    for version, nbytes in enumerate(SIZES):
        await node.publish(name, tree(nbytes, version), version=version, keep=1)
        await node.recv(f"{name}/fetched", src=other)
    await node.recv(f"{name}/fetched", src=other)
    await node.unpublish(name)


async def recv_versions(node, other, name):
    for version, nbytes in enumerate(SIZES):
        value = tree(nbytes, version)
        after = version - 1 if version else None
        assert_same(await node.fetch(name, src=other, after=after), (version, value))
        into_out = await node.fetch(name, src=other, version=version, out=blank(value))
        assert_same(into_out, (version, value))
        await node.send(f"{name}/fetched", None, to=other)
    await error_of(node.fetch(name, src=other, version=0), tx.NotFoundError)
    await node.send(f"{name}/fetched", None, to=other, mode="lend")


# The bytes of a page and how many a value has: inline, gathered, and moved where they lie.
PAGINGS = (40, 8), (200, 9000), (2**14, 60), (2**16, 100)


class Paged:
    """A tensor whose pages lie scattered in a cache. An old end has it in one piece instead."""

    def __init__(self, tensor, cache=None):
        self.cache = np.empty((2 * len(tensor), tensor.shape[1]), "u1") if cache is None else cache
        self._ids = np.random.default_rng().permutation(len(self.cache))[: len(tensor)]
        self.cache[:] = 0
        self.cache[self._ids] = tensor
        self.leaf = tx.Blocks(self.cache, self._ids) if IS_NEW else tensor

    def check(self, expected):
        assert_same(self.cache[self._ids] if IS_NEW else self.leaf, expected)
        assert not np.delete(self.cache, self._ids, 0).any(), "it wrote outside the blocks"


def paged_tensors():
    for seed, ((nbytes, count), in_pool) in enumerate(itertools.product(PAGINGS, (False, True))):
        yield noise(nbytes * count, seed).reshape(count, nbytes).copy(), in_pool


async def send_blocks(node, other, name):
    for version, (tensor, in_pool) in enumerate(paged_tensors()):
        cache = await node.empty((2 * len(tensor), tensor.shape[1]), "u1") if in_pool else None
        paged = Paged(tensor, cache)
        await node.publish(name, [paged.leaf], version=version, keep=1)
        for mode in ("copy", "lend"):
            await node.send(name, [paged.leaf], to=other, step=name, mode=mode)
        paged.cache[:] = 0
        await node.send(f"{name}/overwritten", None, to=other)
        await node.recv(f"{name}/fetched", src=other)
    await node.unpublish(name)


async def recv_blocks(node, other, name):
    for version, (tensor, _) in enumerate(paged_tensors()):
        copied, lent, fetched = outs = [Paged(np.zeros_like(tensor)) for _ in range(3)]
        for out in (copied, lent):
            await node.recv(name, src=other, step=name, out=[out.leaf])
        await node.recv(f"{name}/overwritten", src=other)
        await node.fetch(name, src=other, version=version, out=[fetched.leaf])
        for out in outs:
            out.check(tensor)
        assert_same(await node.fetch(name, src=other), (version, [tensor]))
        await node.send(f"{name}/fetched", None, to=other, mode="lend")


lends = {}


async def lend_blocks(node, name, readers):
    """Returns once the version is there, and leaves the call in `lends`."""

    async def is_there():
        held = [(each.name, each.version) for each in (await node.stats()).versions]
        return call.done() or (name, 1) in held

    value = Paged(weights(1).view("u1")).leaf
    call = asyncio.create_task(node.publish(name, value, version=1, mode="lend", readers=readers))
    await eventually(is_there)
    lends[name] = call
    if call.done():
        call.result()


async def lend_returns(node, name, seconds):
    done, _ = await asyncio.wait([lends[name]], timeout=seconds)
    return bool(done) and lends.pop(name).result() is None


async def read_blocks(node, name, src, how):
    out = Paged(np.zeros_like(expected := weights(1).view("u1")))
    if how == "open":
        async with node.open(name, src=src, version=1) as snapshot:
            await snapshot.read(out.leaf)
    else:
        await node.fetch(name, src=src, version=1, out=out.leaf)
    out.check(expected)


def weights(version):
    """Versions differ in so few elements that a delta would be far smaller."""
    value = noise(2 * MIB, 0, np.uint16).reshape(8, -1).copy()
    value[:, ::100] += version
    return value


async def publish_rows(node, name, version, rank, size, run=None):
    whole = weights(version)
    first, end = (len(whole) * each // size for each in (rank, rank + 1))
    shard = tx.Shard(whole[first:end], offset=(first, 0), global_shape=whole.shape)
    options = {"group": tx.Group(rank, size, run)} if run else {}
    await node.publish(name, {"w": shard, "step": version}, version=version, **options)


async def fetch_rows(node, name, src, version):
    for asked in ({"after": version - 1}, {"version": version}):
        number, value = await node.fetch(name, src=src, **asked)
        assert number == version
        assert_same(value, {"w": weights(version), "step": version})


async def open_rows(node, name, src, version):
    whole = weights(version)
    async with node.open(name, src=src, after=version - 1) as snapshot:
        assert snapshot.version == snapshot.leaves["step"] == version
        assert snapshot.leaves["w"].shape == whole.shape
        assert_same(await snapshot.read({"w": blank(whole)}), {"w": whole})
        assert_same([each async for each in snapshot], [("w", whole)])


async def fetch_rows_with_base(node, name, src, version):
    """No delta can come, so every byte must."""
    out, before = {"w": weights(version - 1)}, (await node.stats()).bytes_received
    await node.fetch(name, src=src, after=version - 1, out=out, base=version - 1)
    assert_same(out, {"w": weights(version)})
    moved = sum((await node.stats()).bytes_received.values()) - sum(before.values())
    assert moved >= out["w"].nbytes, moved


async def fetch_newest(node, name, src):
    return (await node.fetch(name, src=src, timeout=1))[0]


async def list_versions(node, name, src):
    return await node.versions(name, src=src)


async def unpublish(node, name):
    await node.unpublish(name)


async def send_namesake(node, other, name):
    """A peer that took a new kind of query for a plain request would give this in answer."""
    await node.send(name, "sent", to=other)


async def recv_namesake(node, other, name):
    assert await node.recv(name, src=other) == "sent"


def any_task(worker):
    return f"{worker.partition(':')[0]}:*"


async def send_wildcards(node, other, name):
    for to, nbytes in itertools.product((other, any_task(other)), SIZES):
        await node.send(name, noise(nbytes), to=to, step=name)
        await node.flush(name)


async def recv_wildcards(node, other, name):
    for src, nbytes in itertools.product((any_task(other), other), SIZES):
        assert_same(await node.recv_from(name, src=src, step=name), (other, noise(nbytes)))


async def send_abort(node, other, name):
    await node.abort(name, f"the reason for {name}")


async def recv_abort(node, other, name):
    # From itself, so that only an abort that has reached this worker can end the call.
    error = await error_of(node.recv(name, src=node.name, step=name), tx.AbortedError)
    assert f"the reason for {name}" in str(error), error


async def add_peer(node, other, address):
    async def connected():
        return other in await connected_peers(node)

    await node.add_peer(other, address)
    await eventually(connected)


async def connected_peers(node):
    return sorted(peer.name for peer in (await node.stats()).peers if peer.connected)


async def send_large(node, other, name):
    await node.send(name, noise(32 * MIB), to=other, mode="lend")


async def recv_large(node, other, name):
    assert_same(await node.recv(name, src=other), noise(32 * MIB))


async def connections_served(node):
    return sum(thread.name == "tensorex-tcp" for thread in threading.enumerate())


async def transports_used(node):
    stats = await node.stats()
    counts = [*stats.bytes_received.items(), *stats.client_bytes_received.items()]
    return sorted({transport for transport, nbytes in counts if nbytes >= BULK})
