"""The round trips, changes of thread and CUDA calls of one lend into `out`, at all its nodes."""

import pytest

from tests.simulated.costs import pair

ROUNDS = 64
MIB = 1 << 20
MARKS = {"cuStreamIsCapturing": 2, "eventRecord": 2, "cuEventQuery": 2}  # one at each end
DEVICE_COPY = ["cuPointerGetAttributes", "memcpyAsync", "cuStreamQuery", "streamSynchronize"]
STAGED = {"thread hops": 2, "memcpyAsync": 2, "streamSynchronize": 2}
DAEMONS = {"claim": 3, "fetch": 1, "flush": 1}
CASES = {
    ("workers", "cuda_ipc"): (256 * MIB, {"claim": 1} | dict.fromkeys(DEVICE_COPY, 1)),
    ("daemons", "cuda_ipc"): (256 * MIB, DAEMONS | dict.fromkeys(DEVICE_COPY, 3)),
    ("workers", "cma"): (MIB, {"window": 1, "claim": 1} | STAGED),
    ("daemons", "cma"): (MIB, {"window": 2} | DAEMONS | STAGED),
}


@pytest.mark.parametrize(("route", "transport"), CASES)
def test_a_transfer_in_its_steady_state_costs_no_more(route, transport):
    nbytes, expected = CASES[route, transport]
    with pair(route, transport) as ends:
        ends.transfer(nbytes, 8)
        ends.take_counts()
        ends.transfer(nbytes, ROUNDS)
        # Rounding down leaves out what happens once a second, such as the census of handles.
        each = {name: count // ROUNDS for name, count in ends.take_counts().items()}
    assert {name: count for name, count in each.items() if count} == MARKS | expected
