"""Turning an upstream's successive pages into sources: finding its engines, and keeping their counters consistent."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ..reports import encode
from .adapter import EVENTS_FIX, HitCount, Reading
from .adapters import ADAPTERS
from .page import Page, PageError
from .pages.advice import advice_on
from .pages.engines import EnginePage, join_names, split_engines
from .pages.parser import parse_page
from .pages.plausibility import Plausibility
from .pages.readings import invalidate_hits, read_engine
from .signals import SIGNALS, decode_report
from .snapshot import Advice, Source

MAX_CACHES = 1024
START_TIME = "process_start_time_seconds"
FAMILIES = frozenset({START_TIME, *(name for adapter in ADAPTERS for name in adapter.families)})

_EVENTS_NEED_ONE_ENGINE = "It comes from KV events, for which each engine needs an --upstream of its own."

# Adds to a reading, given the number of times that its engine has restarted.
Join = Callable[[Reading, int], None]


class UnknownUpstreamError(PageError):
    """A valid metrics page that no adapter recognises. The message says what it seems to be."""

    def __init__(self, page: Page) -> None:
        super().__init__(advice_on(page.names, [adapter.backend for adapter in ADAPTERS]))


def parse(text: str) -> Page:
    return parse_page(text, FAMILIES)


def detect(page: Page) -> list[EnginePage]:
    """The engines on a page, each with its adapter."""
    if engines := split_engines(page, ADAPTERS):
        return engines
    raise UnknownUpstreamError(page)


class PageHistory:
    """What one upstream's earlier pages have shown about each of its engines."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._engines: dict[tuple[str, str], _EngineHistory] = {}
        self.restarts = 0

    def sources(
        self, engines: Sequence[EnginePage], extras: Mapping[str, object], now: float | None, join: Join | None = None
    ) -> list[Source]:
        """The sources on a page. ``join`` is used only if the page is that of one engine with one model."""
        read = [(engine, read_engine(engine, extras)) for engine in engines]
        if sum(len(readings) for _, readings in read) > MAX_CACHES:
            raise PageError(f"it describes over {MAX_CACHES} caches; ask for fewer engines on one page")
        is_one_engine = len({(engine.name, reading.model) for engine, readings in read for reading in readings}) == 1
        sources: dict[tuple[str | None, str | None], Source] = {}
        for engine, readings in read:
            key = engine.name, engine.adapter.backend
            history = self._engines[key] = self._engines.pop(key, _EngineHistory())
            self.restarts += history.judge(engine.page.value(START_TIME), readings)
            for reading in readings:
                if not is_one_engine:
                    _rule_out_events(reading)
                elif join:
                    join(reading, self.restarts)
                reading.dp_rank = join_names(engine.name, reading.dp_rank)
                if (reading.model, reading.dp_rank) in sources:  # Two kinds of engine, and no label between them.
                    reading.dp_rank = join_names(reading.backend, reading.dp_rank)
                sources[reading.model, reading.dp_rank] = self._source(reading, now)
        # An engine that misses a page keeps its history, until so many others have been seen that it is the oldest.
        for key in list(self._engines)[:-MAX_CACHES]:
            del self._engines[key]
        if not sources:
            raise UnknownUpstreamError(engines[0].page)
        return list(sources.values())

    def _source(self, reading: Reading, now: float | None) -> Source:
        # Through the wire format, so that a NaN or a share of 1.7 is absent as invalid, exactly as in a pushed report.
        report, problems = decode_report(encode(reading.report(self._name), "msgpack"), "msgpack")
        # An adapter's fix is for its own reason, which an invalid value may have replaced.
        final_reasons = (report.absent or {}).items()
        fixes = {
            signal: fix for signal, (reason, fix) in reading.absent.items() if fix and (signal, reason) in final_reasons
        }
        advice = Advice(fixes, tuple(reading.misleading), tuple(reading.warnings), tuple(problems))
        return Source(report, now, None, advice, tuple(signal for signal in SIGNALS if signal not in reading.elsewhere))


def _rule_out_events(reading: Reading) -> None:
    for signal, (reason, fix) in reading.absent.items():
        if fix == EVENTS_FIX:
            reading.absent[signal] = (reason, _EVENTS_NEED_ONE_ENGINE)


@dataclass
class _CacheHistory:
    """One cache since its engine started: the last of the pair of counters that gives its hits, and the doubts."""

    count: HitCount | None = None
    plausibility: Plausibility = field(default_factory=Plausibility)

    def offered(self, reading: Reading) -> HitCount | None:
        """The pair that was used before, or at first the best."""
        same = (each for each in reading.hit_counts if self.count is None or each.origin == self.count.origin)
        return next(same, None)


class _EngineHistory:
    """One engine's start time and caches."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._caches: dict[tuple[str | None, str | None], _CacheHistory] = {}

    def judge(self, started: float | None, readings: list[Reading]) -> bool:
        """Fill in each reading's hits, take out what is impossible, and say whether the engine has restarted."""
        restarted = self._has_restarted(started, readings)
        earlier, self._caches, self._started = {} if restarted else self._caches, {}, started
        for reading in readings:
            key = reading.model, reading.dp_rank
            cache = self._caches[key] = earlier.get(key) or _CacheHistory()
            count = None if reading.withholds("prefix_hits") else cache.offered(reading)
            if count is None and cache.count:
                invalidate_hits(reading, "Its counters are missing from this page.")
            cache.count = count or cache.count
            cache.plausibility.judge(reading, count)
        return restarted

    def _has_restarted(self, started: float | None, readings: list[Reading]) -> bool:
        has_start_times = started is not None and self._started is not None
        # The kernel's boot time, and so the start time, wobbles a little when the clock is adjusted.
        if started is not None and self._started is not None and abs(started - self._started) > 2:
            return True
        for reading in readings:
            cache = self._caches.get((reading.model, reading.dp_rank))
            if cache is None or cache.count is None or reading.withholds("prefix_hits"):
                continue
            now = cache.offered(reading)
            # If the start time is unchanged, missing counters mean that the page was cut short.
            if now.queries < cache.count.queries if now else not has_start_times:
                return True
        return False
