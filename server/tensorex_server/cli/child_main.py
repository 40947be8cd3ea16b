"""The `tensorex` command, in a process that ends when its standard input closes.

The parent holds the other end of that pipe, so even a killed parent leaves no daemon.
"""

import os
import sys
import threading

from tensorex_server.cli.main import main


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    main()
