"""tensorex, embedded: tensors from `empty()`, given. Making and filling them is not timed."""

from time import perf_counter

import numpy as np
from peer import Tensor

from adapters import tensorex_workers
from adapters.tensorex_node import as_value


class Adapter(tensorex_workers.Adapter):
    async def lead(self, rounds: int) -> list[float]:
        _, recv = self.steps()
        times = []
        for _ in range(rounds):
            value = as_value([await self.pooled(tensor) for tensor in self.outbox])
            start = perf_counter()
            await self.node.send("round", value, to=self.other, mode=self.mode)
            self.result = await recv()
            times.append(perf_counter() - start)
            del value  # or the pool could not hand this memory out again
        return times

    async def pooled(self, tensor: Tensor) -> Tensor:
        twin: Tensor = await self.node.empty(tensor.shape, tensor.dtype)
        np.copyto(twin, tensor)
        return twin
