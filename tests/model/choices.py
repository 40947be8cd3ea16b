"""The arguments of a rule."""

from collections import namedtuple
from itertools import product

from hypothesis import strategies as st


def one_of(**choices):
    """A single draw for all of them, since a draw costs as much as the step that it steers."""
    kind = namedtuple("choice", choices)
    return st.sampled_from([kind(*each) for each in product(*choices.values())])
