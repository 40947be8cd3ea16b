"""How hard to fuzz: the same few cases each time, or `FUZZ_SCALE` times as many new ones."""

import os
import random

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))
seeds = st.integers(0, 2**64).map(random.Random)


def cases(count):
    return settings(
        max_examples=count * SCALE,
        derandomize=SCALE == 1,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )
