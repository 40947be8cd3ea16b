"""A request whose one value is made when it is asked for, and is in no queue."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import TypeAlias

from tensorex.errors import LeaseLostError, TensorexError
from tensorex.keys import Key, queue_of
from tensorex.net.endpoint import Endpoint
from tensorex.transfer.leases import Lease
from tensorex.transfer.requests import ONCE, Request
from tensorex.v1 import worker_pb2 as pb
from tensorex.values.payloads import Payload

# What it puts on the stack is kept until the lease ends.
Answer: TypeAlias = Callable[[ExitStack], Awaitable[Payload]]


class AnswerFeed(Request):
    def __init__(self, endpoint: Endpoint, key: Key, answer: Answer) -> None:
        super().__init__(key, None, queue_of(key, None), ONCE)
        self._endpoint, self._answer, self._held = endpoint, answer, ExitStack()

    def start(self) -> None:
        self._task = self._endpoint.tasks.spawn(self._run())

    async def _run(self) -> None:
        try:
            with ExitStack() as held:
                payload = await self._answer(held)
                self._held = held.pop_all()
        except Exception as error:
            self.fail(error if isinstance(error, TensorexError) else TensorexError(repr(error)))
            raise
        delivery = Lease()
        delivery.payload, delivery.descriptor, delivery.scalars = (
            payload,
            payload.descriptor,
            payload.scalars,
        )
        # No table gives out so low a number, so a late acknowledgement of it consumes nothing.
        delivery.sequence, delivery.allocator = 1, self._endpoint.allocator
        delivery.source, delivery.incarnation = self._endpoint.worker, self._endpoint.incarnation
        self._arrive(delivery)

    def consume(self, delivery: Lease) -> None:
        self.arrived.clear()
        delivery.payload = delivery.on_lost = None
        self.close()

    def renew(self) -> None:
        if not self.closed:
            self._stop(pb.PARTING_RETURNS)
            self.start()

    def _stop(self, parting: pb.Parting) -> None:
        self._void(LeaseLostError("the lease has ended"))
        if self._task is not asyncio.current_task():
            self._task.cancel()
        self._held.close()
