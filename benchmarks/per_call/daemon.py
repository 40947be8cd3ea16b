"""Usage: daemon.py ROOT ARGUMENT...

The `tensorex` command of the tree at ROOT, which ends when its standard input closes. The package
has a helper for this, but it is private, so it need not be the same in both versions.
"""

import os
import runpy
import sys
import threading
from pathlib import Path

from sources import check_imports


def exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=exit_with_parent, daemon=True).start()
    check_imports(Path(sys.argv.pop(1)))
    runpy.run_module("tensorex_server", run_name="__main__")
