"""The log format: one JSON object a line, so that no caller's text can forge an entry."""

import logging
from datetime import UTC, datetime
from typing import Any

from pythonjsonlogger.json import JsonFormatter

_FIELDS = "%(asctime)s %(levelname)s %(name)s %(message)s"
_KEYS = {"asctime": "time", "levelname": "level", "name": "logger", "exc_info": "traceback"}


def log_as_json(level: str = "warning") -> None:
    """Send the process's log, and Python's warnings, to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(_FIELDS, rename_fields=_KEYS))
    logging.basicConfig(level=level.upper(), handlers=[handler])
    logging.captureWarnings(True)


class _Formatter(JsonFormatter):
    def formatTime(self, record: logging.LogRecord, datefmt: str | None = None) -> str:  # noqa: N802
        return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")

    def process_log_record(self, log_data: dict[str, Any]) -> dict[str, Any]:
        return log_data | {"level": log_data["level"].lower()}
