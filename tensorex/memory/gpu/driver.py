"""This process's one way to CUDA, loaded when a GPU is first wanted."""

from __future__ import annotations

import asyncio
import atexit
import logging
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

from tensorex.concurrency import resolve
from tensorex.errors import InvalidArgumentError, TensorexError
from tensorex.memory.gpu.cuda import Cuda
from tensorex.quoting import quoted
from tensorex.threads import Threads, call_on, waiters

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


def loaded() -> Cuda | None:
    return _cuda


def load_if_imported() -> None:
    """Load CUDA now if the user has CuPy, whose current streams only this thread can tell."""
    if "cupy" in sys.modules and not _loading.locked():
        with suppress(TensorexError):  # `load` reports it
            cuda()


async def load(gpus: Iterable[int] = ()) -> Cuda:
    """CUDA, loaded off the event loop, once these GPUs are known to exist."""
    ready = _cuda or await waiters.run(cuda)
    for gpu in gpus:
        if gpu >= len(ready.uuids):
            raise InvalidArgumentError(
                f"there is no cuda:{gpu}, as this process sees {len(ready.uuids)} GPUs: name "
                "another device, or check CUDA_VISIBLE_DEVICES"
            )
    return ready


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
    raise InvalidArgumentError(f"device must be 'cpu' or like 'cuda:0', not {quoted(device)}")


def has_idle_stream(gpu: int) -> bool:
    """If not, `own_stream` may have to make the GPU's context, which takes long."""
    return bool(_idle_streams[gpu])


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


async def released() -> None:
    """Wait for the releases so far. Cancelling the wait does not cancel them."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[None] = loop.create_future()
    chores.post(partial(call_on, loop, resolve, done, None))
    await done


def _release(release: Callable[..., None], arguments: tuple[object, ...]) -> None:
    try:
        release(*arguments)
    except TensorexError as error:
        log.warning("GPU memory could not be released: %s", error)


@atexit.register
def _finish_chores() -> None:
    """A thread that is inside CUDA while the process exits can crash it."""
    if chores.busy:
        finished = threading.Event()
        chores.post(finished.set)
        finished.wait(EXIT_SECONDS)
