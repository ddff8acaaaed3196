"""All the replicas whose KV events one process follows, and the one budget of memory that they share."""

from collections.abc import Iterator

from .replica import Replica


class Fleet:
    """The replicas of every upstream. ``max_blocks`` is the most blocks that are tracked for all of them together."""

    def __init__(self, max_blocks: int, inspect_tokens: bool = False) -> None:
        self._max_blocks = max_blocks
        self._replicas: list[Replica] = []

    def add(self, source: str) -> Replica:
        """Begin to follow one rank of the upstream ``source``."""
        self._replicas.append(Replica(self._max_blocks))
        self._share_budget()
        return self._replicas[-1]

    def remove(self, replica: Replica) -> None:
        """A replica has left for good, and its cache with it."""
        self._replicas.remove(replica)
        self._share_budget()

    def page_failed(self, replica: Replica) -> None:
        """A replica's page could not be read."""

    def upkeep(self) -> Iterator[None]:
        """Do the work that no batch of events would start. Call it about once a second, never during a batch."""
        yield

    def _share_budget(self) -> None:
        for replica in self._replicas:
            replica.run.tracker.max_blocks = max(self._max_blocks // len(self._replicas), 1)
