"""The running totals of an unbroken series of events. A window measures how far they have moved."""

from collections import Counter
from dataclasses import dataclass, field

from ....forecast.evictions import SCALES
from ....reports.types import MissCause


@dataclass(slots=True)
class CauseTotals:
    """The tokens that came to the device, by the cause that they would have as misses."""

    stored: Counter[MissCause] = field(default_factory=Counter)
    below: Counter[MissCause] = field(default_factory=Counter)  # Those of them that a lower tier held.
    positions: Counter[int] = field(default_factory=Counter)  # How many prompts changed at each position.
    # How many more tokens were stored than the sample stands for. It is chance, and shared by all the causes.
    missed_by_sample: int = 0
    blind_tokens: int = 0  # Those stored while other replicas' events were awaited.
    uncompared: int = 0  # The stores that could not be compared with the other replicas at all.


def _by_band() -> list[int]:
    return [0] * len(SCALES)


@dataclass(slots=True)
class EventTotals:
    """What an unbroken series of events has shown. Each list has a figure for each band of ``EvictedBlocks``."""

    stored_tokens: int = 0
    # The tokens that came back to the device after they had been evicted from it.
    returned_tokens: list[int] = field(default_factory=_by_band)
    # The tokens that came to the device while a lower tier held them: all of them, and those that had been evicted.
    below_tokens: int = 0
    returned_below_tokens: list[int] = field(default_factory=_by_band)
    # After a gap, the returned tokens that the host was seen to evict too, and so were surely computed.
    returned_past_host_tokens: list[int] = field(default_factory=_by_band)
    # The host's entries that the device computed again after the host had evicted them.
    host_returns: list[int] = field(default_factory=_by_band)
    causes: CauseTotals = field(default_factory=CauseTotals)
