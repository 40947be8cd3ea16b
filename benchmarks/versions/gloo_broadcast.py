"""Resharding by collectives: gather at rank 0, broadcast, and each reader keeps its columns."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from adapters.torch_gloo import join_group
from cases import GAP, MIB
from peer import Tensor

from versions.splits import PUBLISHERS, READERS, ROWS, Part

BUCKET_BYTES = 25 * MIB  # as in DistributedDataParallel


class Bucket(NamedTuple):
    """Neighbouring shards of one publisher, which travel as one message with no packing."""

    publisher: int
    flat: torch.Tensor
    keep: list[tuple[Tensor, Tensor]]  # a reader's copies out of it: to, from


class GatherBroadcast:
    def __init__(self, scratch: Path, rank: int, own: Part) -> None:
        self.rank, world = rank, PUBLISHERS + READERS
        join_group(scratch, rank, world)
        self.audience = dist.new_group([0, *range(PUBLISHERS, world)])
        self.buckets = [
            bucket
            for publisher in ([rank] if 0 < rank < PUBLISHERS else range(PUBLISHERS))
            for bucket in self._buckets(publisher, own)
        ]

    def _buckets(self, publisher: int, own: Part) -> list[Bucket]:
        rows = own if publisher == self.rank else Part(ROWS, publisher)
        keep = []
        if self.rank >= PUBLISHERS:
            keep = list(zip(own.overlaps(rows.blocks), rows.overlaps(own.blocks), strict=True))
        starts = [0, *itertools.accumulate(tensor.nbytes + GAP for tensor in rows.tensors)]
        buckets, first = [], 0
        for last in range(1, len(starts)):
            if starts[last] - starts[first] >= BUCKET_BYTES or last == len(rows.tensors):
                flat = torch.from_numpy(rows.arena[starts[first] // 4 : starts[last] // 4])
                buckets.append(Bucket(publisher, flat, keep[first:last]))
                first = last
        return buckets

    def run(self) -> None:
        """The gather, the broadcast and the readers' copies overlap, bucket by bucket."""
        if self.rank == 0:
            gathered = [
                dist.irecv(b.flat, b.publisher) if b.publisher else None for b in self.buckets
            ]
            works = []
            for bucket, arrival in zip(self.buckets, gathered, strict=True):
                if arrival is not None:
                    arrival.wait()
                works.append(self._broadcast(bucket))
        elif self.rank < PUBLISHERS:
            works = [dist.isend(bucket.flat, 0) for bucket in self.buckets]
        else:
            works = [self._broadcast(bucket) for bucket in self.buckets]
        for bucket, work in zip(self.buckets, works, strict=True):
            work.wait()
            for target, source in bucket.keep:
                np.copyto(target, source)

    def _broadcast(self, bucket: Bucket) -> dist.Work:
        return dist.broadcast(bucket.flat, 0, self.audience, async_op=True)
