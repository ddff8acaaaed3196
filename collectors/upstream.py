"""From an engine's successive pages to sources: finding the engine, and keeping its counters steady."""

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
    """A sound page, of no engine that has an adapter."""


def parse(text: str) -> Page:
    return parse_page(text, FAMILIES)


def detect(page: Page) -> list[Adapter]:
    """The engine's adapter, and then those of the cache layers that share its page."""
    found = sorted((adapter for adapter in ADAPTERS if adapter.recognises(page)), key=lambda adapter: adapter.companion)
    if not found:
        known = ", ".join(adapter.backend for adapter in ADAPTERS)
        raise UnknownUpstreamError(f"it has no metric of {known}; vLLM has none under --disable-log-stats")
    return [found[0], *(adapter for adapter in found[1:] if adapter.companion)]


def read_page(page: Page, extras: Mapping[str, object]) -> tuple[str, list[Reading]]:
    """The engine's name, and its replicas."""
    engine, *companions = detect(page)
    readings = engine.read(page, **extras)
    uncounted = [reading for reading in readings if not reading.hit_counts]
    if uncounted and page.has_broken_counter():
        for reading in uncounted:
            _invalid_hits(reading, None)
    for companion in companions:
        # The engine counts the companion's hits already. Its bytes are of no one replica, so they go on the first.
        for added in companion.read(page):
            for name, value in asdict(added.residency).items():
                if value is not None:
                    setattr(readings[0].residency, name, value)
            for tier, report in added.tiers.items():
                if report.resident_ratio is not None:
                    readings[0].tier(tier).resident_ratio = report.resident_ratio
    return engine.backend, readings


@dataclass
class _Chosen:
    count: HitCount
    distrust: tuple[Reason, str | None] | None = None


class PageHistory:
    """What one upstream's earlier pages decide: which counters give the hits, and whether those can be trusted."""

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
        """``join`` may add to each reading; it is given the engine's name, and how often that has restarted."""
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
        moved = None if started is None or self._started is None else abs(started - self._started)
        # The kernel's boot time, and so this figure, wobbles when the clock is adjusted.
        restarted = moved is not None and moved > 2
        for reading in readings:
            if before := self._chosen.get((reading.model, reading.dp_rank)):
                now = _same_origin(reading, before.count)
                # Counters that are gone show a restart only where the page has no better sign; else it was cut.
                restarted |= moved is None if now is None else now.queries < before.count.queries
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
        chosen = self._chosen[reading.model, reading.dp_rank] = _Chosen(count, before.distrust if before else None)
        if (why := reading.absent.get("prefix_hits")) and why[0] == "unreliable":
            chosen.distrust = why
        if chosen.distrust:  # The tokens that were miscounted stay in the counters.
            reading.absent["prefix_hits"] = chosen.distrust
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
    """An engine that has prefix caching off keeps that as its reason."""
    reason, _ = reading.absent.get("prefix_hits", (None, None))
    if reason != "disabled":
        reading.absent["prefix_hits"] = ("invalid", why)


def _same_origin(reading: Reading, count: HitCount) -> HitCount | None:
    return next((offered for offered in reading.hit_counts if offered.origin == count.origin), None)
