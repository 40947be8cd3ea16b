"""Whatever a peer says to the rdma transport is taken within bounds, or refused as TransportError.

There is no device here: a wire's queue only keeps what is posted to it.
"""

import asyncio
import mmap
from contextlib import asynccontextmanager, suppress
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorex.errors import TransportError
from tensorex.memory.layouts import region_of
from tensorex.memory.regions import Region
from tensorex.transports.rdma.device import verbs
from tensorex.transports.rdma.device.devices import Counters
from tensorex.transports.rdma.device.queues import check_address
from tensorex.transports.rdma.device.spans import Span, from_options, pair_up
from tensorex.transports.rdma.device.verbs import MemoryWindow, RdmaOp
from tensorex.transports.rdma.wire import rings, wire
from tensorex.transports.rdma.wire.eager import MAX_BUFFERS, MAX_EAGER_BYTES
from tensorex.transports.rdma.wire.rings import BATCH, CELLS, Kind
from tensorex.v1.rdma_pb2 import RdmaAddress, RdmaNotice, RdmaOptions, RdmaWant, RdmaWireEnd

fuzz = settings(derandomize=True, database=None, deadline=None, max_examples=100)
CELL = 64
RING = CELLS * CELL
PEER_RING = Span(1 << 40, RING, 7)
VALUE = 1000  # the size of the eager data that the wire under test sends


def unsigned(bits, *likely):
    top = (1 << bits) - 1
    return st.sampled_from([*likely, 0, 1, top - VALUE, top]) | st.integers(0, top)


spans = st.tuples(unsigned(64, 4096), unsigned(64, VALUE, 4096, MAX_EAGER_BYTES + 1), unsigned(32))


@st.composite
def offers(draw):
    listed = draw(st.lists(spans, max_size=3))
    columns = [[span[field] for span in listed] for field in range(3)]
    if draw(st.integers(0, 5)) == 5:
        draw(st.sampled_from(columns)).append(1)
    return RdmaOptions(addresses=columns[0], sizes=columns[1], keys=columns[2])


def assert_postable(op):
    assert 0 <= op.remote_address <= op.remote_address + op.nbytes < 1 << 64


@fuzz
@given(offers(), st.integers(1, 4096))
def test_an_offer_is_refused_or_fills_exactly_its_targets(offer, cut):
    nbytes = sum(offer.sizes) if sum(offer.sizes) < 1 << 40 else VALUE
    first = min(cut, nbytes)
    targets = [Span(0, first, 1), Span(first, nbytes - first, 2)]
    with suppress(TransportError):
        ops = pair_up(targets, from_options(offer))
        assert len(offer.addresses) == len(offer.sizes) == len(offer.keys)
        filled = 0
        for op in ops:
            assert_postable(op)
            assert op.local_address == filled
            filled += op.nbytes
        assert filled == nbytes


ADDRESS = {"gid": bytes(16), "mtu": 1024, "max_message": 1 << 30}
FITS = {
    "queue_pair": range(1 << 24),
    "first_packet": range(1 << 24),
    "lid": range(1 << 16),
    "mtu": (256, 512, 1024, 2048, 4096),
    "read_depth": range(256),
    "max_message": range(1024, 1 << 32),
    "gid": [16],
}


@fuzz
@given(st.sampled_from(list(FITS)), unsigned(32, 16, 255, 256, 1 << 16, 1 << 24))
def test_an_address_passes_only_if_each_field_fits_the_devices(field, number):
    value = bytes(number := number % 33) if field == "gid" else number
    address = RdmaAddress(**ADDRESS | {field: value})
    if number in FITS[field]:
        check_address(address)
    else:
        with pytest.raises(TransportError, match=f"malformed {field}"):
            check_address(address)


class Queue:
    def __init__(self, device, counters, depth, on_words, on_failure):
        self.on_words, self.on_failure = on_words, on_failure
        self.failure, self.posted, self.keys = None, [], count()

    def connect(self, peer):
        pass

    def new_memory_window(self):
        return MemoryWindow(None, next(self.keys))

    def write(self, write):
        if self.failure is None:
            self.posted.append(write.op)
            if write.on_done:
                asyncio.get_running_loop().call_soon(lambda: self.failure or write.on_done())

    def close(self, failure):
        self.failure = self.failure or failure

    def fail(self, failure):
        if self.failure is None:
            self.close(failure)
            asyncio.get_running_loop().call_soon(self.on_failure, failure)


class Peer:
    """The far end of a real wire, which fills its ring by the rules or not. It is the sink too."""

    def __init__(self, *, eager_data=True):
        self.held, self.delivered, self.broken, self.cell = 0, [], False, 0
        self.failure = None
        self.ring = np.zeros(RING, np.uint8)
        context = SimpleNamespace(
            allocator=SimpleNamespace(pool=self),
            counters=Counters(),
            exposed=SimpleNamespace(
                device=SimpleNamespace(bytes_received=0), registered=self.registered, handle=str
            ),
            sources=self.sources,
        )
        self.wire = wire.RdmaWire(context)
        end = RdmaWireEnd(
            ring_address=PEER_RING.address, ring_key=7, ring_bytes=RING, cargo=eager_data
        )
        outgoing = wire.Ring(region_of(np.zeros(RING, np.uint8)), Span(0, RING, 0))
        self.wire.connect(region_of(self.ring), outgoing, end, end)
        self.wire.start(self)

    async def allocate(self, nbytes):
        assert nbytes <= MAX_EAGER_BYTES
        return SimpleNamespace(region=lambda: Region(mmap.PAGESIZE, nbytes, None))

    @asynccontextmanager
    async def registered(self, regions, **_):
        self.held += 1
        try:
            yield [Span(region.address, region.nbytes, 0) for region in regions]
        finally:
            self.held -= 1

    @asynccontextmanager
    async def sources(self, regions):
        async with self.registered(regions) as local:
            yield local

    def on_frame(self, frame, eager_data):
        self.delivered.append((frame, eager_data))

    def refuse(self, error):
        self.failure = str(error)

    def close(self):
        self.broken = True

    def word(self, word):
        if self.wire.queue.failure is None:
            self.wire.queue.on_words([word])

    def message(self, kind, rest):
        while True:
            bytes_left = min(BATCH, CELLS - self.cell) * CELL
            part, rest = rest[:bytes_left], rest[bytes_left:]
            self.ring[self.cell * CELL :][: len(part)] = np.frombuffer(part, np.uint8)
            self.cell = (self.cell + (-(-len(part) // CELL) or 1)) % CELLS
            self.word((Kind.FRAGMENT if rest else kind).word(len(part)))
            if not rest:
                return

    def notice(self, notice):
        self.message(Kind.NOTICE, notice.SerializeToString())

    def eager_data(self, nbytes):
        self.cell = (self.cell + 1) % CELLS
        self.word(Kind.EAGER.word(nbytes))

    def be_sent_a_value(self):
        self.wire.send(b"value", [region_of(np.zeros(VALUE, np.uint8))])


@pytest.fixture(scope="module")
def converse():
    """Runs steps on a new wire, which must end up holding nothing, and returns its peer."""

    async def run(steps, **options):
        peer = Peer(**options)
        for name, *arguments in steps:
            getattr(peer, name)(*arguments)
            await asyncio.sleep(0)
            assert peer.held <= 2 * MAX_BUFFERS + len(steps)
        await asyncio.sleep(0)
        assert peer.failure == peer.wire.queue.failure
        assert peer.broken == (peer.failure is not None)
        await peer.wire.stop()
        assert not peer.held
        return peer

    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        patch.setattr(wire, "WriteQueue", Queue)
        patch.setattr(verbs, "extent", lambda *arguments: arguments)
        yield lambda steps, **options: runner.run(run(steps, **options))


def want(nbytes, returned=0):
    return "notice", RdmaNotice(want=RdmaWant(nbytes=nbytes, returned=returned))


def posted(nbytes):
    return "notice", RdmaNotice(posted=RdmaOptions(addresses=[4096], sizes=[nbytes], keys=[1]))


FRAME = "message", Kind.FRAME, b"frame"
counts = unsigned(28, CELL, VALUE, RING, RING + 1)
fair = st.sampled_from([FRAME, want(VALUE), want(4 * VALUE), posted(4096), ("be_sent_a_value",)])
wild = st.one_of(
    st.builds(lambda kind, count: ("word", kind << 28 | count), st.integers(0, 15), counts),
    st.tuples(st.just("message"), st.sampled_from(list(Kind)), st.binary(max_size=12)),
    st.tuples(st.just("eager_data"), counts),
    st.builds(want, unsigned(64, VALUE, MAX_EAGER_BYTES), unsigned(32, MAX_BUFFERS)),
    offers().map(lambda offer: ("notice", RdmaNotice(posted=offer))),
)


@settings(fuzz, max_examples=200)
@given(
    st.lists(fair, max_size=4), st.lists(wild, min_size=1, max_size=3), st.lists(fair, max_size=3)
)
def test_a_wire_breaks_or_stays_within_what_each_end_named(converse, before, odd, after):
    steps = [FRAME, *before, *odd, *after, FRAME]
    peer = converse(steps)
    assert peer.delivered[0] == (b"frame", None)
    assert all(
        0 < eager_data.region.nbytes <= MAX_EAGER_BYTES
        for _, eager_data in peer.delivered
        if eager_data
    )
    named = [PEER_RING]
    for notice in (step[1].posted for step in steps if step[0] == "notice"):
        named += map(Span, notice.addresses, notice.sizes, notice.keys)
    for op in peer.wire.queue.posted:
        if isinstance(op, RdmaOp) and op.nbytes:
            assert_postable(op)
            assert any(
                key == op.remote_key and 0 <= op.remote_address - at <= size - op.nbytes
                for at, size, key in named
            )


@settings(fuzz, max_examples=30)
@given(st.lists(st.integers(0, 2 * RING), max_size=6))
def test_frames_of_any_sizes_come_whole(converse, sizes):
    frames = [np.random.default_rng(size).bytes(size) for size in sizes]
    peer = converse([("message", Kind.FRAME, frame) for frame in frames])
    assert (peer.delivered, peer.failure) == ([(frame, None) for frame in frames], None)


FRAGMENT = "word", Kind.FRAGMENT.word(BATCH * CELL)


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([FRAGMENT] * 9, "message of over"),
        ([("word", Kind.FRAGMENT.word(0))], "does not fill its cells"),
        ([("word", Kind.FRAME.word(RING + 1))], "past the end of the message buffer"),
        ([("word", Kind.CREDITS.word(1))], "credits that were not spent"),
        ([("word", 6 << 28)], "unknown kind 6"),
        ([want(VALUE), FRAGMENT, ("eager_data", 1)], "in the middle of a message"),
        ([want(VALUE), ("eager_data", 1), ("eager_data", 1)], "twice for one frame"),
        ([want(VALUE), ("eager_data", 0)], "wrote 0 bytes"),
        ([want(1024), ("eager_data", 1025)], "wrote 1025 bytes to a buffer of 1024"),
        ([("message", Kind.COPIED_EAGER, b"")], "eager data of 0 bytes"),
        ([want(MAX_EAGER_BYTES + 1)], "wants a tensor buffer of"),
        ([want(VALUE), want(VALUE, MAX_BUFFERS + 1)], "was not posted"),
        ([posted(MAX_EAGER_BYTES + 1)], "posted a tensor buffer of"),
        ([posted(VALUE)] * (MAX_BUFFERS + 1), f"more than {MAX_BUFFERS} tensor buffers"),
        ([("notice", RdmaNotice())], "no known kind"),
        ([("message", Kind.NOTICE, b"\xff")], "malformed notice"),
    ],
)
def test_each_bound_has_its_own_reason(converse, steps, reason, monkeypatch):
    monkeypatch.setattr(rings, "MAX_FRAME_BYTES", 2 * RING)
    assert converse(steps[:-1]).failure is None
    assert reason in converse(steps).failure


def test_a_wire_with_no_eager_data_posts_no_buffer(converse):
    peer = converse([want(VALUE)], eager_data=False)
    assert "carries none" in peer.failure
    assert not peer.wire.queue.posted


def test_a_peers_reason_is_logged_as_short_text(converse, caplog):
    caplog.set_level("INFO", "tensorex")
    converse([("notice", RdmaNotice(refused="\n\x1b[2J" * 1000))])
    (message,) = (each for each in caplog.messages if "cannot post" in each)
    assert message.isprintable()
    assert len(message) < 1000
