"""Sound descriptions of values, and ways to damage them."""

import copy
from typing import NamedTuple

import numpy as np
from google.protobuf.message import Message
from hypothesis import strategies as st

import tensorex as tx
from tensorex.memory.allocator import Allocator
from tensorex.v1 import tensor_pb2 as pb
from tensorex.values.packing import Unpacked, take_apart

NUMBERS = [
    0,
    1,
    2,
    3,
    5,
    8,
    64,
    65,
    2**16,
    2**31,
    2**32 - 1,
    2**42,
    2**62,
    2**63 - 1,
    2**64 - 1,
    -1,
]
WORDS = [
    *("", "numpy", "str", "bytes", "pandas", "uint8", "int16", "float64", ">i4", "complex128"),
    *("bool", "bfloat16", "int4", "<M8[s]", "<m8[0s]", "<m8", "T", "<U0", "<U1", "|S0", "|S9"),
    *("<U500000000", "|S9999999999", "O", "object", "|V8", "void", "i4,f4", "(2,)i4", "(,", "a"),
]
SCALARS = [b"", b"n", b"n!", b"b", b"b\1", b"i\0", b"f1", b"f12345678", b"sa", b"s\xff", b"y", b"?"]


class Described(NamedTuple):
    manifest: bytes
    sizes: list[int]
    scalars: bytes
    content: bytes  # the parts, back to back


def ramp(shape, dtype="u1", start=1):
    """No byte of it is above 127."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return ((np.arange(nbytes) + start) % 127).astype("u1").view(dtype).reshape(shape)


def sound_values():
    tied = ramp(3, "i4")
    return [
        ramp((2, 3), "f4"),
        [ramp(5), ramp((2, 2), "f8", 9), ramp((0, 3), "i2"), ramp((), "i2", 50)],
        {"a": tied, "b": (ramp(4, "i2", 20), 1.5, tx.DEAD), 7: [tied, None, "text", {}]},
        {"wide": ramp((40, 250), "f4"), "gapped": ramp((4, 6))[:, ::2], "n": 3, "small": ramp(2)},
        np.array([["a", "bcd"], ["", "ef"]]),
        [np.array([b"xy", b"z"]), np.array(["t"], "T"), "s" * 1100, b"b" * 1100, ramp(3), True],
        {"ids": [*range(40)], "rewards": (0.5,) * 8, "w": ramp(2)},
    ]


def sound_halves():
    """What two publishers hold."""
    whole, shared = ramp((4, 6), "i2"), {"bias": ramp(3, "f4"), "step": 5, "tag": np.array(["v"])}
    return [
        {"w": tx.Shard(whole[:, at : at + 3].copy(), offset=(0, at), global_shape=(4, 6)), **shared}
        for at in (0, 3)
    ]


async def describe(value):
    payload, allocator = take_apart(value, sharded=True), Allocator(0)
    if isinstance(payload, Unpacked):
        payload = await payload.pack(allocator, snapshot=True)
    content = b"".join(region.view() for region in payload.regions)
    allocator.close()
    return Described(
        payload.descriptor.manifest, list(payload.descriptor.sizes), payload.scalars, content
    )


def damage_bytes(data, dice):
    at = dice.randint(0, len(data))
    return data[:at] + dice.randbytes(dice.randint(0, 2)) + data[at + dice.choice([0, 1, 1, 999]) :]


def damage_list(items, dice, other):
    at, how = dice.randrange(len(items) or 1), dice.choice(["set", "set", "drop", "add", "swap"])
    if not items or how == "add":
        items.insert(at, other(0) if not items or dice.random() < 0.5 else items[at])
    elif how == "set":
        items[at] = other(items[at])
    elif how == "drop":
        del items[at]
    else:
        items[at], items[-1] = items[-1], items[at]


def other_number(old, dice):
    return dice.choice([old + 1, old - 1, old * 2, dice.choice(NUMBERS), dice.choice(NUMBERS)])


def damage_message(message, dice):
    """Change one field, at any depth, and leave a message that still parses."""
    field = dice.choice(message.DESCRIPTOR.fields)
    old = getattr(message, field.name)

    def other(value):
        if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
            return dice.choice(WORDS if field.type == field.TYPE_STRING else SCALARS)
        return not value if field.type == field.TYPE_BOOL else other_number(value, dice)

    try:
        if isinstance(old, Message):
            damage_message(old, dice)
        elif field.message_type is not None:
            if old and dice.random() < 0.8:
                damage_message(dice.choice(old), dice)
            elif old and dice.random() < 0.5:
                del old[dice.randrange(len(old))]
            else:
                old.append(copy.deepcopy(dice.choice(old))) if old else old.add()
        elif isinstance(old, bytes):
            setattr(message, field.name, damage_bytes(old, dice))
        elif isinstance(old, int | str):
            setattr(message, field.name, other(old))
        else:
            items = list(old)
            damage_list(items, dice, other)
            old[:] = items
    except ValueError:  # the field's type cannot hold that number
        damage_message(message, dice)
    return message


def damage(sound, dice):
    """One to three changes. The content is cut or stretched to the sizes, as a transport would."""
    manifest, scalars = pb.Manifest.FromString(sound.manifest), pb.Scalars.FromString(sound.scalars)
    sizes, content, raw = list(sound.sizes), sound.content, []
    for _ in range(dice.choice([1, 1, 1, 2, 3])):
        match dice.choice(["manifest"] * 6 + ["scalars", "sizes", "content", "raw"]):
            case "manifest":
                damage_message(manifest, dice)
            case "scalars":
                damage_message(scalars, dice)
            case "sizes":
                damage_list(sizes, dice, lambda size: other_number(size, dice) % 2**64)
            case "content":
                content = damage_bytes(content, dice)
            case "raw":
                raw.append(dice.randrange(2))
    written = [manifest.SerializeToString(), scalars.SerializeToString()]
    for which in raw:
        written[which] = damage_bytes(written[which], dice)
    nbytes = min(sum(sizes), 1 << 20)
    return Described(written[0], sizes, written[1], content[:nbytes].ljust(nbytes, b"\1"))


def damaged_text(*sound):
    """Sound text with a stretch replaced, or any text at all."""
    pieces = st.sampled_from([*":;/*[].-09 \n\0\ud800²٣", "9" * 400, "9" * 5000, "x" * 100_000])
    spliced = st.builds(
        lambda text, at, cut, piece: text[: at % len(text)] + piece + text[at % len(text) + cut :],
        st.sampled_from(sound),
        st.integers(0, 200),
        st.integers(0, 3),
        pieces | st.text(max_size=3),
    )
    return spliced | spliced.map(str.upper) | st.text()
