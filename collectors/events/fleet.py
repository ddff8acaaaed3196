"""All the replicas whose KV events one process follows, and the one budget of memory that they share."""

from collections.abc import Iterator

from .misses.comparison import Comparison
from .replica import Replica

# A replica's sockets and page take as much memory as this many blocks. In a large fleet, the budget pays for that.
_BLOCKS_A_REPLICA, _UNCHARGED_REPLICAS = 1000, 16


class Fleet:
    """The replicas of every upstream. ``max_blocks`` is the most blocks that are tracked for all of them together."""

    def __init__(self, max_blocks: int, inspect_tokens: bool = False) -> None:
        self._max_blocks = max_blocks
        self._comparison = Comparison(max_blocks, inspect_tokens)
        self._replicas: list[Replica] = []

    def add(self, source: str) -> Replica:
        """Begin to follow one rank of the upstream ``source``."""
        share = max(self._max_blocks // (len(self._replicas) + 1), 1)
        self._replicas.append(Replica(source, share, self._comparison))
        return self._replicas[-1]

    def remove(self, replica: Replica) -> None:
        """A replica has left for good, and its cache with it."""
        self._replicas.remove(replica)
        replica.member.group = None
        replica.member.refresh()

    def page_failed(self, replica: Replica) -> None:
        """A replica's page could not be read. If its publisher is gone too, it has stopped and holds nothing."""
        if not replica.connected:
            replica.member.refresh(is_running=False)

    def upkeep(self) -> Iterator[None]:
        """Do the work that no batch of events would start. Call it about once a second, never during a batch."""
        self._share_budget()
        self._comparison.keep_only({replica.member.group for replica in self._replicas})
        yield from self._comparison.update_indexes()
        for replica in list(self._replicas):
            yield from replica.run.tracker.keep_to_the_limit()
            yield

    def _share_budget(self) -> None:
        """Share it by size, so that all replicas keep about the same share of their blocks."""
        trackers = [replica.run.tracker for replica in self._replicas]
        # Until its page has been read, a replica is taken to be of the usual size.
        needs = [tracker.blocks_needed if tracker.device.capacity else 0 for tracker in trackers]
        usual = sum(needs) // sum(map(bool, needs)) if any(needs) else 1
        all_needs = sum(need or usual for need in needs)
        charge = min(_BLOCKS_A_REPLICA * max(len(trackers) - _UNCHARGED_REPLICAS, 0), self._max_blocks // 2)
        for tracker, need in zip(trackers, needs, strict=True):
            tracker.max_blocks = max((self._max_blocks - charge) * (need or usual) // all_needs, 1)
