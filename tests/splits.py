"""Random ways to cut a tensor into blocks."""

import numpy as np

import tensorex as tx


def random_split(dice, shape, count):
    """`count` blocks that tile a shape, as slices. They form no grid, and some may be empty."""
    blocks = [tuple(slice(0, size) for size in shape)]
    while len(blocks) < count:
        block = blocks.pop(dice.randrange(len(blocks)))
        if not shape:
            blocks += [block, block]
            continue
        axis = dice.randrange(len(shape))
        cut = dice.randint(block[axis].start, block[axis].stop)
        for half in (slice(block[axis].start, cut), slice(cut, block[axis].stop)):
            blocks.append((*block[:axis], half, *block[axis + 1 :]))
    return blocks


def shard(local, block, shape):
    return tx.Shard(local, offset=[each.start for each in block], global_shape=shape)


def cut_out(whole, block):
    return np.asarray(whole[(*block, ...)])
