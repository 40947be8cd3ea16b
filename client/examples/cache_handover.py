"""One process reads each prompt, and hands its key-value cache to another that writes the rest.

It needs torch and transformers. Run each of these in a terminal of its own, in either order:

    python cache_handover.py decode 127.0.0.1:7001
    python cache_handover.py prefill 127.0.0.1:7001

Type to prefill, with a new id for each request. Ctrl-D ends both.

    r1 20 The best way to learn is      (the id, the most tokens to write, the prompt)
    cancel r1
"""

import argparse
import asyncio
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import tensorex as tx

MODEL = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)


@torch.no_grad()
def next_token(tokens: list[int], cache: DynamicCache) -> int:
    """Also adds the tokens to the cache. Call it in a thread, so that the worker keeps serving."""
    return int(model(torch.tensor([tokens]), cache=cache, logits_to_keep=1).logits.argmax())


async def prefill(address: str) -> None:
    async def serve(request: str, limit: str, prompt: str) -> None:
        cache, tokens = DynamicCache(), []
        token = await asyncio.to_thread(next_token, tokenizer.encode(prompt), cache)
        layers = [(layer.keys, layer.values) for layer in cache.layers]
        try:
            await node.send("cache", (layers, token), to="decode", step=request, mode="give")
            del cache, layers  # so that their memory goes when the worker lets go of it
            await queue.send((request, int(limit)))
            while (token := await node.recv("token", src="decode", step=request)) is not None:
                tokens.append(token)
            print(f"{request}: {tokenizer.decode(tokens)!r}")
        except tx.AbortedError:
            print(f"{request}: cancelled")

    async with (
        tx.Worker("prefill", peers={"decode": address}) as node,
        node.sender("requests", to="decode") as queue,
        asyncio.TaskGroup() as tasks,
    ):
        while line := await asyncio.to_thread(sys.stdin.readline):
            match line.strip().split(maxsplit=2):
                case ["cancel", request]:
                    # Wherever the request has got to, this frees it on both workers.
                    await node.abort(request, "the user cancelled it")
                case [request, limit, prompt] if limit.isdecimal():
                    tasks.create_task(serve(request, limit, prompt))
                case _:
                    print("type ID TOKENS PROMPT, or cancel ID")


async def decode(address: str) -> None:
    async def write(request: str, limit: int) -> None:
        layers, token = await node.recv("cache", src="prefill", step=request)
        cache = DynamicCache(layers)
        for _ in range(limit):
            if token == tokenizer.eos_token_id:
                break
            # This fails once the request is cancelled, so no more work is spent on it.
            await node.send("token", token, to="prefill", step=request)
            token = await asyncio.to_thread(next_token, [token], cache)
        await node.send("token", None, to="prefill", step=request)

    async with (
        tx.Worker("decode", listen=address) as node,
        node.receiver("requests", src="prefill") as queue,
    ):
        # One at a time: the other caches wait at prefill, and take no memory here.
        async for request, limit in queue:
            try:
                await write(request, limit)
            except tx.AbortedError as error:
                print(error)


if __name__ == "__main__":
    roles = {"prefill": prefill, "decode": decode}
    parser = argparse.ArgumentParser()
    parser.add_argument("role", choices=roles)
    parser.add_argument("address", help="the decoder's HOST:PORT")
    arguments = parser.parse_args()
    asyncio.run(roles[arguments.role](arguments.address))
