"""A worker caches the messages that come again, and no others."""

import pytest

from tensorex.transfer.inbound import _cached_request
from tensorex_server.rpc.clients import SENDS
from tensorex_server.rpc.handlers import _REQUESTS
from tests.harness import BULK, assert_same, nodes, noise

pytestmark = pytest.mark.anyio


async def test_steps_versions_and_offers_do_not_fill_the_caches():
    async def sizes_after(numbers):
        for number in numbers:
            small, large = noise(64, number), noise(BULK + number, number)
            for value, step in (small, None), (small, number), (large, None):
                await a.send("x", value, to="b", step=step)
                assert_same(await b.recv("x", src="a", step=step), value)
            await a.publish("weights", small, version=number)
            assert_same(await b.fetch("weights", src="a", version=number), (number, small))
        return len(_REQUESTS), len(SENDS), _cached_request.cache_info().currsize

    _REQUESTS.clear(), SENDS.clear(), _cached_request.cache_clear()
    async with nodes("clients", "a", "b") as (a, b):
        warm = await sizes_after(range(1, 6))
        assert all(warm)
        assert await sizes_after(range(6, 12)) == warm
        await a.unpublish("weights")
