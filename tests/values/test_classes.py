"""Dataclasses, named tuples, mappings and registered classes, as values and as `out`."""

import asyncio
import logging
import sys
from collections import OrderedDict, UserDict, UserList, defaultdict, namedtuple
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field
from enum import Enum
from types import MappingProxyType

import numpy as np
import pytest
import torch

import tensorex as tx
from tensorex.values.classes import registry
from tests.harness import BULK, Program, assert_same, nodes, noise, workers

pytestmark = pytest.mark.anyio


@dataclass
class Batch:
    tokens: object
    step: int = 0


@dataclass(frozen=True, slots=True)
class Frozen:
    tokens: object
    step: int = 0


Pair = namedtuple("Pair", "tokens step")


class Table(UserDict):
    pass


class Box:
    def __init__(self, tokens, step=0):
        self.tokens, self.step = tokens, step


def register_box(**changes):
    functions = {"flatten": lambda box: [box.tokens, box.step], "unflatten": lambda it: Box(*it)}
    return tx.register(Box, **functions | changes)


async def test_objects_arrive_as_plain_containers(cross):
    x = noise(64)
    sent = [Batch(x, 1), Frozen(x, 2), Pair(x, 3), Table(w=x), UserList([x]), defaultdict(int, n=1)]
    plain = [{"tokens": x, "step": 1}, {"tokens": x, "step": 2}, (x, 3), {"w": x}, [x], {"n": 1}]
    assert_same(await cross(sent), plain)


@pytest.mark.parametrize("nbytes", [64, BULK])
@pytest.mark.parametrize("call", ["recv", "channel", "fetch"])
async def test_registered_objects_arrive_as_their_class(through, call, nbytes):
    for cls in (Batch, Frozen, Pair, Table):
        assert tx.register(cls) is cls
    register_box()
    value = {"all": (Batch(Table(inner=Pair(Frozen(Box(noise(nbytes), 4), 3), 2)), 1),)}
    async with nodes(through, "a", "b") as (a, b):
        if call == "fetch":
            await a.publish("x", value, version=1)
            _, got = await b.fetch("x", src="a")
            await a.unpublish("x")
        elif call == "channel":
            async with a.sender("x", to="b") as sender, b.receiver("x", src="a") as receiver:
                await sender.send(value)
                got = await receiver.recv()
            await a.cleanup(None)
        else:
            await a.send("x", value, to="b")
            got = await b.recv("x", src="a")
    (batch,) = got["all"]
    chain = [batch, pair := batch.tokens["inner"], pair.tokens, box := pair.tokens.tokens]
    assert [(type(each), each.step) for each in chain] == [
        (Batch, 1),
        (Pair, 2),
        (Frozen, 3),
        (Box, 4),
    ]
    assert type(batch.tokens) is Table
    assert_same(box.tokens, noise(nbytes))


async def test_a_class_may_stand_for_one_leaf_or_for_another_object(cross):
    Colour = Enum("Colour", "RED GREEN")
    tx.register(Colour, flatten=lambda it: it.name, unflatten=Colour.__getitem__)
    tx.register(Pair)
    register_box(flatten=lambda box: box.tokens, unflatten=Box)
    assert await cross([Colour.GREEN] * 40) == [Colour.GREEN] * 40
    assert await cross([Colour.GREEN] * 40, out=[Colour.RED] * 40) == [Colour.GREEN] * 40
    assert await cross({"c": Colour.GREEN}, out={"c": None}) == {"c": Colour.GREEN}
    assert_same((await cross(Box(noise(64)))).tokens, noise(64))
    assert_same((await cross(Box(Box(Pair(1, 2))))).tokens.tokens, Pair(1, 2))


async def test_a_dataclass_has_the_sent_fields_whatever_its_post_init_does(cross):
    @tx.register
    @dataclass(kw_only=True)
    class Scaled:
        reward: float
        tokens: list
        end: InitVar[int]
        seen: int = field(init=False, default=0)

        def __post_init__(self, end):
            self.reward *= 2
            self.tokens.append(end)
            self.derived = True

    (sent := Scaled(reward=1.5, tokens=[5], end=0)).seen = 7
    got = await cross(sent)
    assert (got.reward, got.tokens, got.seen, got.derived) == (3.0, [5, 0], 7, True)


async def test_a_tensor_outside_the_fields_is_not_left_behind(cross):
    (sent := Batch(1)).mask = noise(8)
    with pytest.raises(tx.InvalidArgumentError, match="mask is no field"):
        await cross(sent)
    tx.register(Batch)
    assert_same((await cross(sent)).mask, noise(8))


async def test_an_out_of_another_class_is_refused_unless_keys_say_what_goes_where(cross):
    Swapped = tx.register(namedtuple("Swapped", "step tokens"))
    for cls in (Pair, Batch, Frozen):
        tx.register(cls)
    with pytest.raises(tx.InvalidArgumentError, match=r"out is a 'Swapped'.*but a 'Pair'"):
        await cross(Pair(1, 2), out=Swapped(0, 0))
    assert await cross(Frozen(1, 2), out=Batch(0)) == Batch(1, 2)
    assert await cross({"k": None}, out={"k": Batch(0)}) == {"k": None}


async def test_one_container_in_several_places_of_out_takes_different_scalars(cross):
    rows = [[row] * 20 for row in range(3)]
    assert await cross(rows, out=[[0] * 20] * 3) == rows
    batches = [Batch([1], 2), Batch([3], 4)]
    assert await cross(batches, out=[Batch([0])] * 2) == batches


async def test_dicts_whose_keys_are_attributes(cross):
    class Strict(dict):
        __slots__ = ()
        __getattr__ = dict.__getitem__

    class Open(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    assert_same(await cross([Strict(w=1), Open(keys=2)]), [{"w": 1}, {"keys": 2}])


async def test_a_fetch_builds_each_object_of_a_long_list_in_out():
    Level = Enum("Level", "LOW HIGH")
    tx.register(Level, flatten=lambda it: it.value, unflatten=Level)
    async with workers("a") as (a,):
        await a.publish("x", [Level.HIGH] * 40, version=1)
        assert await a.fetch("x", src="a", out=[None] * 40) == (1, [Level.HIGH] * 40)
        await a.unpublish("x")


async def test_named_tuples_are_matched_by_their_fields_names(forget_classes):
    async with workers("a", "b") as (a, b):
        await a.send("x", tx.register(Pair)(1, 2), to="b")
        forget_classes()
        tx.register(namedtuple("Pair", "tokens other"))
        with pytest.raises(tx.InvalidArgumentError, match=r"'other'.*'step'.* were sent"):
            await b.recv("x", src="a")
        forget_classes()
        tx.register(namedtuple("Pair", "step tokens"))
        assert (await b.recv("x", src="a"))._asdict() == {"step": 2, "tokens": 1}


async def test_a_mapping_is_read_by_its_keys(cross):
    class Rows(Mapping):
        def __getitem__(self, key):
            return {"w": noise(8)}[key]

        def __iter__(self):
            return iter(range(len(self)))

        def __len__(self):
            return 3

        def keys(self):
            return ["w"]

    assert_same(await cross(Rows()), {"w": noise(8)})


@pytest.mark.parametrize("cls", [Batch, Frozen, Pair, Box])
@pytest.mark.parametrize("step", [1000, 2000])
async def test_an_object_as_out_is_filled_and_keeps_its_class(cross, cls, step):
    register_box()
    out = cls(target := np.zeros(64, np.uint8), 1000)
    got = await cross(cls(noise(64), step), out=out)
    assert type(got) is cls and got.tokens is target and got.step == step
    assert (got is out) == (cls is Batch or step == 1000)
    assert_same(target, noise(64))


async def test_an_out_that_gives_only_copies_is_not_returned_unfilled(cross, tmp_path):
    register_box(flatten=lambda box: [box.tokens.copy(), box.step])
    got = await cross(Box(noise(64)), out=Box(np.zeros(64, np.uint8)))
    assert_same(got.tokens, noise(64))
    np.savez(tmp_path / "zeros", w=np.zeros(64, np.uint8))
    with np.load(tmp_path / "zeros.npz") as lazy:
        assert_same(await cross({"w": noise(64)}, out=lazy), {"w": noise(64)})


async def test_mappings_as_out_take_scalars_if_they_can(cross):
    out = [Table(n=0), MappingProxyType({"n": 0}), Batch(np.zeros(2))]
    table, batch = out[0], out[2]
    got = await cross([{"n": 1}, {"n": 2}, {"tokens": tx.DEAD, "step": 3}], out=out)
    assert got[0] is table and got == [{"n": 1}, {"n": 2}, {"tokens": tx.DEAD, "step": 3}]
    assert out[2] is batch and batch.tokens.shape == (2,)


async def test_a_class_that_the_receiver_has_not_registered_is_neither_built_nor_imported():
    sender = """
        import dataclasses
        @dataclasses.dataclass
        class Batch:
            tokens: object
        tx.register(Batch, name="this.Batch")
        with tx.blocking.Worker("a", peers={"b": argv[0]}) as node:
            node.send("x", [Batch(noise(8))], to="b")
    """
    tx.register(Batch)
    async with workers("b") as (b,):
        with Program(sender, b.address):
            assert_same(await b.recv("x", src="a"), [{"tokens": noise(8)}])
    assert "this" not in sys.modules


def test_bad_registrations_are_refused_and_change_nothing():
    tx.register(Batch)
    for cls, options, message in [
        (Frozen, {"name": "Batch"}, r"'Batch' is taken by another class, .*\.Batch.*\.Frozen"),
        (Batch, {"name": "Other"}, "is registered as 'Batch'"),
        (Box, {}, "needs two functions"),
        (defaultdict, {}, "needs two functions"),
        (Frozen, {"flatten": vars}, "needs two functions"),
        (Frozen, {"name": "tensorex.state_dict"}, "reserved"),
        (Frozen, {"name": 7}, "must be a str"),
        (Batch(1), {}, "takes a class"),
        (dict, {}, "travels as it is"),
        (torch.Tensor, {"flatten": str, "unflatten": str}, "travels as it is"),
    ]:
        with pytest.raises(tx.InvalidArgumentError, match=message):
            tx.register(cls, **options)
    assert [name for name in registry.registered if "." not in name] == ["Batch"]
    assert tx.register(Batch) is Batch


async def test_a_flatten_that_raises_is_named(cross):
    register_box(flatten=lambda box: 1 / 0)
    message = r"\['k'\]\[0\]: cannot take a Box apart: ZeroDivisionError"
    with pytest.raises(tx.InvalidArgumentError, match="value" + message) as raised:
        await cross({"k": [Box(1)]})
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    with pytest.raises(tx.InvalidArgumentError, match="out" + message):
        await cross({"k": [1]}, out={"k": [Box(1)]})


@pytest.mark.parametrize("nbytes", [64, 1 << 20, BULK])
@pytest.mark.parametrize("on_channel", [False, True])
async def test_an_unflatten_that_scribbles_and_raises_loses_nothing(through, nbytes, on_channel):
    def spoil(tree):
        tree[0][:] = 0
        raise tx.NotFoundError("no\x1b")

    register_box(unflatten=spoil)
    async with nodes(through, "a", "b") as (a, b):
        (given := await a.empty(nbytes, np.uint8))[:] = noise(nbytes)
        await a.send("x", {"k": Box(given)}, to="b", mode="give")
        del given
        async with b.receiver("x" if on_channel else "other", src="a") as receiver:
            recv = receiver.recv if on_channel else lambda: b.recv("x", src="a")
            message = r"value\['k'\]: cannot build a 'Box', so the value was not taken.*no\\x1b"
            with pytest.raises(tx.InvalidArgumentError, match=message):
                await recv()
            register_box()
            assert_same((await recv())["k"].tokens, noise(nbytes))


async def test_a_value_that_holds_itself_is_named(cross):
    batch = Batch([])
    batch.tokens += [0, batch]
    message = r"value\['k'\] holds itself, at value\['k'\]\['tokens'\]\[1\]"
    with pytest.raises(tx.InvalidArgumentError, match=message):
        await cross({"k": batch})
    with pytest.raises(tx.InvalidArgumentError, match=message):
        await cross({"long": [0] * 40_000, "k": batch})
    for flatten in (lambda box: box, lambda box: Box(0), lambda box: [Box(0), Box(0)]):
        register_box(flatten=flatten)
        with pytest.raises(tx.InvalidArgumentError, match="holds itself"):
            await cross(Box(0))


async def test_shared_objects_count_against_the_limits_before_they_are_unfolded(cross):
    value = Batch(0)
    for _ in range(60):
        value = Batch(value, value)
    with pytest.raises(tx.InvalidArgumentError, match="over the limit"):
        await cross(value)


def observer():
    made = torch.ao.quantization.PerChannelMinMaxObserver(eps=1e-3)
    made(torch.arange(6.0).reshape(2, 3))
    return torch.nn.Sequential(made)


@pytest.mark.parametrize("into_out", [False, True])
async def test_a_state_dict_loads_as_the_sent_one_would(cross, into_out):
    sent, out = observer().state_dict(), observer().state_dict() if into_out else None
    sent._metadata["0"]["note"] = ("kept", {1: b"exactly"}, "long" * 1000)
    got = (await cross({"model": sent}, out=out and {"model": out}))["model"]
    assert type(got) is OrderedDict and got._metadata == sent._metadata
    fresh = torch.nn.Sequential(torch.ao.quantization.PerChannelMinMaxObserver())
    fresh.load_state_dict(got)
    torch.testing.assert_close(fresh.state_dict(), sent, rtol=0, atol=0)
    got._metadata["0"]["version"] = None
    assert (await cross({"model": sent}))["model"]._metadata == sent._metadata


async def test_metadata_that_cannot_travel_is_left_out_with_a_warning(cross, caplog):
    sent = observer().state_dict()
    sent._metadata["odd"] = {"dtype": torch.float32}
    assert list((await cross(sent))._metadata) == ["", "0"]
    assert "value._metadata is sent without ['odd']" in caplog.text


async def test_a_fetch_joins_the_metadata_of_its_sources():
    stages = [torch.nn.ModuleDict({name: observer()}).state_dict() for name in "ab"]
    async with workers("a", "b", "c") as (a, b, c):
        await asyncio.gather(
            *(n.publish("w", s, version=1) for n, s in zip((a, b), stages, strict=True))
        )
        _, got = await c.fetch("w", src=["a", "b"])
        assert dict(got._metadata) == stages[0]._metadata | stages[1]._metadata
        await asyncio.gather(a.unpublish("w"), b.unpublish("w"))


async def test_a_fetch_warns_of_an_empty_container_and_names_the_nearest_paths(caplog):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(12)))
    stepped, fresh = (torch.optim.Adam(model.parameters()) for _ in range(2))
    model(torch.ones(2)).sum().backward()
    stepped.step()
    compiled = {f"_orig_mod.{key}": each for key, each in model.state_dict().items()}
    async with workers("a", "b") as (a, b):
        await a.publish("adam", stepped.state_dict(), version=1)
        await b.fetch("adam", src="a", out=stepped.state_dict())
        assert not [each for each in caplog.records if each.levelno >= logging.WARNING]
        await b.fetch("adam", src="a", out=fresh.state_dict())
        assert "into out['state'], which is empty although a published more" in caplog.text

        for name, value, nearest in [
            ("compiled", compiled, "value['_orig_mod.1.weight']"),
            ("nested", {"model": model.state_dict()}, "value['model']['1.weight']"),
            ("misspelt", {"1.wieght": 0, "other": 0}, "value['1.wieght']"),
        ]:
            await a.publish(name, value, version=1)
            with pytest.raises(tx.InvalidArgumentError) as raised:
                await b.fetch(name, src="a", out={"1.weight": torch.zeros(2, 2)})
            assert f"not published; the nearest published paths are {nearest}" in str(raised.value)
        await a.cleanup(None)
