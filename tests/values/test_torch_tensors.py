"""Every dtype of PyTorch moves, and a tensor that is more than its memory is refused."""

import warnings

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import tensorex as tx
from tests.harness import noise, workers

pytestmark = pytest.mark.anyio
DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)


def bits(tensor):
    return tensor.view(torch.uint8).numpy().tobytes()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
async def test_every_plain_dtype_moves(cross):
    plain = [each for each in DTYPES if not str(each).startswith("torch.q")]
    assert torch.float4_e2m1fn_x2 in plain
    for dtype in plain:
        for rows in (2, 400):
            raw = torch.from_numpy(noise(rows * 192) % (2 if dtype is torch.bool else 255))
            sent = raw.reshape(rows, 192).view(dtype)
            out = torch.zeros(rows, 192, dtype=torch.uint8).view(dtype)
            by_numpy = await cross(await cross(sent, framework="numpy"), framework="torch")
            for got in (await cross(sent), (await cross([sent], out=[out]))[0], by_numpy):
                assert (got.dtype, got.shape, bits(got)) == (dtype, sent.shape, bits(sent))
            assert bits(await cross(sent[::2])) == raw.reshape(rows, 192)[::2].numpy().tobytes()


async def test_dtypes_of_one_size_are_not_taken_for_each_other(cross):
    packed = torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    for other in (torch.uint8, torch.uint4):
        with pytest.raises(tx.InvalidArgumentError, match="dtype float4_e2m1fn_x2 and"):
            await cross(packed, out=packed.view(other))
    with pytest.raises(tx.InvalidArgumentError, match="JAX"):
        await cross(packed, framework="jax")
    with pytest.raises(tx.InvalidArgumentError, match="cannot be sent"):
        await cross(np.zeros(2, [("other", "u1")]))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
async def test_a_conjugate_half_is_resolved(cross):
    sent = torch.tensor([1 + 2j]).to(torch.complex32).conj()
    assert (await cross(sent)).to(torch.complex64).item() == 1 - 2j


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *arguments, **options):
        return super().__torch_function__(*arguments, **options)


class Scaled(torch.Tensor):
    """Its operations see its memory times a scale."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.mul:
                return arguments[0] * arguments[0].factor * arguments[1]
            return function(*arguments, **options or {})


class Broken(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        raise NotImplementedError("only matmul")


def scaled():
    (made := torch.ones(3).as_subclass(Scaled)).factor = 0.5
    return made


def int8_parameter():
    class Int8Params(torch.nn.Parameter):
        pass

    (made := Int8Params(torch.ones(3, dtype=torch.int8), False)).SCB = torch.ones(1)
    return made


def quantised():
    with warnings.catch_warnings(action="ignore"):
        return torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8)


def freed():
    (made := torch.ones(3)).untyped_storage().resize_(0)
    return made


REFUSED = {
    "quantised": (quantised, r"Tensor is quantised: use its `dequantize"),
    "sparse": (lambda: torch.eye(3).to_sparse(), "Tensor is sparse or opaque .*`to_dense"),
    "mkldnn": (lambda: torch.eye(3).to_mkldnn(), "Tensor is sparse or opaque .*`to_dense"),
    "jagged": (
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
        "NestedTensor is nested: .*`unbind",
    ),
    "meta": (lambda: torch.ones(3, device="meta"), "Tensor is fake or on the meta device"),
    "fake": (lambda: FakeTensorMode().from_tensor(torch.ones(3)), "FakeTensor is fake"),
    "lazy": (lambda: torch.nn.LazyLinear(3).weight, "UninitializedParameter has no elements yet"),
    "wrapper": (lambda: TwoTensor(torch.ones(3), torch.ones(3)), "TwoTensor computes .*register"),
    "scaled": (scaled, "Scaled computes .*register"),
    "with scales": (int8_parameter, "Int8Params would arrive without its `SCB`"),
    "freed": (freed, "Tensor has no memory"),
    "broken": (lambda: torch.ones(3).as_subclass(Broken), "of a Broken: NotImplementedError"),
}


@pytest.mark.parametrize("kind", REFUSED)
@pytest.mark.parametrize("neighbours", [0, 300])
async def test_a_tensor_that_is_more_than_its_memory_is_refused(cross, kind, neighbours):
    make, message = REFUSED[kind]
    others = [torch.ones(1) for _ in range(neighbours)]
    with pytest.raises(tx.InvalidArgumentError, match=rf"value\[1\]\['w'\]: .*{message}"):
        await cross([others, {"w": make()}])
    with pytest.raises(tx.InvalidArgumentError, match=rf"out\[1\]\['w'\]: .*{message}"):
        await cross([others, {"w": torch.ones(3)}], out=[others, {"w": make()}])
    with pytest.raises(tx.InvalidArgumentError, match=rf"value: .*{message}"):
        await cross(make())


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
async def test_a_tensor_inside_a_transform_is_refused(transform):
    async with workers("a") as (a,):
        calls = []

        def function(x):
            calls.extend(a.send("x", value, to="a") for value in (x + 1, [x + 1]))
            return x.sum()

        transform(function)(torch.ones(2, 3))
        assert len(calls) == 2
        for call in calls:
            with pytest.raises(tx.InvalidArgumentError, match="this Tensor is inside `vmap`"):
                await call


async def test_a_subclass_that_is_only_its_memory_moves(cross):
    (sent := torch.randn(3).as_subclass(Tagged)).main_grad = torch.zeros(3)
    got, out = await cross(sent), torch.zeros(3).as_subclass(Tagged)
    assert type(got) is torch.Tensor and torch.equal(got, sent)
    assert await cross(sent, out=out) is out and torch.equal(out, sent)


async def test_a_subclass_that_was_refused_moves_once_it_is_registered(cross):
    sent = TwoTensor(torch.randn(3), torch.randn(3))
    with pytest.raises(tx.InvalidArgumentError):
        await cross(sent)
    tx.register(TwoTensor, flatten=lambda it: (it.a, it.b), unflatten=lambda it: TwoTensor(*it))
    out = TwoTensor(torch.zeros(3), torch.zeros(3))
    assert await cross(sent, out=out) is out
    for got in (await cross(sent), out):
        assert torch.equal(got.a, sent.a) and torch.equal(got.b, sent.b)
