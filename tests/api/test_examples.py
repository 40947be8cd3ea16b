"""The programs in client/examples run as their docstrings say."""

from tests.harness import ROOT, Daemon, Process

EXAMPLES = ROOT / "client" / "examples"


def first_lines(count, example, *arguments):
    with Process(EXAMPLES / example, *arguments) as program:
        lines = [program.read_line() for _ in range(count)]
        assert (program.wait(), program.stderr) == (0, "")
    return lines


def test_weights_wait_in_the_daemon_after_the_trainer_has_exited():
    with (
        Daemon("trainer") as trainer,
        Daemon("rollout", peers={"trainer": trainer.address}) as rollout,
    ):
        first_lines(3, "weights_through_daemons.py", "trainer", trainer.address)
        lines = first_lines(3, "weights_through_daemons.py", "rollout", rollout.address)
    assert lines == [f"step {step}: the embedding's mean is {step + 1.0}" for step in range(3)]


def test_lend_into_out():
    *means, carried = first_lines(4, "lend_into_out.py")
    assert means == [f"the batch's mean is {mean}" for mean in (0.0, 1.0, 2.0)]
    assert carried.startswith(f"{3 * 2048 * 2048 * 4} bytes came by ")


def test_without_asyncio():
    episode, timeout = first_lines(2, "without_asyncio.py")
    assert episode == "return 3.5, done True"
    assert timeout.startswith("recv 'episode' from actor")
    assert "timed out" in timeout
