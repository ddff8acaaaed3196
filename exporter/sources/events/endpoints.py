"""The ZeroMQ endpoints of one publisher of KV events."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Endpoints:
    """Where to receive a publisher's batches, and where to ask for missed ones.

    Attempts to connect come every 0.1 s, and slow down to ``slowest_reconnect`` seconds if that is set.
    """

    live: str
    replay: str | None = None
    bind: bool = False
    slowest_reconnect: float = 0

    def of_rank(self, rank: int) -> "Endpoints":
        """Those of another rank, given rank 0's. Raises ``ValueError`` if they run into the replay socket's."""
        if rank and (live := for_rank(self.live, rank)) == self.replay:
            raise ValueError(f"{live} is the replay socket; keep the two ranges of ports apart")
        return replace(self, live=for_rank(self.live, rank), replay=self.replay and for_rank(self.replay, rank))


def for_rank(endpoint: str, rank: int) -> str:
    if not rank:
        return endpoint
    host, _, port = endpoint.rpartition(":")
    return f"{host}:{int(port) + rank}" if endpoint.startswith("tcp://") else f"{endpoint}_dp{rank}"
