"""A forked child leaves its parent's wire alone."""

import pytest

from tests.harness import Program
from tests.rdma.guest.support import resources

pytestmark = pytest.mark.anyio


async def test_a_channel_works_on_after_forks_with_eager_data_under_way():
    source = """
        from tests.rdma.guest.support import counters, session_of

        SIZE, COUNT = 300_000, 10  # each round uses buffers from before the fork and after it
        with (
            tx.blocking.Worker("a", transports=["rdma"]) as a,
            tx.blocking.Worker("b", transports=["rdma"], peers={"a": a.address}) as b,
            a.sender("x", to="b") as sender,
            b.receiver("x", src="a") as receiver,
        ):
            workers = a._inner, b._inner
            sender.send(0)
            receiver.recv()
            while not all(session_of(each).reads_by == "rdma" for each in workers):
                time.sleep(0.05)
            sender.send(noise(SIZE, 99))
            kept = receiver.recv()
            frames = [session_of(each).grpc_frames for each in workers]
            for leave in (sys.exit, os._exit):  # with every destructor, and with none
                for seed in range(COUNT):
                    sender.send(noise(SIZE, seed))
                if (child := os.fork()) == 0:
                    assert_same(kept, noise(SIZE, 99))
                    kept[:] = 0
                    leave(0)
                assert os.waitpid(child, 0)[1] == 0
                for seed in range(COUNT):
                    assert_same(receiver.recv(), noise(SIZE, seed))
                    sender.send(noise(SIZE, COUNT + seed))
                for seed in range(COUNT):
                    assert_same(receiver.recv(), noise(SIZE, COUNT + seed))
            assert_same(kept, noise(SIZE, 99))
            assert [session_of(each).grpc_frames for each in workers] == frames
            print(counters(workers[1]).work_requests, counters(workers[0]).payload_copies)
            os._exit(0)  # the kernel must undo windows that are still bound
    """
    before = resources()
    with Program(source) as program:
        assert await program.line() == "0 0"  # all of it went as eager data, from where it lay
        await program.succeeds()
        assert "Error" not in program.stderr
    after = resources()
    assert (after["qp"], after["mr"]) == (before["qp"], before["mr"])
