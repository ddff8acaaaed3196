"""Log lines as logfmt or JSON. Whatever a message holds, it stays on one line."""

import json
import logging
from datetime import UTC, datetime


class _Formatter(logging.Formatter):
    """Formats a record as one line of logfmt or JSON."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.replace("WARNING", "WARN"),
            "logger": record.name,
        }
        quoted = {"msg": record.getMessage()}
        if record.exc_info and record.exc_info[1]:
            quoted["err"] = repr(record.exc_info[1])
            if logging.getLogger("kvgauge").isEnabledFor(logging.DEBUG):
                quoted["trace"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(fields | quoted, ensure_ascii=False)
        fields |= {name: json.dumps(text, ensure_ascii=False) for name, text in quoted.items()}
        return " ".join(f"{name}={text}" for name, text in fields.items())


def configure_logging(level: str, format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("kvgauge").setLevel(level.upper())
