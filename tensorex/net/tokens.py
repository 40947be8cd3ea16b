"""The token that both ends must know."""

from __future__ import annotations

import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from tensorex.errors import FailedPreconditionError, InvalidArgumentError

_TOKEN = re.compile(r"[!-~]{1,1024}")  # what gRPC metadata can carry


def default_token_file() -> Path:
    try:
        folder = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    except RuntimeError:
        raise FailedPreconditionError(
            "this user has no home directory to keep a token in: set `token` or `token_file`"
        ) from None
    return Path(folder) / "tensorex" / "token"


def find_token(token_file: Path | None) -> str:
    """The token in the given file, else this user's own, which is made on first use."""
    path = token_file or default_token_file()
    try:
        if token_file is None:
            _ensure_private(path)
        return check_token(f"the token in {str(path)!r}", path.read_text("utf-8-sig").strip())
    except (OSError, UnicodeError) as error:
        raise FailedPreconditionError(
            f"cannot use the token file {str(path)!r}: {error}; set `token` or `token_file`"
        ) from error


def authorization(token: str) -> tuple[str, str]:
    return ("authorization", f"Bearer {token}")


def check_token(what: str, token: object) -> str:
    if not isinstance(token, str) or not _TOKEN.fullmatch(token):
        raise InvalidArgumentError(f"{what} must be 1 to 1024 ASCII characters, with no spaces")
    return token


def _ensure_private(path: Path) -> None:
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_urlsafe(32), file=draft, flush=True)
            # Of several processes that start at once, one wins and none sees half a file.
            with suppress(FileExistsError):
                os.link(draft.name, path)
    if path.stat().st_mode & 0o077:
        raise FailedPreconditionError(
            f"other users can read the token file: run `chmod 600` on {str(path)!r}"
        )
