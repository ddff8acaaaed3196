"""What every kind of discovery gives: a list of engines that changes, and its own state."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from yarl import URL

log = logging.getLogger("kvgauge.discovery")


@dataclass(frozen=True)
class ListedEngine:
    """One engine to follow. If any field changes, it is another engine, and nothing of the earlier one is kept."""

    source: str
    url: URL
    events: str | None = None
    events_replay: str | None = None
    uid: str | None = None


class Discovery(ABC):
    """One place that lists engines. While it has a ``problem``, its ``engines`` are the last that were known.

    ``unusable`` has a sentence for each entry that cannot be followed.
    """

    def __init__(self, mechanism: str, place: str) -> None:
        self.mechanism = mechanism
        self.place = place
        self.engines: Sequence[ListedEngine] | None = None
        self.unusable: Sequence[str] = ()
        self.problem: str | None = None
        self.on_change: Callable[[], None] = lambda: None

    @abstractmethod
    async def run(self) -> None:
        """Keep the list up to date, until cancelled."""

    def _listed(self, engines: Sequence[ListedEngine], unusable: Sequence[str] = ()) -> None:
        if self.problem:
            log.info("discovery in %s works again", self.place)
        self.problem = None
        if (engines, unusable) != (self.engines, self.unusable):
            self.engines, self.unusable = engines, unusable
            self.on_change()

    def _failed(self, cause: str) -> None:
        kept = "No engine has been found there yet" if self.engines is None else "The last targets are kept"
        problem = f"Discovery in {self.place} is failing: {cause.rstrip('.')}. {kept}."
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem
