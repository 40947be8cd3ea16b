"""tensorex, embedded: a tuple of two torch tensors on a channel, as a pipeline's stage sends it."""

from collections.abc import Sequence

import numpy as np
import torch
from peer import Tensor

from adapters import tensorex_channel


def as_tuple(tensors: list[Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    activations, labels = tensors[0], tensors[1].view(np.int64)
    return torch.from_numpy(activations.reshape(len(labels), -1)), torch.from_numpy(labels)


def as_arrays(value: tuple[torch.Tensor, torch.Tensor]) -> list[Tensor]:
    return [tensor.numpy() for tensor in value]


class Adapter(tensorex_channel.Adapter):
    def prepare(self, outbox: list[Tensor], inbox: list[Tensor]) -> None:
        super().prepare(outbox, inbox)
        self.value = as_tuple(outbox)

    def collect(self) -> Sequence[Tensor]:
        result, self.result = self.result, None
        return as_arrays(result)
