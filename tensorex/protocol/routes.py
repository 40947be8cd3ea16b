"""Where one call's value goes or comes from."""

from __future__ import annotations

from itertools import repeat
from typing import NamedTuple

from tensorex.keys import Key, Step, queue_of
from tensorex.names import ANY_TASK
from tensorex.quoting import quoted

NAMED_WORKERS = 16  # an error counts the rest


class Publication(NamedTuple):
    version: int
    keep: int


class Route:
    """`str` gives the call's subject, for its errors."""

    __slots__ = ("keys", "on_channel", "publication", "slots", "step", "verb")

    def __init__(
        self,
        verb: str,
        keys: list[Key],
        step: Step,
        on_channel: bool = False,
        publication: Publication | None = None,
    ) -> None:
        self.verb, self.keys, self.step = verb, keys, step
        self.on_channel, self.publication = on_channel, publication
        self.slots = list(map(queue_of, keys, repeat(step)))

    @property
    def has_one_receiver(self) -> bool:
        """Whether memory may be handed over, after which it cannot go to any other."""
        return len(self.keys) == 1 and self.slots[0][2].task != ANY_TASK

    def __str__(self) -> str:
        if self.publication is not None:
            return f"publish {quoted(self.keys[0].name)}, version {self.publication.version}"
        sends = self.verb == "send"
        whom = ", ".join(
            str((key.dst if sends else key.src).worker) for key in self.keys[:NAMED_WORKERS]
        )
        if len(self.keys) > NAMED_WORKERS:
            whom += f" and {len(self.keys) - NAMED_WORKERS} more"
        when = "" if self.step is None else f" in step {quoted(self.step)}"
        return f"{self.verb} {quoted(self.keys[0].name)} {'to' if sends else 'from'} {whom}{when}"
