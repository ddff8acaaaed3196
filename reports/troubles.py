"""Logging a trouble that repeats at every report, without flooding the engine's log."""

import logging
import re
import time
from collections.abc import Sequence

QUIET_SECONDS = 60.0


class Troubles:
    """Each cause is logged when it begins. One that comes and goes is logged once a minute at most."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._ongoing: set[object] = set()
        self._quiet_until: dict[object, float] = {}

    def warn(self, cause: object, message: str, *arguments: object) -> None:
        now = time.monotonic()
        if cause not in self._ongoing and now >= self._quiet_until.get(cause, now):
            self._ongoing.add(cause)
            self._quiet_until[cause] = now + QUIET_SECONDS
            self._log.warning(message, *arguments)

    def end(self) -> bool:
        """All is well again. Returns whether the log last said otherwise."""
        ongoing, self._ongoing = self._ongoing, set()
        return bool(ongoing)

    def left_out(self, warnings: Sequence[str]) -> None:
        """One report's warnings from the decoder. The same field of another layer is the same cause."""
        if not warnings:
            self.end()
        for warning in warnings[:5]:
            self.warn(re.sub(r"\d+", "", warning.partition(": ")[0]), "part of a report is left out: %s", warning)
