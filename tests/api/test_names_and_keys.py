import numpy as np
import pytest

import tensorex as tx
from tensorex.names import DeviceName
from tests.harness import assert_same, noise, workers

CPU = "/job:{}/replica:0/task:0/device:CPU:0"


def key(name="x", incarnation=0, position="0:0", src="a", dst="b"):
    return f"{CPU.format(src)};{incarnation:016x};{CPU.format(dst)};{name};{position}"


def test_spellings_of_one_worker_are_equal():
    spellings = ["t:3", "t:03", "/job:t/task:3", "/job:t/replica:0/task:3/device:GPU:1"]
    assert {str(DeviceName.parse(text).worker) for text in spellings} == {"t:3"}
    others = ["t", "t:30", "t:pod-x7f", "/job:t/replica:1/task:3", "t3"]
    assert len({DeviceName.parse(text).worker for text in ["t:3", *others]}) == 6


@pytest.mark.parametrize("text", ["", "a b", "a:", "a:1:2", "a;b", "a\n", "/job:", "/task:1", 7])
def test_malformed_names_are_refused(text):
    with pytest.raises(tx.InvalidArgumentError, match="name"):
        DeviceName.parse(text)


def test_a_key_comes_back_as_tensorflow_wrote_it():
    text = key("edge_1/ü", 0xABC, f"{2**64 - 1}:7")
    parsed = tx.Key.parse(text)
    assert (parsed.incarnation, parsed.frame, parsed.iteration) == (0xABC, 2**64 - 1, 7)
    assert str(parsed) == text


@pytest.mark.parametrize(
    "text", ["", "a;0;b;x;0:0", key(""), key("x;y"), key(position="0"), key(position="-1:0"), None]
)
def test_malformed_keys_are_refused(text):
    with pytest.raises(tx.InvalidArgumentError, match="is not a key"):
        tx.Key.parse(text)


@pytest.mark.anyio
async def test_steps_frames_and_iterations_are_apart():
    async with workers("a", "b") as (a, b):
        places = [(s, p) for s in (None, 0, "0", "") for p in ("0:0", "0:1", "1:0")]
        for step, position in places:
            await a.rendezvous(step).send(key(position=position), [step, position])
        for step, position in reversed(places):
            assert await b.rendezvous(step).recv(key(position=position)) == [step, position]


@pytest.mark.anyio
async def test_send_and_the_rendezvous_meet():
    async with workers("a", "b") as (a, b):
        await a.send("x", noise(), to="/job:b/task:0", step=np.int64(4))
        assert_same(
            await b.rendezvous(4).recv(tx.Key.parse(key(incarnation=a.incarnation))), noise()
        )


@pytest.mark.anyio
async def test_a_key_must_fit_its_worker_and_incarnation():
    async with workers("a", "b") as (a, b):
        with pytest.raises(tx.InvalidArgumentError, match="src_device"):
            await b.rendezvous().send(key(), 1)
        with pytest.raises(tx.InvalidArgumentError, match="dst_device"):
            await a.rendezvous().recv(key())
        with pytest.raises(tx.PeerRestartedError, match="incarnation"):
            await b.rendezvous().recv(key(incarnation=a.incarnation ^ 1))
