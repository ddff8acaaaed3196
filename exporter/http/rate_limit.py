"""The web config's ``rate_limit``: one bucket of tokens for all clients."""

import time
from typing import NamedTuple


class RateLimit(NamedTuple):
    """One request every ``interval`` seconds, and up to ``burst`` of them at once."""

    interval: float
    burst: int


class TokenBucket:
    """Counts requests against a limit, which may change from one request to the next. It begins full."""

    def __init__(self) -> None:
        self._taken = 0.0
        self._counted_at = time.monotonic()

    def take(self, limit: RateLimit) -> float:
        """Take a token and return 0, or return the seconds until there is one."""
        now = time.monotonic()
        self._taken = max(min(self._taken, limit.burst) - (now - self._counted_at) / limit.interval, 0)
        self._counted_at = now
        if (lacking := self._taken + 1 - limit.burst) > 0:
            return lacking * limit.interval
        self._taken += 1
        return 0
