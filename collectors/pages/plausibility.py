"""Withholding figures that cannot be true, for every upstream. Distrust lasts only as long as the evidence does."""

from collections import deque
from typing import NamedTuple

from ..adapter import HitCount, Reading

# Counters are compared over stretches of traffic. One ends when enough tokens have shown them to agree or to disagree.
_STRETCH_TOKENS = 10_000
_TOLERANCE = 0.05
# A prompt that is cancelled in prefill also leaves lookups without prompt tokens, but seldom in stretch after stretch.
_STRETCHES_KEPT, _STRIKES = 8, 3
# The most tokens that are taken to be in prefill at once, where the page does not give the capacity.
_MOST_IN_PREFILL = 2**20
# An idle TensorRT-LLM keeps a few blocks for the padding of its CUDA graphs.
_IDLE_SHARE = 0.01
# Where the page shows no host pool, a smaller floor is not worth losing the figure for.
_SMALL_FLOOR = 0.05

_RECOUNTED = (
    "It counts more lookups than its prompts had tokens. Older releases of vLLM count a request again while it waits "
    "or after a preemption, and its own blocks then read as hits: upgrade it. Hits return once the counters agree."
)
_TOO_MANY_HITS = "It counts more hits than tokens looked up. Hits return once the counters agree."
_NO_COUNTER = "It has had hits, but the page has no counter of them: upgrade it, or let the counter through."
_HAND_OFF = (
    "This decode node counts tokens that a prefill node handed over as hits. Take the hits from the prefill nodes."
)
_STALE_BLOCK_SIZE = "Its block size does not hold for a hybrid model. vLLM states the true capacity from 0.24."
_HOST_BLOCKS = (
    "TensorRT-LLM builds from before June 2026 count the host pool's blocks as used blocks of the device: upgrade it. "
    "The figure returns once an idle server shows that no block is used."
)
_UNCHECKED = (
    "With a host pool, TensorRT-LLM builds from before June 2026 count its blocks in usage and capacity. kvgauge "
    "checks that on an idle server, and this page does not say how many requests are running."
)


class _Totals(NamedTuple):
    """A cache's counters at one moment."""

    queries: int = 0
    hits: int = 0
    prompts: int = 0
    preemptions: int = 0


class Plausibility:
    """Judges the successive readings of one cache. A restart of its engine needs a new one."""

    def __init__(self) -> None:
        self._stretch_start = _Totals()
        self._disagreed: deque[bool] = deque(maxlen=_STRETCHES_KEPT)
        self._distrust: str | None = None
        self._has_hit = False
        self._idle_share: float | None = None

    def judge(self, reading: Reading, count: HitCount | None) -> None:
        """Take the impossible figures out of ``reading``, and put in the hits of ``count`` if they are possible."""
        if _has_stale_block_size(reading):
            reading.tier("device").capacity_tokens = None
            reading.withhold("capacity", _STALE_BLOCK_SIZE)
        if self._counts_host_blocks(reading):
            device = reading.tier("device")
            reading.schedule.cache_usage = device.pinned_ratio = device.capacity_tokens = None
            reading.withhold("usage", _HOST_BLOCKS)
            reading.withhold("capacity", _HOST_BLOCKS)
        self._has_hit |= reading.evidence.has_hit
        count = count and _without_hand_off(reading, count)
        if count and (why := self._why_no_hits(reading, count)):
            reading.withhold("prefix_hits", why)
            count = None
        if count:
            reading.prefix_cache.query_tokens, reading.prefix_cache.hit_tokens = count.queries, count.hits
        lifetime = count.ratio if count else None
        for metric, shown, explanation, is_recent in reading.hit_rate_gauges:
            if not is_recent:
                reading.mislead(metric, shown, lifetime, explanation)
            elif shown == 0 and lifetime != 0:  # The lifetime ratio cannot correct it, but its 0 may mean nothing.
                reading.mislead(metric, shown, None, explanation)

    def _counts_host_blocks(self, reading: Reading) -> bool:
        """Whether the pinned share has a floor, which shows as blocks in use while no request is running."""
        pinned = reading.tier("device").pinned_ratio
        if not reading.evidence.may_count_host_blocks:
            return False
        if pinned is not None:
            self._watch_floor(reading, pinned)
        if self._idle_share is None:
            return reading.evidence.likely_counts_host_blocks
        return self._idle_share > (_IDLE_SHARE if reading.evidence.likely_counts_host_blocks else _SMALL_FLOOR)

    def _watch_floor(self, reading: Reading, pinned: float) -> None:
        schedule = reading.schedule
        if (schedule.active_seqs == 0 and not schedule.waiting_seqs) or pinned <= _IDLE_SHARE:
            self._idle_share = pinned
        elif self._idle_share is not None and pinned < self._idle_share - _IDLE_SHARE:
            self._idle_share = None  # It was no floor after all.
        if schedule.active_seqs is None and self._idle_share is None:
            reading.warnings.append(_UNCHECKED)

    def _why_no_hits(self, reading: Reading, count: HitCount) -> str | None:
        if reading.evidence.hand_off_is_mixed:
            return _HAND_OFF
        if count.presumed and self._has_hit:
            return _NO_COUNTER
        hits, prompts = sum(count.hits.values()), reading.evidence.prompt_tokens
        preemptions = reading.schedule.preemptions or self._stretch_start.preemptions
        self._compare(reading, _Totals(count.queries, hits, count.queries if prompts is None else prompts, preemptions))
        return _TOO_MANY_HITS if hits > count.queries else self._distrust

    def _compare(self, reading: Reading, now: _Totals) -> None:
        grown = _Totals(*(after - before for after, before in zip(now, self._stretch_start, strict=True)))
        too_many_hits, recounted = grown.hits - grown.queries, grown.queries - grown.prompts
        slack = _TOLERANCE * grown.prompts
        # Where lookups are counted once, an excess comes from cancelled prompts, and is believed up to twice over.
        recount_slack = grown.prompts if reading.evidence.counts_lookups_once else slack
        if too_many_hits > max(slack, _STRETCH_TOKENS) + _in_prefill(reading):
            self._distrust = _TOO_MANY_HITS
        elif recounted > max(recount_slack, _STRETCH_TOKENS) + _in_prefill(reading):
            is_plain = _is_plain_recount(reading, grown, has_agreed=not all(self._disagreed))
            self._disagreed.append(True)
            if is_plain or sum(self._disagreed) >= _STRIKES:
                self._distrust = _RECOUNTED
        elif grown.prompts >= _STRETCH_TOKENS and too_many_hits <= slack and recounted <= recount_slack:
            self._disagreed.append(False)
            self._distrust = None
        else:
            return
        self._stretch_start = now


def _is_plain_recount(reading: Reading, grown: _Totals, has_agreed: bool) -> bool:
    """Whether one stretch with too many lookups is enough to distrust the hits, without waiting for others."""
    if grown.hits and grown.preemptions and not reading.evidence.counts_lookups_once:
        return True
    recounted = grown.queries - grown.prompts
    # Cancellations come one at a time, and each is at most a prompt that fills the cache.
    exceeds_a_prompt = recounted > (reading.tier("device").capacity_tokens or _MOST_IN_PREFILL) + _in_prefill(reading)
    if exceeds_a_prompt and recounted > grown.prompts:
        return True
    # Without hits the ratio is 0 either way.
    is_suspect = exceeds_a_prompt or recounted > grown.prompts or reading.schedule.preemptions is None
    return bool(grown.hits) and is_suspect and not has_agreed


def _has_stale_block_size(reading: Reading) -> bool:
    evidence, capacity = reading.evidence, reading.tier("device").capacity_tokens
    if not (evidence.capacity_is_from_blocks and capacity):
        return False
    # A prompt must fit in the cache, unless the model drops what leaves its window.
    mean_prompt = None if reading.sliding_window else evidence.mean_prompt_tokens
    return evidence.is_hybrid or (mean_prompt is not None and mean_prompt > capacity)


def _in_prefill(reading: Reading) -> int:
    """The most tokens that one counter may have and another not yet: some count when prefill begins, others later."""
    if reading.schedule.active_seqs or reading.schedule.waiting_seqs:
        return reading.tier("device").capacity_tokens or _MOST_IN_PREFILL
    return 0


def _without_hand_off(reading: Reading, count: HitCount) -> HitCount:
    """What a prefill node has just computed is no reuse, so it counts as looked up and missed."""
    tier = reading.evidence.hand_off_tier
    if tier is None or not count.hits.get(tier) or reading.evidence.hand_off_is_mixed:
        return count
    reading.warnings.append(f"{count.hits[tier]:,} tokens were handed over by a prefill node, and are not hits here.")
    return count._replace(hits={name: hits for name, hits in count.hits.items() if name != tier} or {"device": 0})
