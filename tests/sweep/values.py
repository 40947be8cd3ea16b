"""Values in which every word says which value it belongs to, and where."""

from functools import cache

import numpy as np

DTYPE = np.uint64
SCRIBBLE = 0xEEEE_EEEE_EEEE_EEEE


@cache
def _offsets(words):
    return np.arange(words, dtype=DTYPE) << DTYPE(32)


def fill(array, number):
    np.add(_offsets(len(array)), DTYPE(number), out=array)
    return array


def identify(array, words):
    """The number of the value that an array holds, or else a description of what it holds."""
    if not isinstance(array, np.ndarray) or (array.dtype, array.shape) != (DTYPE, (words,)):
        return f"another kind of value: {array!r:.80}"
    numbers = array ^ _offsets(words)
    if numbers.min() == numbers.max():
        return int(numbers[0])
    scribbled = array == SCRIBBLE
    others = np.unique(numbers[~scribbled])[:4].tolist()
    return f"wrong bytes: {scribbled.sum()} of {words} words are scribbles, the rest of {others}"
