"""This process's one way to CUDA, loaded when a GPU is first wanted."""

from __future__ import annotations

import atexit
import logging
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

from tensorex.errors import InvalidArgumentError, TensorexError
from tensorex.memory.gpu.cuda import Cuda
from tensorex.threads import Threads, waiters

log = logging.getLogger("tensorex")
EXIT_SECONDS = 5.0
_DEVICE = re.compile(r"(?:cuda|gpu)(?::([0-9]{1,4}))?|<CUDA Device ([0-9]{1,4})>")

_cuda: Cuda | None = None
_loading = threading.Lock()
_idle_streams: dict[int, list[Any]] = defaultdict(list)
# Frees wait for the whole device, so they have a thread of their own, and keep their order.
chores = Threads("tensorex-gpu", 1)


def is_installed() -> bool:
    return _cuda is not None or find_spec("cupy") is not None


def cuda() -> Cuda:
    global _cuda
    if _cuda is None:
        with _loading:
            _cuda = _cuda or Cuda()
    return _cuda


async def load(gpus: Iterable[int] = ()) -> Cuda:
    """CUDA, loaded off the event loop, once these GPUs are known to exist."""
    loaded = _cuda or await waiters.run(cuda)
    for gpu in gpus:
        if gpu >= len(loaded.uuids):
            raise InvalidArgumentError(
                f"there is no cuda:{gpu}, as this process sees {len(loaded.uuids)} GPUs: name "
                "another device, or check CUDA_VISIBLE_DEVICES"
            )
    return loaded


async def find(uuid: bytes) -> int | None:
    """This process's index for a GPU, if it can use that one."""
    try:
        uuids = (await load()).uuids if uuid and is_installed() else []
    except TensorexError:
        return None
    return uuids.index(uuid) if uuid in uuids else None


def parse_device(device: Any) -> int | None:
    """A GPU's index, or None for the host. Frameworks' device objects print in these forms."""
    text = str(device)
    if text in ("cpu", "cpu:0") or getattr(device, "platform", None) == "cpu":
        return None
    if match := _DEVICE.fullmatch(text):
        return int(match[1] or match[2] or 0)
    raise InvalidArgumentError(f"device must be 'cpu' or like 'cuda:0', not {device!r}")


@contextmanager
def own_stream(gpu: int) -> Iterator[Any]:
    """A stream that nothing else uses, and that is idle again when the block ends. Blocks."""
    try:
        stream = _idle_streams[gpu].pop()
    except IndexError:
        stream = cuda().new_stream(gpu)
    try:
        yield stream
    finally:
        cuda().synchronize(gpu, stream)
        _idle_streams[gpu].append(stream)


def release_later(release: Callable[..., None], *arguments: object) -> None:
    """Safe in a finaliser."""
    chores.post(partial(_release, release, arguments))


def _release(release: Callable[..., None], arguments: tuple[object, ...]) -> None:
    _finish_chores_at_exit()
    try:
        release(*arguments)
    except TensorexError as error:
        log.warning("GPU memory could not be released: %s", error)


@cache
def _finish_chores_at_exit() -> None:
    """A thread that is inside CUDA while the process exits can crash it."""

    def finish() -> None:
        finished = threading.Event()
        chores.post(finished.set)
        finished.wait(EXIT_SECONDS)

    atexit.register(finish)
