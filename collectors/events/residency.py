"""Each tier's residency and counters, from a run's tracker, or the reason that there is none."""

from collections.abc import Mapping

from ...reports.tiers import TIERS, Tier
from ..adapter import Reading
from .tracking.medium import Medium
from .tracking.tier_counters import TierCounters
from .tracking.tracker import Tracker

# With fewer sampled blocks than this on the device, the forecast can be off by more than 1.5 points.
_SMALLEST_GOOD_SAMPLE = 2000


def tier_counters(tracker: Tracker, earlier: Mapping[Tier, TierCounters]) -> dict[Tier, TierCounters]:
    """Each tier's counters over this run and the ``earlier`` ones, in blocks of the device's size."""
    totals: dict[Tier, TierCounters] = {}
    for tier, counters in earlier.items():
        totals.setdefault(tier, TierCounters()).add(counters)
    for medium in tracker.media:
        if medium.tier and (blocks := tracker.blocks_in_entry(medium)):
            totals.setdefault(medium.tier, TierCounters()).add(medium.counters, blocks)
    return totals


def add_residency(reading: Reading, tracker: Tracker) -> None:
    """Add what each tier holds to ``reading``, and a warning for each tier that is left out or only estimated."""
    for tier in TIERS:
        media = [medium for medium in tracker.media if medium.tier == tier]
        # Others write to a remote tier too, so one upstream's events cannot tell what it holds.
        if media and tier != "remote" and (warning := _add_tier(reading, tracker, tier, media)):
            reading.warnings.append(warning)
    if (weight := tracker.sample.weight) > 1 and tracker.device.size < _SMALLEST_GOOD_SAMPLE * weight:
        reading.warnings.append(
            f"Only 1 block in {weight:,} is tracked, which makes the forecast rough. Raise --events.max-blocks."
        )


def _add_tier(reading: Reading, tracker: Tracker, tier: Tier, media: list[Medium]) -> str | None:
    report, device, first = reading.tier(tier), tracker.device, media[0]
    if any(medium.hides_removals(reading.third_party_cache) for medium in media):
        return f"The {tier} tier's blocks are absent: it has announced stores but no removal, as some connectors do."
    if not all(map(tracker.blocks_in_entry, media)):
        return f"The {tier} tier's blocks are absent: its events do not say how many tokens each of them stands for."

    # An idle SGLang says how many blocks there should be.
    if first.capacity and report.resident_ratio and report.pinned_ratio == 0:
        first.confirmed |= first.contents.seen == round(report.resident_ratio * first.capacity)
    # A sliding window gives up blocks without an event, so such a cache evicts while it seems to have room.
    evicts_only_when_full = tier != "device" or tracker.is_one_list
    entries, blocks, exact = 0, 0.0, True
    for medium in media:
        blocks_in_entry = tracker.blocks_in_entry(medium) or 1
        occupancy = medium.occupancy(evicts_only_when_full, round(device.size / blocks_in_entry))
        if occupancy is None:
            return f"The {tier} tier's blocks are absent until it has turned over, because KV events were missed."
        entries, blocks = entries + occupancy.entries, blocks + occupancy.entries * blocks_in_entry
        exact &= occupancy.exact
    capacity = first.capacity
    # A count from a sample can overshoot the capacity, and an estimate the resident share on SGLang's page.
    if capacity and (tracker.sample.weight > 1 or not exact):
        most = capacity if exact or not report.resident_ratio else round(report.resident_ratio * capacity)
        if entries > most:
            entries, blocks = most, blocks * most / entries
    setattr(reading.residency, f"{tier}_blocks", round(blocks))

    if not capacity and tier == "host" and tracker.stated_tiers.own_host_tier:
        if not exact or first.contents.removed < first.size:
            return "The host tier's size and fill are absent: its page does not state them, as vLLM does from 0.34."
        capacity, report.capacity_tokens = first.size, first.size * first.entry_tokens or None
    if not entries and report.resident_ratio:  # The page's gauges can be left from before a flush.
        report.resident_ratio = None if reading.schedule.active_seqs else 0.0
    elif report.resident_ratio is None and capacity and entries <= capacity:
        # A running request's last block has no hash yet, and so no event.
        report.resident_ratio = max(entries / capacity, report.pinned_ratio or 0)
    return None if exact else f"The {tier} tier's blocks are an estimate: some date from before a gap in events."
