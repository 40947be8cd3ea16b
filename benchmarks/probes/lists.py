"""The CPU time that lists of token ids take, against a pickle round trip."""

from __future__ import annotations

import asyncio
import pickle
import random
import statistics
import time
from collections.abc import Callable, Iterator

from layout import figure

import tensorex as tx
from probes.finding import Finding

MAX_RATIO = 5.0
ROUNDS = 15
LISTS, TOKENS, VOCABULARY = 512, 1024, 150_000
# How many tokens a list may lack. Lists of new lengths need a new manifest at each send.
SHORTFALLS = {"of one length": 0, "of new lengths": 200}
_TRANSPORTS = {"same-host": None, "tcp": ["tcp"]}


def probe(placement: str, wanted: Callable[[str], bool]) -> Iterator[Finding]:
    for name, shortfall in SHORTFALLS.items():
        if wanted(what := f"token lists {name}, CPU time"):
            own, pickled = asyncio.run(_measure(_TRANSPORTS[placement], shortfall))
            detail = f"{figure(own * 1e3)} ms, and pickle {figure(pickled * 1e3)} ms"
            yield Finding(what, own / pickled, MAX_RATIO, "times", detail)


async def _measure(transports: list[str] | None, shortfall: int) -> tuple[float, float]:
    dice, own, pickled = random.Random(0), [], []
    async with (
        tx.Worker("a", transports=transports) as a,
        tx.Worker("b", peers={"a": a.address}, transports=transports) as b,
    ):
        for _ in range(ROUNDS):
            lengths = (TOKENS - dice.randint(0, shortfall) for _ in range(LISTS))
            value = [dice.choices(range(VOCABULARY), k=length) for length in lengths]
            start = time.process_time()
            by_pickle = pickle.loads(pickle.dumps(value))
            middle = time.process_time()
            await a.send("tokens", value, to="b")
            received = await b.recv("tokens", src="a")
            own.append(time.process_time() - middle)
            pickled.append(middle - start)
            if not received == by_pickle == value:
                raise AssertionError("other tokens arrived")
            del received, by_pickle
    return statistics.median(own), statistics.median(pickled)
