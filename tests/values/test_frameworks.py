"""NumPy, PyTorch, JAX and other DLPack tensors on the host."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import tensorex as tx
from tests.harness import assert_same, noise, workers

pytestmark = pytest.mark.anyio
TORCH_DTYPES = [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.cfloat]


@pytest.fixture
async def cross():
    async with workers("a", "b") as (a, b):

        async def cross(*value, **options):
            if value:
                await a.send("x", *value, to="b")
            return await b.recv("x", src="a", **options)

        yield cross


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
async def test_torch_dtypes(cross, dtype):
    sent = torch.from_numpy(noise(1 << 20)).view(dtype).reshape(64, -1).T
    got = await cross(sent)
    assert (got.dtype, got.shape) == (dtype, sent.shape)
    assert torch.equal(got.view(torch.uint8), sent.contiguous().view(torch.uint8))
    hollow, scalar = await cross([sent[:0], sent[0, 0]])
    assert (hollow.shape, scalar.shape, scalar.dtype) == ((0, 64), (), dtype)


async def test_a_model_with_tied_weights_fills_another(cross):
    def model():
        layers = [torch.nn.Embedding(500, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 500)]
        layers[2].weight = layers[0].weight
        return torch.nn.Sequential(*layers)

    source, target = model(), model()
    out = target.state_dict()
    assert await cross(source.state_dict(), out=out) is out
    for name, tensor in target.state_dict().items():
        assert torch.equal(tensor, source.state_dict()[name])


async def test_autograd_stays_behind_and_parameters_can_be_filled(cross):
    sent = torch.ones(3, requires_grad=True) * 2
    assert not (await cross(sent)).requires_grad
    parameter = torch.nn.Parameter(torch.zeros(3))
    await cross(sent, out=parameter)
    assert parameter.tolist() == [2, 2, 2]


async def test_lazy_conjugates_and_broadcasts_are_resolved(cross):
    z = torch.tensor([1 + 2j, 3 - 4j])
    sent = [z.conj(), z.conj().imag, z.expand(3, 2)]
    for got, expected in zip(await cross(sent), sent, strict=True):
        assert torch.equal(got, expected)


async def test_jax_arrays(cross):
    sent = [jnp.arange(100_000, dtype=jnp.bfloat16), jnp.zeros((0, 2)), jnp.int8(3)]
    got = await cross(sent)
    assert all(isinstance(each, jax.Array) for each in got)
    assert_same([np.asarray(each) for each in got], [np.asarray(each) for each in sent])


async def test_framework_overrides_the_senders(cross):
    sent = torch.arange(6, dtype=torch.bfloat16)
    assert_same(await cross(sent, framework="numpy"), np.arange(6).astype(ml_dtypes.bfloat16))
    assert (await cross(sent, framework="jax")).dtype == jnp.bfloat16
    assert (await cross(np.arange(3), framework="torch")).dtype == torch.int64


async def test_a_dtype_that_the_framework_lacks_is_refused_and_not_narrowed(cross):
    with pytest.raises(tx.InvalidArgumentError, match="jax_enable_x64"):
        await cross(np.arange(3.0), framework="jax")
    assert_same(await cross(), np.arange(3.0))
    with pytest.raises(tx.InvalidArgumentError, match="PyTorch has no dtype"):
        await cross(np.arange(3, dtype=">i4"), framework="torch")
    assert_same(await cross(), np.arange(3, dtype=">i4"))


async def test_numpys_rarer_dtypes_and_scalars(cross):
    rare = [noise(96, dtype=d) for d in (np.longdouble, np.clongdouble, ">f8", "M8[ns]", "m8[s]")]
    assert_same(await cross(rare), rare)
    got = await cross([np.float64(1.5), np.bool_(True), np.str_("text")])
    assert_same(got, [np.array(1.5), np.array(True), "text"])


class Foreign:
    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack__(self, **options):
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()


async def test_anything_with_dlpack_is_a_value_or_an_out(cross):
    sent = torch.arange(12, dtype=torch.bfloat16).reshape(3, 4).T
    expected = np.arange(12).astype(ml_dtypes.bfloat16).reshape(3, 4).T
    assert_same(await cross(Foreign(sent)), expected)
    out = np.zeros(4, np.int16)
    await cross(np.arange(4, dtype=np.int16), out=Foreign(out[::-1]))
    assert out.tolist() == [3, 2, 1, 0]


@pytest.mark.parametrize(
    "make",
    [lambda: torch.eye(2).to_sparse(), lambda: torch.empty(2, device="meta"), jax.random.key],
    ids=["sparse", "meta", "key"],
)
async def test_tensors_without_plain_memory_are_refused(cross, make):
    with pytest.raises(tx.InvalidArgumentError, match=r"value\['t'\]"):
        await cross({"t": make(0) if make is jax.random.key else make()})


async def test_a_jax_array_on_the_host_is_read_only(cross):
    with pytest.raises(tx.InvalidArgumentError, match="read-only"):
        await cross(out=jnp.zeros(3))


async def test_a_sparse_tensor_among_many_leaves_is_refused_with_its_path():
    value = [*(torch.zeros(1) for _ in range(300)), torch.zeros(2).to_sparse()]
    async with workers("a") as (a,):
        with pytest.raises(tx.InvalidArgumentError, match=r"value\[300\]: this Tensor is sparse"):
            await a.send("x", value, to="a")
