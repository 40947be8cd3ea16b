"""What each member did, in a file that outlives its processes."""

import json
import os
import time
from types import SimpleNamespace


class Journal:
    def __init__(self, path, member):
        self._member = member
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(self._fd, b"\n")  # a kill may have cut the last line short

    def note(self, event, stream, **details):
        """One unbuffered write, so that SIGKILL loses nothing. All processes share the clock."""
        record = {"event": event, "stream": stream, "member": self._member, **details}
        os.write(self._fd, json.dumps(record | {"at": time.monotonic()}).encode() + b"\n")


def read(path, event="", offset=0):
    start = f'{{"event": "{event}'
    with path.open() as lines:
        lines.seek(offset)
        for line in lines:
            if line.startswith(start) and line.endswith(("}\n", "}")):
                yield SimpleNamespace(**json.loads(line))
