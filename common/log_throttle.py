"""Logging a problem that repeats every second, without flooding the log."""

import logging
import re
import time
from collections.abc import Sequence

QUIET_SECONDS = 60.0


class LogThrottle:
    """Logs each kind of warning once a minute at most."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._quiet_until: dict[object, float] = {}

    def warning(self, kind: object, message: str, *arguments: object) -> bool:
        """Returns whether it was logged."""
        now = time.monotonic()
        if now < self._quiet_until.get(kind, now):
            return False
        self._quiet_until[kind] = now + QUIET_SECONDS
        self._log.warning(message, *arguments)
        return True


class RecurringWarnings:
    """Warnings for an inference process's log. Each cause is logged when it begins, and at most once a minute."""

    def __init__(self, log: logging.Logger) -> None:
        self._throttle = LogThrottle(log)
        self._ongoing: set[object] = set()

    def warn(self, cause: object, message: str, *arguments: object) -> None:
        if cause not in self._ongoing and self._throttle.warning(cause, message, *arguments):
            self._ongoing.add(cause)

    def end(self) -> bool:
        """Note that all is well again. Returns whether a warning had been logged since the last time."""
        ongoing, self._ongoing = self._ongoing, set()
        return bool(ongoing)

    def left_out(self, warnings: Sequence[str]) -> None:
        """Log the decoder's warnings about one report. The same field in another layer counts as the same cause."""
        if not warnings:
            self.end()
        for warning in warnings[:5]:
            self.warn(re.sub(r"\d+", "", warning.partition(": ")[0]), "part of a report is left out: %s", warning)
