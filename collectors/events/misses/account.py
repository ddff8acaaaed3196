"""Adding one replica's miss causes to its reading, or the reason that they are absent, with the fix."""

from collections.abc import Collection

from ....reports.types import MissCause, Reason
from ...adapter import Reading
from ..counts import UpstreamCounts
from ..run import PublisherRun
from .comparison import Comparison
from .counters import MissCounters
from .group import GroupKey, ReplicaGroup
from .member import Member
from .window import MissWindow

# With fewer sampled stores than this in a group, a cause can be off by more than 2 points.
_FEWEST_SAMPLED_STORES = 1000
# With fewer sampled blocks than this on a device, its duplicates can be off by more than an eighth of it.
_FEWEST_SAMPLED_BLOCKS = 64

_NOT_WHOLE = (
    "A model with a sliding window or with several kinds of layer can miss blocks that are cached, and compute blocks "
    "without announcing them. So its KV events do not show which tokens missed."
)
_UNTIL_KNOWN = "has turned over seven times, since KV events were missed. A reset or a restart of it ends the wait."
_ALL_ARE_NEEDED = (
    "All replicas of a model are compared, so mend the events of those, restart one that is idle, or stop following it."
)
_SEEDS = (
    "Either they have had no prompt in common, or their hashes differ. With vLLM before 0.29, or an xxhash algorithm, "
    "give every replica the same PYTHONHASHSEED."
)
_FEW_BLOCKS = "The duplicate blocks are absent, since too few blocks are sampled: raise --events.max-blocks."
_NO_TOKENS = "changed_prefix is not measured: most of these KV events come without their token ids."


class MissAccount:
    """One replica's counters of misses, and the window that is moving them."""

    def __init__(self, member: Member, comparison: Comparison) -> None:
        self._member = member
        self._comparison = comparison
        self._counters = MissCounters()
        self._window: MissWindow | None = None
        self._can_count = False

    def wants_page(self, run: PublisherRun) -> bool:
        """Whether a window is due to begin. That should not have to wait for a scrape."""
        return self._can_count and self._is_comparable() and not (self._window and self._window.is_sound(run))

    def start_from_zero(self, run: PublisherRun) -> None:
        """The page has shown this run's start."""
        self._window = MissWindow(None, run.tracker.totals) if run.tracker.unbroken else None

    def join(
        self, reading: Reading, counts: UpstreamCounts | None, run: PublisherRun, absence: tuple[Reason, str | None]
    ) -> None:
        """``absence`` is the reason to give if the state of the replica's own ``run`` rules the causes out."""
        member, self._can_count = self._member, False
        group = None if reading.prefix_cache.backend == "none" else self._comparison.group(_group_key(reading))
        if group is not member.group:
            member.group, self._window = group, None
        member.has_served, member.third_party_cache = not counts or counts.queries > 0, reading.third_party_cache
        member.refresh()
        if group is None:  # Prefix caching is off, and the adapter has said so.
            return
        if counts is None:
            reading.absent["miss_causes"] = reading.absent.get("prefix_hits", ("unsupported", None))
        elif not run.tracker.is_one_list or reading.several_pools or (reading.sliding_window and not run.tracker.kind):
            reading.absent["miss_causes"] = ("unsupported", _NOT_WHOLE)
        else:
            self._can_count = True
            self._book(counts, run, group)
            if why := self._why_absent(run, group, absence):
                reading.absent["miss_causes"] = why
            else:
                self._report(reading, run, group)

    def _is_comparable(self) -> bool:
        member = self._member
        return member.knowledge == "known" and member.group is not None and member.group.knowledge == "known"

    def _book(self, counts: UpstreamCounts, run: PublisherRun, group: ReplicaGroup) -> None:
        if self._window and (not self._window.is_sound(run) or "lost" in (self._member.knowledge, group.knowledge)):
            self._window = None
        if not self._is_comparable():
            if not counts.queries and not self._window:  # Its first requests may well come before its next page.
                self.start_from_zero(run)
        elif self._window is None:
            if not counts.queries:
                self.start_from_zero(run)
            if self._window is None and run.agreement.in_step:
                self._window = MissWindow(counts, run.tracker.totals)
        elif not run.agreement.events_lag:
            self._window.book(counts, run, self._counters)
            if self._window.is_long(run) and run.agreement.in_step:
                self._window = self._window.successor()

    def _why_absent(
        self, run: PublisherRun, group: ReplicaGroup, absence: tuple[Reason, str | None]
    ) -> tuple[Reason, str | None] | None:
        if run.state == "silent":
            return absence
        if (weight := group.index.sample.weight) > 1 and group.sampled_stores < _FEWEST_SAMPLED_STORES:
            too_few = f"Only 1 block in {weight:,} is tracked, and too few of those have been stored so far."
            return "incomplete", f"{too_few} Wait, or raise --events.max-blocks."
        if self._counters.queries or (self._window and self._is_comparable()):
            return None
        if self._member.knowledge == "awaited":
            return absence
        return "incomplete", f"The causes begin once {self._awaited(group)}"

    def _awaited(self, group: ReplicaGroup) -> str:
        if self._member.knowledge == "lost":
            return f"the cache {_UNTIL_KNOWN}"
        if self._member.knowledge == "awaited" or group.knowledge == "known":
            return "kvgauge has caught up with the KV events."
        if group.knowledge == "lost":
            return f"the cache of {_names([each for each in group.unknown if each.knowledge == 'lost'])} {_UNTIL_KNOWN}"
        return f"the KV events of {_names(group.unknown)} have arrived. {_ALL_ARE_NEEDED}"

    def _report(self, reading: Reading, run: PublisherRun, group: ReplicaGroup) -> None:
        member, warnings = self._member, reading.warnings
        # A cause that has counted keeps its series, or its tokens would read as hits.
        causes: set[MissCause] = {"evicted", "cleared", "first_seen", *+self._counters.tokens}
        strangers = [each for family in group.strangers_to(member) for each in family.members]
        can_match = len(member.family.members) > 1 or not strangers
        has_peers = len(group.members) > 1
        if can_match and has_peers:
            causes.add("other_replica")
        if self._comparison.change_finder:
            if member.lacks_tokens:
                warnings.append(_NO_TOKENS)
            else:
                causes.add("changed_prefix")
        reading.misses = self._counters.report(causes)
        if can_match and has_peers and self._is_comparable() and not self._comparison.outdated:
            weight, device = group.index.sample.weight, run.tracker.device
            if weight > 1 and device.size < _FEWEST_SAMPLED_BLOCKS * weight:
                warnings.append(_FEW_BLOCKS)
            else:
                reading.misses.duplicate_blocks = min(weight * member.sampled_duplicates, device.contents.seen)

        effect = "leave out" if "other_replica" in causes else "are absent for"
        compared = f"The other_replica misses and the duplicate blocks {effect}"
        if strangers:
            warnings.append(f"{compared} {_names(strangers)}, with which no block hash is shared. {_SEEDS}")
        for other in self._comparison.others_of_model(group):
            warnings.append(f"{compared} {_names(other.members)}: {_difference(group.key, other.key)}")
        if not (self._window and self._is_comparable()):
            warnings.append(f"The miss causes stand still until {self._awaited(group)}")
        elif group.unknown:
            warnings.append(f"The miss causes leave out what {_names(group.unknown)} may hold, which is not known.")


def _group_key(reading: Reading) -> GroupKey:
    return GroupKey(reading.model, reading.backend, reading.block_tokens, reading.hash_algorithm)


def _names(members: Collection[Member]) -> str:
    first = sorted({member.name for member in members})[:3]
    named = sum(member.name in first for member in members)
    return ", ".join(first) + (f" and {len(members) - named:,} more" if len(members) > named else "")


def _difference(own: GroupKey, other: GroupKey) -> str:
    if own.backend != other.backend:
        return f"{other.backend} and {own.backend} hash blocks differently."
    if own.block_tokens != other.block_tokens:
        sizes = f"its blocks have {other.block_tokens} tokens, and these {own.block_tokens}"
        return f"{sizes}. Give every replica the same --block-size, or in SGLang --page-size."
    algorithms = f"it hashes with {other.hash_algorithm}, and this one with {own.hash_algorithm}"
    return f"{algorithms}. Give every replica the same --prefix-caching-hash-algo."
