"""Turning an upstream's successive pages into sources: finding its adapter, and keeping its counters consistent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import asdict

from ..reports import encode
from ..reports.types import Reason
from .adapter import Adapter, HitCount, Reading
from .adapters import ADAPTERS
from .page import Page, PageError, parse_page
from .signals import SIGNALS, decode_report
from .snapshot import Advice, Source

START_TIME = "process_start_time_seconds"
FAMILIES = frozenset({START_TIME, *(name for adapter in ADAPTERS for name in adapter.families)})


class UnknownUpstreamError(PageError):
    """A valid metrics page that no adapter recognises."""


def parse(text: str) -> Page:
    return parse_page(text, FAMILIES)


def detect(page: Page) -> list[Adapter]:
    """The upstream's adapter, and then those of the cache layers that share its page."""
    found = sorted((adapter for adapter in ADAPTERS if adapter.recognises(page)), key=lambda adapter: adapter.companion)
    if not found:
        known = ", ".join(adapter.backend for adapter in ADAPTERS)
        raise UnknownUpstreamError(f"it has no metric of {known}; vLLM has none under --disable-log-stats")
    return [found[0], *(adapter for adapter in found[1:] if adapter.companion)]


def read_page(page: Page, extras: Mapping[str, object]) -> tuple[str, list[Reading]]:
    """The name of the upstream's backend, and a reading for each of its replicas."""
    main, *companions = detect(page)
    readings = main.read(page, **extras)
    uncounted = [reading for reading in readings if not reading.hit_counts]
    if uncounted and page.has_broken_counter():
        for reading in uncounted:
            _invalid_hits(reading, None)
    for reading in readings:
        reading.third_party_cache |= bool(companions)
    for companion in companions:
        # The upstream already counts a companion's hits. Its bytes belong to no one replica, so they go on the first.
        for added in companion.read(page):
            for name, value in asdict(added.residency).items():
                if value is not None:
                    setattr(readings[0].residency, name, value)
            for tier, report in added.tiers.items():
                if report.resident_ratio is not None:
                    readings[0].tier(tier).resident_ratio = report.resident_ratio
    return main.backend, readings


@dataclass
class _Chosen:
    """The pair of counters that gives one replica's hits, and why it cannot be trusted, if it cannot."""

    count: HitCount
    unreliable_because: tuple[Reason, str | None] | None = None


class PageHistory:
    """What one upstream's earlier pages have shown: its restarts, and which of its counters give the hits."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._started: float | None = None
        self._chosen: dict[tuple[str | None, str | None], _Chosen] = {}
        self.restarts = 0

    def sources(
        self,
        page: Page,
        extras: Mapping[str, object],
        now: float | None,
        join: Callable[[str, Reading, int], None] | None = None,
    ) -> list[Source]:
        """The sources on a page. ``join`` may add to each reading, given the backend and the number of restarts."""
        backend, readings = read_page(page, extras)
        self._notice_restart(page.value(START_TIME), readings)
        earlier, self._chosen = self._chosen, {}
        sources = {}
        for reading in readings:
            self._choose_hits(reading, earlier.get((reading.model, reading.dp_rank)))
            if join:
                join(backend, reading, self.restarts)
            source = self._source(reading, backend, now)
            sources[source.report.model, source.report.dp_rank] = source
        return list(sources.values())

    def _notice_restart(self, started: float | None, readings: list[Reading]) -> None:
        restarted = has_start_times = False
        if started is not None and self._started is not None:
            # The kernel's boot time, and so the start time, wobbles a little when the clock is adjusted.
            has_start_times, restarted = True, abs(started - self._started) > 2
        for reading in readings:
            if before := self._chosen.get((reading.model, reading.dp_rank)):
                now = _same_origin(reading, before.count)
                counter_fell = now is not None and now.queries < before.count.queries
                # If the start time is unchanged, missing counters mean that the page was cut short.
                counter_vanished = now is None and not has_start_times
                restarted = restarted or counter_fell or counter_vanished
        self._started = started
        if restarted:
            self.restarts += 1
            self._chosen = {}

    def _choose_hits(self, reading: Reading, before: _Chosen | None) -> None:
        count = _same_origin(reading, before.count) if before else next(iter(reading.hit_counts), None)
        if count is None:
            if before:
                self._chosen[reading.model, reading.dp_rank] = before
                _invalid_hits(reading, "Its counters are missing from this page.")
            return
        chosen = self._chosen[reading.model, reading.dp_rank] = _Chosen(
            count, before.unreliable_because if before else None
        )
        if (why := reading.absent.get("prefix_hits")) and why[0] == "unreliable":
            chosen.unreliable_because = why
        if chosen.unreliable_because:  # The tokens that were miscounted stay in the counters.
            reading.absent["prefix_hits"] = chosen.unreliable_because
        else:
            reading.prefix_cache.query_tokens, reading.prefix_cache.hit_tokens = count.queries, count.hits

    def _source(self, reading: Reading, backend: str, now: float | None) -> Source:
        # Through the wire format, so that a NaN or a share of 1.7 is absent as invalid, exactly as in a pushed report.
        report, problems = decode_report(encode(reading.report(self._name, backend), "msgpack"), "msgpack")
        # An adapter's fix is for its own reason, which an invalid value may have replaced.
        final_reasons = (report.absent or {}).items()
        fixes = {
            signal: fix for signal, (reason, fix) in reading.absent.items() if fix and (signal, reason) in final_reasons
        }
        advice = Advice(fixes, tuple(reading.misleading), (*reading.warnings, *problems))
        return Source(report, now, None, advice, tuple(signal for signal in SIGNALS if signal not in reading.elsewhere))


def _invalid_hits(reading: Reading, why: str | None) -> None:
    """Mark the hits as invalid, unless they are absent because prefix caching is off."""
    reason, _ = reading.absent.get("prefix_hits", (None, None))
    if reason != "disabled":
        reading.absent["prefix_hits"] = ("invalid", why)


def _same_origin(reading: Reading, count: HitCount) -> HitCount | None:
    return next((offered for offered in reading.hit_counts if offered.origin == count.origin), None)
