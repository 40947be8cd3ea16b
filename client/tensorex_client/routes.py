"""Where one call's value goes or comes from."""

from __future__ import annotations

from tensorex.keys import Key, Step, slot_of


class Route:
    """`str` gives the call's subject, for its errors."""

    __slots__ = ("keys", "on_channel", "slots", "step", "verb")

    def __init__(self, verb: str, keys: list[Key], step: Step, on_channel: bool = False) -> None:
        self.verb, self.keys, self.step, self.on_channel = verb, keys, step, on_channel
        self.slots = [slot_of(key, step) for key in keys]

    def __str__(self) -> str:
        sends = self.verb == "send"
        whom = ", ".join(str((key.dst if sends else key.src).worker) for key in self.keys)
        when = "" if self.step is None else f" in step {self.step!r}"
        return f"{self.verb} {self.keys[0].name!r} {'to' if sends else 'from'} {whom}{when}"
