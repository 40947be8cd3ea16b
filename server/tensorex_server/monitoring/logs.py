"""The daemon's log: one line on standard error for each record, as text or as JSON."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime

from tensorex.quoting import printable

FORMATS = ("text", "json")
LEVELS = ("debug", "info", "warning", "error", "critical")


class _Text(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))  # a traceback too, as it may quote a user


class _Json(logging.Formatter):
    def __init__(self, worker: str) -> None:
        super().__init__()
        self._worker = worker

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "worker": self._worker,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure_logging(log_format: str, level: str, worker: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(worker) if log_format == "json" else _Text())
    own = logging.getLogger("tensorex")
    own.setLevel(level.upper())
    # Other libraries' debugging would drown ours.
    logging.basicConfig(level=max(own.level, logging.INFO), handlers=[handler])
    logging.captureWarnings(True)
