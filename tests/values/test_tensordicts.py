"""The containers of the `tensordict` library."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorStack,
    TensorDict,
    UnbatchedTensor,
    lazy_stack,
    tensorclass,
)

import tensorex as tx
from tensorex.values.classes import tensordicts
from tensorex.values.frameworks import FRAMEWORKS
from tests.harness import Program, workers

pytestmark = pytest.mark.anyio


def plain(rows=4):
    entries = {"obs": torch.randn(rows, 3), "done": torch.rand(rows) > 0.5}
    return TensorDict(entries, [rows], names=["env"], device="cpu")


def nested():
    return TensorDict({"next": TensorDict({"x": torch.randn(2, 5, 9000)}, [2, 5])}, [2])


def module():
    return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))


KINDS = {
    "plain": plain,
    "nested": nested,
    "stacked": lambda: lazy_stack([plain(), plain(), plain()], dim=1),
    "stacked and nested": lambda: lazy_stack([nested(), nested()]),
    "holding a stack": lambda: TensorDict({"all": lazy_stack([plain(), plain()])}, [2]),
    "from a module": lambda: TensorDict.from_module(module()),
    "as a module": lambda: TensorDict.from_module(module(), as_module=True),
    "locked": lambda: nested().lock_(),
    "some rows": lambda: nested()._get_sub_tensordict(torch.tensor([1, 0])),
    "no batch": lambda: TensorDict({"x": torch.randn(3)}, []),
    "no rows": lambda: plain(0),
    "no entries": lambda: TensorDict({}, [3]),
}


def outline(it):
    inner = {key: outline(each) for key, each in it.items() if not torch.is_tensor(each)}
    return it.batch_size, it.names, inner


def assert_equal(got, expected):
    assert outline(got) == outline(expected)
    torch.testing.assert_close(got.to_dict(), expected.to_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
async def test_each_kind_arrives_as_a_tensordict_and_is_filled_as_out(cross, kind):
    sent, out = KINDS[kind](), KINDS[kind]()
    got = await cross(sent)
    assert type(got) is TensorDict and got.device == sent.device
    assert_equal(got, sent)
    assert await cross(sent, out=out) is out
    assert_equal(out, sent)


async def test_a_stack_is_filled_through_to_its_members_by_a_fetch():
    sent, members = nested(), [nested()[0], nested()[0]]
    async with workers("a", "b") as (a, b):
        await a.publish("x", {"batch": sent}, version=1)
        await b.fetch("x", src="a", out={"batch": lazy_stack(members)})
        assert_equal((await b.fetch("x", src="a"))[1]["batch"], sent)
        await a.unpublish("x")
    assert_equal(members[1], sent[1])


def holding_a_ragged_stack():
    members = [TensorDict({"ids": torch.randn(length)}) for length in range(1, 5)]
    return TensorDict({"stack": lazy_stack(members)}, [4])


async def test_a_view_of_a_ragged_stack_is_filled_as_out(cross):
    sent, whole, rows = holding_a_ragged_stack(), holding_a_ragged_stack(), slice(1, 3)
    await cross(sent._get_sub_tensordict(rows), out=whole._get_sub_tensordict(rows))
    is_filled = [torch.equal(whole["stack"][i]["ids"], sent["stack"][i]["ids"]) for i in range(4)]
    assert is_filled == [False, True, True, False]


@pytest.mark.parametrize("kind", ["a dict", "a class"])
def test_copies_into_a_view_are_awaited_on_each_gpu_of_a_ragged_stack(monkeypatch, kind):
    @tensorclass
    class Rows:
        ids: torch.Tensor

    item, streams = holding_a_ragged_stack(), [mock.Mock() for _ in range(5)]
    if kind == "a class":
        item = Rows.from_tensordict(item["stack"])
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: len(tensor) > 2))
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: len(tensor))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", streams.__getitem__)
    monkeypatch.setattr(type(FRAMEWORKS["torch"]), "on_stream", lambda *_: nullcontext())
    with tensordicts._finished_on_gpus(item):
        pass
    assert [stream.synchronize.call_count for stream in streams] == [0, 0, 0, 1, 1]


async def test_a_stack_whose_members_differ_keeps_every_entry(cross):
    def ragged():
        longer = TensorDict({"ids": torch.randn(5), "extra": torch.randn(1)})
        return lazy_stack([TensorDict({"ids": torch.randn(2)}), longer])

    sent, out = ragged(), ragged()
    assert await cross(sent, out=out) is out
    for got in (await cross(sent), out):
        assert type(got) is LazyStackedTensorDict and got.batch_size == (2,)
        for row in range(2):
            assert_equal(got[row], sent[row])


@pytest.mark.parametrize("out_is", [None, "open", "locked"])
async def test_entries_that_are_no_tensors(cross, out_is):
    def batch(tag):
        texts = NonTensorStack(f"{tag} one", f"{tag} two")
        inner = TensorDict({"meta": tag}, [2])
        return TensorDict({"x": torch.randn(2), "texts": texts, "inner": inner}, [2])

    sent, out = batch("sent"), out_is and batch("old")
    got = await cross(sent, out=out.lock_() if out_is == "locked" else out)
    assert (got is out) == (out_is == "open")
    assert (got["texts"], got[1]["texts"]) == (["sent one", "sent two"], "sent two")
    assert got["inner", "meta"] == "sent" and torch.equal(got["x"], sent["x"])


async def test_a_tensorclass_keeps_its_batch_size_if_it_is_registered(cross):
    @tensorclass
    class Step:
        obs: torch.Tensor
        note: str
        reward: torch.Tensor = None

    sent = Step(obs=torch.randn(4, 3), note="hello", batch_size=[4])
    assert (await cross(sent)).keys() == {"obs", "note", "reward"}
    tx.register(Step)
    out = Step(obs=torch.zeros(4, 3), note="old", batch_size=[4])
    for got in (await cross(sent), await cross(sent, out=out)):
        assert (type(got), got.batch_size, got.note, got.reward) == (Step, (4,), "hello", None)
        assert torch.equal(got.obs, sent.obs)


async def test_stacked_tensorclasses_keep_what_only_some_of_them_have(cross):
    @tx.register
    @tensorclass
    class Step:
        obs: torch.Tensor
        reward: torch.Tensor = None

    def steps(reward):
        return lazy_stack([Step(torch.ones(1), torch.tensor(reward)), Step(torch.ones(2))])

    out = steps(0.0)
    assert await cross(steps(7.0), out=out) is out
    for got in (await cross(steps(7.0)), out):
        assert (type(got), got[0].reward, len(got[1].obs)) == (Step, 7.0, 2)


async def test_an_unbatched_tensor_stays_unbatched(cross):
    sent, out = (TensorDict({"u": UnbatchedTensor(torch.randn(5))}, [2]) for _ in range(2))
    for got in (await cross(sent), await cross(sent, out=out)):
        assert isinstance(got.get("u"), UnbatchedTensor)
        assert got[0]["u"].tolist() == sent["u"].tolist()


async def test_one_object_for_the_batch_does_not_fill_one_for_each_row(cross):
    sent, out = TensorDict({}, [2]), TensorDict({"s": NonTensorStack(0, 0)}, [2])
    with pytest.raises(tx.InvalidArgumentError, match=r"out\['s'\] is a .*NonTensorStack"):
        await cross(sent.set_non_tensor("s", [1, 2]), out=out)


async def test_another_framework_gets_a_dict(cross):
    assert tx.register(TensorDict) is TensorDict
    got = await cross(sent := plain(), framework="numpy")
    assert type(got) is dict and got["obs"].tolist() == sent["obs"].tolist()


async def test_the_library_is_imported_only_when_one_of_its_values_arrives():
    receiver = """
        with tx.blocking.Worker("b", peers={"a": argv[0]}) as node:
            node.recv("x", src="a")
            print(sorted({"tensordict", "torch", "transformers"} & set(sys.modules)))
            got = node.recv("x", src="a")
            print(type(got).__name__, list(got.batch_size))
    """
    async with workers("a") as (a,):
        with Program(receiver, a.address) as program:
            await a.send("x", {"step": 1}, to="b")
            await a.send("x", plain(), to="b")
            assert (await program.line(), await program.line(50)) == ("[]", "TensorDict [4]")
