"""Settings from arguments, `TENSOREX_*` variables and a file, each checked by one parser."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self, TypedDict

from tensorex.errors import InvalidArgumentError
from tensorex.limits import MAX_TCP_CONNECTIONS
from tensorex.net.addresses import parse_host
from tensorex.net.tokens import check_token, find_token
from tensorex.quantities import check_seconds
from tensorex.tls import Tls
from tensorex.transports import parse_transports

_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def setting(default: Any, parse: Callable[[str, Any], Any], **options: Any) -> Any:
    return field(default=default, metadata={"parse": parse}, **options)


def parse_seconds(what: str, value: Any) -> float | None:
    with suppress(ValueError):
        value = float(value) if isinstance(value, str) else value
    return check_seconds(what, value)


def parse_flag(what: str, value: Any) -> bool:
    if str(value).lower() not in _TRUTHS:
        raise InvalidArgumentError(f"{what} must be true or false, not {value!r}")
    return _TRUTHS[str(value).lower()]


def parse_path(what: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InvalidArgumentError(f"{what} must be a path, not {value!r}")
    return Path(os.path.expanduser(value))


def _parse_tcp_connections(what: str, value: Any) -> int:
    with suppress(ValueError):
        if 1 <= (count := int(str(value))) <= MAX_TCP_CONNECTIONS:  # as text, True and 2.5 fail
            return count
    raise InvalidArgumentError(
        f"{what} must be a whole number from 1 to {MAX_TCP_CONNECTIONS}, not {value!r}"
    )


class ClientOptions(TypedDict, total=False):
    token: str | None
    token_file: str | os.PathLike[str] | None
    insecure: bool | None
    transports: Sequence[str] | None
    tcp_connections: int | None
    connect_timeout: float | None
    tls_cert: str | os.PathLike[str] | None
    tls_key: str | os.PathLike[str] | None
    tls_ca: str | os.PathLike[str] | None
    tls_name: str | None
    plaintext_rdma: bool | None


@dataclass(frozen=True)
class ConnectionSettings:
    token: str | None = setting(None, check_token, repr=False)
    token_file: Path | None = setting(None, parse_path)
    insecure: bool = setting(False, parse_flag)
    transports: tuple[str, ...] | None = setting(None, parse_transports)
    tcp_connections: int | None = setting(None, _parse_tcp_connections)
    connect_timeout: float | None = setting(60.0, parse_seconds)
    tls_cert: Path | None = setting(None, parse_path)
    tls_key: Path | None = setting(None, parse_path)
    tls_ca: Path | None = setting(None, parse_path)
    tls_name: str | None = setting(None, parse_host)
    plaintext_rdma: bool = setting(False, parse_flag)

    def __post_init__(self) -> None:
        files = {"tls_cert": self.tls_cert, "tls_key": self.tls_key, "tls_ca": self.tls_ca}
        missing = [f"`{name}`" for name, path in files.items() if path is None]
        if missing and (self.tls_name or len(missing) < len(files)):
            raise InvalidArgumentError(f"TLS also needs {' and '.join(missing)}")

    @classmethod
    def gather(
        cls, arguments: Mapping[str, Any], stored: Mapping[str, Any] | None = None, file: str = ""
    ) -> Self:
        """Arguments win over variables, and those over the file. None means not given."""
        parsers = {each.name: each.metadata["parse"] for each in fields(cls)}
        variables = {name: os.environ.get(f"TENSOREX_{name.upper()}") or None for name in parsers}
        layers: list[tuple[Mapping[str, Any], Callable[[str], str]]] = [
            (stored or {}, lambda name: f"`{name}` in {file!r}"),
            (variables, lambda name: f"TENSOREX_{name.upper()}"),
            (arguments, lambda name: f"`{name}`"),
        ]
        chosen: dict[str, tuple[str, Any]] = {}
        for layer, spell in layers:
            if unknown := next((name for name in layer if name not in parsers), None):
                near = get_close_matches(unknown, parsers, 1)
                hint = f"did you mean `{near[0]}`?" if near else f"there are {', '.join(parsers)}"
                raise InvalidArgumentError(f"{spell(ascii(unknown)[1:-1])} is no setting: {hint}")
            given = {name: (spell(name), v) for name, v in layer.items() if v is not None}
            if "token_file" in given:
                chosen.pop("token", None)
            chosen |= given
        return cls(**{name: parsers[name](*found) for name, found in chosen.items()})

    def find_token(self) -> str | None:
        return None if self.insecure else self.token or find_token(self.token_file)

    def load_tls(self) -> Tls | None:
        if self.tls_cert is None or self.tls_key is None or self.tls_ca is None:
            return None
        return Tls(self.tls_cert, self.tls_key, self.tls_ca, self.tls_name)
