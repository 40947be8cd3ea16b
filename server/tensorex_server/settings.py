"""A worker's settings."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tensorex.errors import InvalidArgumentError
from tensorex.names import DeviceName, WorkerName
from tensorex.net.addresses import Address, parse_peer
from tensorex.net.settings import (
    ClientOptions,
    ConnectionSettings,
    parse_flag,
    parse_path,
    parse_seconds,
    setting,
)
from tensorex.quantities import GIB, parse_size
from tensorex_server.monitoring import logs

Peers = tuple[tuple[WorkerName, Address], ...]


class WorkerOptions(ClientOptions, total=False):
    listen: str | None
    advertise: str | None
    data_port: int | None
    peers: Mapping[str, str] | None
    memory: int | str | None
    device_memory: int | str | None
    linger: float | None
    metrics: str | None
    tensorflow: bool | None
    config: str | os.PathLike[str] | None


def _parse_name(what: str, name: Any) -> DeviceName:
    try:
        return DeviceName.parse(name)
    except InvalidArgumentError as error:
        raise error.reworded(f"{what}: {error}") from None


def _parse_peers(what: str, peers: Any) -> Peers:
    """A mapping, or NAME=ADDRESS items in a list or joined by commas."""
    items = peers.split(",") if isinstance(peers, str) else peers
    if isinstance(items, Mapping):
        pairs = list(items.items())
    elif isinstance(items, list | tuple) and all(isinstance(i, str) and "=" in i for i in items):
        pairs = [tuple(map(str.strip, item.split("=", 1))) for item in items]
    else:
        raise InvalidArgumentError(f"{what} must give NAME=HOST:PORT for each, not {peers!r}")
    found: dict[WorkerName, Address] = {}
    for name, text in pairs:
        worker = _parse_name(what, name).worker
        address = parse_peer(f"the address of {worker} in {what}", text)
        if str(found.setdefault(worker, address)) != str(address):
            raise InvalidArgumentError(f"{what} gives two addresses for {worker}")
    return tuple(found.items())


def _parse_port(what: str, port: Any) -> int:
    if not str(port).isdecimal() or int(port) > 65535:
        raise InvalidArgumentError(f"{what} must be a port from 0 to 65535, not {port!r}")
    return int(port)


def _parse_memory(what: str, size: Any) -> int:
    if (nbytes := parse_size(what, size)) == 0:
        raise InvalidArgumentError(f"{what} must be more than 0")
    return nbytes


def _parse_choice(choices: tuple[str, ...], what: str, text: Any) -> str:
    if not isinstance(text, str) or text.lower() not in choices:
        raise InvalidArgumentError(f"{what} must be one of {', '.join(choices)}, not {text!r}")
    return text.lower()


@dataclass(frozen=True)
class Settings(ConnectionSettings):
    name: DeviceName | None = setting(None, _parse_name)
    listen: Address = setting(Address("127.0.0.1", 0), partial(Address.parse, any_port=True))
    advertise: Address | None = setting(None, partial(Address.parse, any_port=True))
    data_port: int = setting(0, _parse_port)
    peers: Peers = setting((), _parse_peers)
    memory: int = setting(4 * GIB, _parse_memory)
    device_memory: int = setting(4 * GIB, parse_size)
    linger: float | None = setting(10.0, parse_seconds)
    metrics: Address | None = setting(None, partial(Address.parse, any_port=True))
    # Only the daemon heeds these: a program that embeds a worker sets up its own logging.
    log_format: str = setting("text", partial(_parse_choice, logs.FORMATS))
    log_level: str = setting("info", partial(_parse_choice, logs.LEVELS))
    tensorflow: bool = setting(False, parse_flag)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tensorflow and not self.insecure:
            raise InvalidArgumentError("`tensorflow` needs `insecure`: TensorFlow sends no token")
        if self.tensorflow and self.tls_cert is not None:
            raise InvalidArgumentError("`tensorflow` rules out TLS, which TensorFlow lacks")


def load_settings(arguments: Mapping[str, Any]) -> Settings:
    arguments = dict(arguments)
    config = arguments.pop("config", None) or os.environ.get("TENSOREX_CONFIG")
    if not config:
        return Settings.gather(arguments)
    path = parse_path("`config`", config)
    return Settings.gather(arguments, _read(path), str(path))


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"cannot read the settings in {str(path)!r}: {error}") from error
    for name in ("token_file", "tls_cert", "tls_key", "tls_ca"):
        if isinstance(file := stored.get(name), str):
            stored[name] = path.parent / os.path.expanduser(file)
    return stored
