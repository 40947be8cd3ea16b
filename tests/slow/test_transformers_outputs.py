"""What a `transformers` model and its tokenizer return."""

import pytest
import torch
from transformers import BatchEncoding, DynamicCache, GPT2Config, GPT2LMHeadModel

import tensorex as tx
from tests.harness import workers

pytestmark = pytest.mark.anyio


async def test_outputs_arrive_as_dicts_until_their_classes_are_registered():
    config = GPT2Config(
        vocab_size=50, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, ids = GPT2LMHeadModel(config).eval(), torch.arange(6).reshape(1, 6)
    bare = model(ids, labels=ids, use_cache=False, output_hidden_states=True)
    output = model(ids)
    async with workers("a", "b") as (a, b):

        async def cross(value, **options):
            await a.send("x", value, to="b")
            return await b.recv("x", src="a", **options)

        encoding = BatchEncoding({"input_ids": [list(range(100))]})
        assert await cross(encoding) == {"input_ids": [list(range(100))]}
        got = await cross(bare)
        assert type(got) is dict
        torch.testing.assert_close(got, dict(bare), rtol=0, atol=0)
        message = r"value\['cache'\]: a DynamicCache cannot be sent.*register"
        with pytest.raises(tx.InvalidArgumentError, match=message):
            await cross(output)

        tx.register(type(output))
        tx.register(
            DynamicCache,
            flatten=lambda cache: [(layer.keys, layer.values) for layer in cache.layers],
            unflatten=DynamicCache,
        )
        out = model(ids.flip(1))
        assert await cross(output, out=out) is out
        results = [await cross(output), out, output]
    step = [model(ids[:, :1], cache=each.cache).logits for each in results]
    for got, logits in zip(results[:2], step, strict=False):
        assert type(got) is type(output) and got.loss is None
        assert torch.equal(got.logits, output.logits) and torch.equal(logits, step[2])
