"""The formats, by suffix, and the one line that a file which cannot be loaded gets."""

from __future__ import annotations

import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tensorex.errors import InvalidArgumentError
from tensorex_client.cli.files.flattening import Tensors
from tensorex_client.cli.files.meter import Meter
from tensorex_client.cli.files.numpy_files import read_npy, read_npz, write_npy, write_npz
from tensorex_client.cli.files.safetensors_files import read_safetensors, write_safetensors


@dataclass(frozen=True)
class Format:
    name: str
    read: Callable[[Path, Meter], NDArray[Any] | Tensors]
    write: Callable[[Path, Tensors, Meter], None]
    holds_trees: bool = True

    def load(self, path: Path, meter: Meter) -> NDArray[Any] | Tensors:
        try:
            if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
                raise OSError("it is not a regular file")
            value = self.read(path, meter)
        except OSError as error:
            raise InvalidArgumentError(f"cannot read {str(path)!r}: {cause_of(error)}") from None
        except Exception as error:  # the parsers and decompressors share no narrower class
            raise InvalidArgumentError(
                f"cannot load {str(path)!r} as {self.name}: {cause_of(error)}"
            ) from None
        if isinstance(value, dict) and not value:
            raise InvalidArgumentError(f"{str(path)!r} holds no tensors")
        return value


FORMATS = {
    ".npy": Format("npy", read_npy, write_npy, holds_trees=False),
    ".npz": Format("npz", read_npz, write_npz),
    ".safetensors": Format("safetensors", read_safetensors, write_safetensors),
}


def format_of(path: Path) -> Format:
    if (suffix := path.suffix.lower()) not in FORMATS:
        raise InvalidArgumentError(f"{str(path)!r} must end in one of {', '.join(FORMATS)}")
    return FORMATS[suffix]


def cause_of(error: Exception) -> str:
    """The first line only: NumPy goes on to advise trusting the file."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return text.partition("\n")[0][:500]
