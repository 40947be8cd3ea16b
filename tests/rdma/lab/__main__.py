"""Run a command in a guest that has the Soft-RoCE device rxe0, and exit with its status."""

import argparse
import signal
import subprocess
import sys

from .errors import LabError
from .guest import Guests

# As in timeout(1) and the shell.
_TIMED_OUT = 124
_LAB_FAILED = 125
_SIGNALLED = 128


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.rdma.lab", description=__doc__)
    parser.add_argument("--user", default="root", help="such as nobody (default: %(default)s)")
    parser.add_argument("--timeout", type=float, default=3600, help="default: %(default)s seconds")
    parser.add_argument("--memory-mib", type=int, default=3072, help="default: %(default)s")
    parser.add_argument("--cpus", type=int, default=2, help="default: %(default)s")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="runs in the checkout")
    args = parser.parse_args()
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        parser.error("name a command to run")

    # Unwind on SIGTERM too, so that the temporary folder is removed.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(_SIGNALLED + number))
    try:
        with Guests(memory_mib=args.memory_mib, cpus=args.cpus) as (guest,):
            status = guest.run(command, timeout=args.timeout, user=args.user, echo=True).returncode
    except subprocess.TimeoutExpired as error:
        print(error, file=sys.stderr)
        return _TIMED_OUT
    except LabError as error:
        print(error, file=sys.stderr)
        return _LAB_FAILED
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    return status if status >= 0 else _SIGNALLED - status


if __name__ == "__main__":
    sys.exit(main())
