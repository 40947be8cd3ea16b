"""What can be checked on the host."""

from ipaddress import IPv6Address

import numpy as np
import pytest

from tensorex import Worker
from tensorex.errors import InvalidArgumentError, TransportError
from tensorex.transports.rdma.device.installation import pyverbs_remedy
from tensorex.transports.rdma.device.ports import Gid, best_roce_gid
from tensorex.transports.rdma.device.spans import Span, pair_up, to_options
from tensorex.transports.rdma.device.tables import SpanTable
from tensorex.transports.rdma.device.verbs import ReadColumns
from tensorex.transports.rdma.paths.reads import Reads
from tests.harness import Program

pytestmark = pytest.mark.anyio


async def test_without_pyverbs_the_error_gives_the_remedy():
    source = """
        from tensorex.transports import TRANSPORTS
        assert "rdma" in TRANSPORTS and "pyverbs" not in sys.modules
        sys.modules["pyverbs"] = None
        try:
            asyncio.run(tx.Worker("a", transports=["rdma"]).start())
        except tx.FailedPreconditionError as error:
            print(error)
    """
    with Program(source) as program:
        message = await program.line()
    assert "pyverbs cannot be imported" in message
    assert message.endswith(pyverbs_remedy())


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("RDMA_DEVICE_PORT", "0"),
        ("RDMA_GID_INDEX", "-1"),
        ("RDMA_PKEY", "0xffff"),
        ("RDMA_QUEUE_DEPTH", "0"),
        ("RDMA_TIMEOUT", "32"),
        ("RDMA_RETRY_CNT", "8"),
        ("RDMA_SL", "fast"),
        ("RDMA_MTU", "1500"),
        ("RDMA_TRAFFIC_CLASS", "256"),
        ("RDMA_GPUDIRECT", "off"),
    ],
)
async def test_a_malformed_setting_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InvalidArgumentError, match=f"{variable} must be .*, not '{value}'"):
        await Worker("a")


def test_roce_addresses_are_ranked_by_kind_and_not_by_index():
    best_first = [
        Gid(4, IPv6Address("::ffff:10.0.0.2"), roce_v2=True),
        Gid(1, IPv6Address("::ffff:10.9.0.2"), roce_v2=True),
        Gid(5, IPv6Address("2001:db8::2"), roce_v2=True),
        Gid(2, IPv6Address("fe80::2"), roce_v2=True),
        Gid(0, IPv6Address("::ffff:10.0.0.2"), roce_v2=False),
    ]
    for rank, expected in enumerate(best_first):
        assert best_roce_gid(sorted(best_first[rank:]), "10.0.0.2") == expected


def test_reads_are_cut_wherever_either_end_is():
    local = [Span(100, 10, 1), Span(200, 5, 2)]
    remote = [Span(1000, 4, 7), Span(2000, 11, 8)]
    expected = [(100, 1, 1000, 7, 4), (104, 1, 2000, 8, 6), (200, 2, 2006, 8, 5)]
    assert list(pair_up(local, remote)) == expected
    with pytest.raises(TransportError, match="does not hold the bytes"):
        pair_up(local, remote[:1])


def random_spans(random, nbytes, count):
    edges = [0, *sorted(random.choice(nbytes - 1, count - 1, replace=False) + 1), nbytes]
    addresses = random.integers(0, 2**64 - nbytes, count, np.uint64).tolist()
    addresses[0] = 2**63 - 1  # where a signed sum wraps around
    keys = random.integers(0, 2**32, count).tolist()
    return list(map(Span, addresses, np.diff(edges).tolist(), keys))


@pytest.mark.parametrize("counts", [(1, 1), (1, 50), (50, 1), (50, 70), (200, 200)])
def test_tables_give_the_same_reads_as_lists(counts):
    random = np.random.default_rng(0)
    local, remote = (random_spans(random, 200, count) for count in counts)
    here, there = (SpanTable.from_options(to_options(0, each), 200) for each in (local, remote))
    assert list(zip(*here.reads_from(there), strict=True)) == list(pair_up(local, remote))


def test_sizes_whose_sum_wraps_around_are_refused():
    offer = to_options(0, [Span(0, 2**63, 1), Span(0, 2**63 + 100, 1)])
    with pytest.raises(TransportError, match="does not hold the bytes"):
        SpanTable.from_options(offer, 100)


def test_batches_are_bounded_in_reads_and_in_bytes():
    local = [Span(100, 25, 1), Span(200, 5, 2), *(Span(300 + 2 * n, 1, 3) for n in range(3))]
    reads, batches = Reads(ReadColumns.of(pair_up(local, [Span(1000, 33, 7)]))), []
    while reads:
        batches.append(list(zip(*reads.take(2, 10), strict=True)))
    assert batches == [
        [(100, 1, 1000, 7, 10)],
        [(110, 1, 1010, 7, 10)],
        [(120, 1, 1020, 7, 5), (200, 2, 1025, 7, 5)],
        [(300, 3, 1030, 7, 1), (302, 3, 1031, 7, 1)],
        [(304, 3, 1032, 7, 1)],
    ]
