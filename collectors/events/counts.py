"""The counters on an upstream's page that its events are set against, and the balance of tokens between the two."""

from typing import NamedTuple

# A preempted request is taken to recompute at most this many times the mean length of a request.
_MAX_RECOMPUTED = 2


class UpstreamCounts(NamedTuple):
    """Counters from the upstream's page. ``reloaded`` is the hit tokens that did not come from the device."""

    queries: int = 0
    hits: int = 0
    reloaded: int = 0
    generated: int = 0
    finished: int = 0
    preemptions: int = 0
    unfinished: int = 0  # The requests that are running or waiting now.

    @property
    def misses(self) -> int:
        return self.queries - self.hits

    def since(self, earlier: "UpstreamCounts") -> "UpstreamCounts":
        return UpstreamCounts(*(max(new - old, 0) for new, old in zip(self, earlier, strict=True)))

    def unexplained_misses(self, stored_tokens: int, block_tokens: int) -> int:
        """By how many tokens the misses exceed what the stores could explain, with a wide margin.

        A missed token is computed and then stored, unless it lies in its request's last, partial block.
        """
        return self.misses - self.finished * block_tokens - 2 * stored_tokens

    def expected_stores(self, more_unfinished: int, block_tokens: int) -> float:
        """The tokens that the device should have stored, given by how many the unfinished requests have grown."""
        # A request's last token has no KV, and on average half a block more is never stored. An unfinished request is
        # allowed a whole block. That keeps figures from running ahead, which a counter could not take back.
        unstored = self.finished * (block_tokens + 1) / 2 + more_unfinished * block_tokens
        return self.misses + self.reloaded + self.generated - unstored

    def recomputed_after_preemption(self, stored_tokens: int, more_unfinished: int, block_tokens: int) -> float:
        """A resumed request stores its own blocks again, which look like evicted ones but were never looked up.

        Events do not mark them, so they are the stores that are left over when all others are accounted for.
        """
        mean_length = (self.queries + self.generated) / max(self.finished, 1)
        left_over = max(stored_tokens - self.expected_stores(more_unfinished, block_tokens), 0)
        return min(left_over, _MAX_RECOMPUTED * mean_length * self.preemptions)
