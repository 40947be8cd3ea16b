"""A file that is replaced whole or not at all."""

from __future__ import annotations

import os
import stat
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError

from tensorex.errors import InvalidArgumentError
from tensorex_client.cli.files.flattening import Tensors, flatten, is_tree
from tensorex_client.cli.files.formats import cause_of, format_of
from tensorex_client.cli.files.meter import Meter


class OutputFile:
    def __init__(self, path: Path, meter: Meter) -> None:
        """Refuses a path that could not be written, before anything is received."""
        self._format, self._meter, self._label = format_of(path), meter, repr(str(path))
        try:
            self._path = Path(os.path.realpath(path))  # so that a symbolic link is kept
            self._check_replaceable()
            self._scratch().cleanup()
            _sync(self._path.parent)
        except OSError as error:
            raise InvalidArgumentError(f"cannot write {self._label}: {cause_of(error)}") from None

    async def save(self, value: Any, name: str) -> Tensors:
        """Nothing is awaited after the rename, so a cancelled call leaves the old file."""
        try:
            if is_tree(value) and not self._format.holds_trees:
                raise ValueError(
                    f"it holds one array, not a {type(value).__name__}: use .npz or .safetensors"
                )
            tensors = flatten(value, name)
            with self._scratch() as folder:
                draft = Path(folder, "draft")
                await self._meter.run(partial(self._write, draft, tensors))
                draft.replace(self._path)
            _sync(self._path.parent)
        except (OSError, SafetensorError, ValueError) as error:
            raise InvalidArgumentError(
                f"cannot write {self._label}, so the value was not taken: {cause_of(error)}"
            ) from None
        return tensors

    def _check_replaceable(self) -> None:
        try:
            mode = self._path.stat().st_mode
        except FileNotFoundError:
            return
        if not stat.S_ISREG(mode):
            raise OSError("it is not a regular file")
        if not os.access(self._path, os.W_OK):
            raise OSError("it is read-only")

    def _scratch(self) -> TemporaryDirectory[str]:
        """A folder, because safetensors makes a temporary file of its own beside the draft."""
        return TemporaryDirectory(prefix=".tensorex-", dir=self._path.parent)

    def _write(self, draft: Path, tensors: Tensors) -> None:
        draft.touch()  # to learn the mode that a new file gets
        mode = (self._path if self._path.exists() else draft).stat().st_mode
        self._format.write(draft, tensors, self._meter)
        self._meter.begin("flushing to disk")
        draft.chmod(stat.S_IMODE(mode))
        _sync(draft)


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
