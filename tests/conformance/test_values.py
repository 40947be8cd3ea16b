"""Every kind of value arrives exactly as it was sent."""

import asyncio

import ml_dtypes
import numpy as np
import pytest

import tensorex as tx
from tests.harness import BULK, assert_same, noise

pytestmark = pytest.mark.anyio

DTYPES = [
    *"int8 int16 int32 int64 uint8 uint16 uint32 uint64".split(),  # noqa: SIM905
    *"float16 float32 float64 complex64 complex128".split(),  # noqa: SIM905
    ml_dtypes.bfloat16,
    *(getattr(ml_dtypes, name) for name in dir(ml_dtypes) if name.startswith("float8_")),
]
VIEWS = {
    "transposed": lambda x: x.transpose(2, 0, 1),
    "stepped": lambda x: x[::2, 1::3, ::5],
    "reversed": lambda x: x[::-1, :, ::-1],
    "column": lambda x: x[:, :, 7],
    "offset": lambda x: x[3:],
}


@pytest.mark.parametrize("mode", ["copy", "lend", "give"])
async def test_a_large_tensor_takes_the_chosen_path(pair, mode):
    sent = noise(9 * 2**20 + 12, dtype=np.float32)
    before = (await pair.b.stats()).bytes_received
    _, got = await asyncio.gather(pair.send(pair.place(sent), mode=mode), pair.recv())
    assert_same(pair.fetch(got), sent)
    after = (await pair.b.stats()).bytes_received
    moved = {name: after[name] - before[name] for name in after if after[name] != before[name]}
    assert moved == {pair.transport: sent.nbytes}


@pytest.mark.parametrize("nbytes", [48, 40_000])
async def test_every_dtype(pair, nbytes):
    sent = {np.dtype(dtype).name: noise(nbytes, seed, dtype) for seed, dtype in enumerate(DTYPES)}
    sent = {name: array for name, array in sent.items() if pair.medium.holds(array.dtype)}
    sent["bool"] = noise(nbytes) > 127
    assert_same(await pair.cross(sent), sent)


@pytest.mark.parametrize("ballast", [0, BULK])
async def test_empty_and_zero_dimensional_tensors(pair, ballast):
    sent = [np.zeros((0,)), np.zeros((3, 0, 2), np.int8), np.array(2.5), noise(ballast)]
    assert_same(await pair.cross(sent), sent)
    out = pair.place([np.zeros_like(each) for each in sent])
    await pair.send(pair.place(sent))
    assert_same(pair.fetch(await pair.recv(out=out)), sent)
    for alone in sent:
        assert_same(await pair.cross(alone), alone)


async def test_any_strides_are_sent(pair):
    base = noise(40 * 50 * 256 * 4, dtype=np.float32).reshape(40, 50, 256)
    placed = pair.place(base)
    for mode in ("copy", "lend"):
        sent = {name: view(placed) for name, view in VIEWS.items()}
        _, got = await asyncio.gather(pair.send(sent, mode=mode), pair.recv())
        assert_same(pair.fetch(got), {name: view(base) for name, view in VIEWS.items()})


async def test_any_strides_are_filled_and_their_gaps_left_alone(pair):
    for view in VIEWS.values():
        expected = np.zeros((40, 50, 256), np.int32)
        base = pair.place(expected)
        sent = noise(view(expected).nbytes, dtype=np.int32).reshape(view(expected).shape)
        view(expected)[...] = sent
        await pair.send(pair.place(sent))
        await pair.recv(out=view(base))
        assert_same(pair.fetch(base), expected)


async def test_a_tree_with_every_kind_of_leaf(pair):
    sent = {
        "weights": [noise(), (noise(100, 1, np.int32), {})],
        7: {"": None, -1: True, "7": False, "wide": -(2**200), "zero": 0},
        "floats": (1.5, float("nan"), float("-inf"), -0.0),
        "text": ["", "naïve \udc80 \0", "long " * 50_000],
        "data": [b"", b"\xff\0", noise(200_000).tobytes()],
        "dead": tx.DEAD,
        "hollow": ([], ()),
    }
    assert_same(await pair.cross(sent), sent)


async def test_scalars_and_dead_stand_alone(pair):
    for sent in (None, 3, "three", tx.DEAD):
        assert_same(await pair.cross(sent), sent)


async def test_string_arrays_are_encoded(pair):
    words = ["ab", "", "ü" * 300]
    sent = [
        np.array(words * 200).reshape(2, -1).T,
        np.array([b"ab", b"", b"\xff\0c"]),
        np.array(words, np.dtypes.StringDType()),
        np.array([], "U3"),
    ]
    await pair.send(sent)
    assert_same(await pair.recv(), sent)


async def test_tied_leaves_travel_once_and_come_back_tied(pair):
    weight = noise()
    placed = pair.place(weight)
    before = sum((await pair.b.stats()).bytes_received.values())
    await pair.send({"in": placed, "out": placed[:], "again": [placed]})
    got = await pair.recv()
    assert got["in"] is got["out"] is got["again"][0]
    assert_same(pair.fetch(got["in"]), weight)
    assert sum((await pair.b.stats()).bytes_received.values()) - before == weight.nbytes


async def test_tied_leaves_fill_an_untied_out(pair):
    weight = noise()
    out = pair.place([np.zeros_like(weight), np.zeros_like(weight)])
    await pair.send(pair.place([weight, weight]))
    assert await pair.recv(out=out) is out
    assert_same(pair.fetch(out), [weight, weight])


async def test_thousands_of_leaves(pair):
    sent = [noise(100 + index % 7, index) for index in range(2500)]
    out = pair.place([np.zeros_like(each) for each in sent])
    await asyncio.gather(pair.send(pair.place(sent), mode="lend"), pair.recv(out=out))
    assert_same(pair.fetch(out), sent)


async def test_pool_memory_beside_other_memory(pair):
    sent = {"pooled": noise(seed=1), "plain": noise(seed=2), "tiny": noise(3)}
    for mode in ("copy", "lend", "give"):
        pooled = await pair.a.empty(BULK, np.uint8, device=pair.medium.device)
        pair.medium.write(pooled, sent["pooled"])
        value = pair.place(sent) | {"pooled": pooled}
        _, got = await asyncio.gather(pair.send(value, mode=mode), pair.recv())
        assert_same(pair.fetch(got), sent)


async def test_both_directions_at_once(pair):
    values = [noise(BULK // 4, seed) for seed in range(8)]

    async def stream(sender, receiver):
        async def one(index):
            name, value = f"t{index}", pair.place(values[index])
            sending = sender.send(name, value, to=receiver.name, mode="lend")
            receiving = receiver.recv(name, src=sender.name, **pair.medium.landing)
            return (await asyncio.gather(sending, receiving))[1]

        assert_same(pair.fetch(await asyncio.gather(*map(one, range(8)))), values)

    await asyncio.gather(stream(pair.a, pair.b), stream(pair.b, pair.a))
