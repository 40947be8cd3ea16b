"""Runs the host programs that the build needs."""

import os
import shlex
import subprocess
from pathlib import Path

from .errors import LabError

_TIMEOUT = 1200.0


def run_tool(
    *argv: str | Path, cwd: Path | None = None, stdin: str = "", check: bool = True
) -> str:
    """Return the program's standard output. It stays quiet unless it fails."""
    words = [str(word) for word in argv]
    env = {
        **os.environ,
        "DEBIAN_FRONTEND": "noninteractive",
        "LC_ALL": "C",  # The output is parsed.
        "PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin",
    }
    try:
        result = subprocess.run(
            words,
            cwd=cwd,
            env=env,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LabError(f"cannot run {words[0]}: {error}") from error
    if check and result.returncode != 0:
        raise LabError(f"{shlex.join(words)} failed:\n{result.stderr.strip()}")
    return result.stdout
