"""The latest pushed report of each source and rank, and its expiry."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ...collectors.snapshot import Advice, Source
from ...common.log_throttle import LogThrottle
from ...reports import Report

FORGET_AFTER = 15 * 60.0
_TWO_SENDERS = "Two senders take turns under this name, so its counters jump. Give each its own source or dp_rank."
_EXPIRED_UNREAD = "a report of %r expired before it was read, after up to %.0fs: the sidecar was paused or overloaded"
# The kernel times a report's arrival in ticks of up to 10 ms, so two close ones can seem to be in the wrong order.
_DATING_ERROR = 0.05
_WARNINGS_KEPT = 8

log = logging.getLogger("kvgauge.push")


class OutOfOrderError(Exception):
    """A later report of the same rank is already here."""


class StoreFullError(Exception):
    """There is no room for a new source."""


@dataclass(slots=True)
class _Entry:
    """One rank's latest report, and what is needed to expire it and to notice two senders under one name."""

    source: Source
    run: str | None
    sequence: int | None
    arrived: float
    earlier_run: str | None = None
    contested_until: float = 0


class PushedReports:
    """The store of pushed reports. It uses a monotonic clock, so a step of the wall clock does not affect expiry."""

    def __init__(
        self,
        ttl: float,
        max_sources: int,
        expected: Collection[str] = (),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._ttl = ttl
        self._max_sources = max_sources
        self._clock = clock
        self._entries: dict[tuple[str | None, str | None], _Entry] = {}
        # What is shown for each expected source while none of its ranks has a report.
        self._expected: dict[str | None, Source] = {name: _awaited(name) for name in expected}
        self._keep_finals = False
        self._throttle = LogThrottle(log)

    def put(self, report: Report, arrived: float | None = None, warnings: Sequence[str] = ()) -> None:
        """Store a report, with the ``warnings`` that its sender gets.

        If it waited to be read, ``arrived`` is when it came, and its age counts from then.
        """
        key = (report.source, report.dp_rank)
        known = self._entries.get(key)
        if known is None:
            self._make_room(report.source)
        elif (
            report.run is not None
            and report.run == known.run
            and report.sequence is not None
            and known.sequence is not None
        ):
            if report.sequence < known.sequence:
                raise OutOfOrderError(f"sequence: this run has already sent {known.sequence}, so the report is ignored")
            arrived = None if arrived is None else max(arrived, known.arrived)
        elif arrived is not None and arrived < known.arrived - _DATING_ERROR:
            raise OutOfOrderError("a later report was read before this one, so this one is ignored")
        self._entries[key] = self._entry(report, known, arrived, _first_few(warnings))

    def _entry(self, report: Report, known: _Entry | None, arrived: float | None, left_out: tuple[str, ...]) -> _Entry:
        now = self._clock()
        if arrived is None:
            arrived = now
        elif now - arrived >= self._ttl:
            self._throttle.warning("late", _EXPIRED_UNREAD, report.source, now - arrived)
        earlier_run, contested_until = (known.earlier_run, known.contested_until) if known else (None, now)
        if known and report.run != known.run:
            # A restarted sender has a new run id. If an earlier id comes back, two senders must be alternating.
            if report.run is not None and report.run == earlier_run:
                contested_until = now + self._ttl
                self._throttle.warning("rivals", "source %r: %s", report.source, _TWO_SENDERS)
            earlier_run = known.run
        is_contested = now < contested_until
        advice = Advice(warnings=(_TWO_SENDERS,) if is_contested else (), left_out=left_out, is_contested=is_contested)
        source = Source(report, time.time() - (now - arrived), advice=advice)
        return _Entry(source, report.run, report.sequence, arrived, earlier_run, contested_until)

    def forget(self, name: str) -> bool:
        """Drop every rank of a source, and say whether it was known. An expected source goes back to reading down."""
        ranks = [key for key in self._entries if key[0] == name]
        for key in ranks:
            del self._entries[key]
        if name in self._expected:
            self._expected[name] = _awaited(name)
        return bool(ranks) or name in self._expected

    def sources(self) -> list[Source]:
        self._expire()
        present = {name for name, _ in self._entries}
        awaited = [source for name, source in self._expected.items() if name not in present]
        return [entry.source for entry in self._entries.values()] + awaited

    def keep_finals(self) -> None:
        """Serve final reports past their TTL from now on: the sidecar is waiting for them to be scraped."""
        self._expire()
        self._keep_finals = True

    def _expire(self) -> None:
        now = self._clock()
        for key, entry in list(self._entries.items()):
            final, expires = entry.source.report.final, entry.arrived + self._ttl
            if now < expires or (final and self._keep_finals):
                continue
            if final or now >= expires + FORGET_AFTER:
                self._drop(key)
            elif not entry.source.down:
                entry.source = entry.source.gone_down("stale")

    def _drop(self, key: tuple[str | None, str | None]) -> None:
        last = self._entries.pop(key).source
        if key[0] in self._expected:
            self._expected[key[0]] = last.gone_down("stale")

    def _make_room(self, name: str | None) -> None:
        self._expire()
        stale = [key for key, entry in self._entries.items() if entry.source.down]
        awaited = name in self._expected and all(known != name for known, _ in self._entries)
        if len(self._entries) - len(stale) >= self._max_sources and not awaited:
            raise StoreFullError(
                f"{self._max_sources} sources are already reporting; reuse a name, or raise --push.max-sources"
            )
        # Stale sources do not count against the limit, so their number needs a bound of its own.
        if len(self._entries) >= 2 * self._max_sources and stale:
            self._drop(min(stale, key=lambda key: self._entries[key].arrived))


def _first_few(warnings: Sequence[str]) -> tuple[str, ...]:
    """The warnings to keep. One mistake in every layer's row must not crowd out those about the headline figures."""
    kept = sorted(warnings, key=lambda warning: warning.startswith("residency.per_layer"))[:_WARNINGS_KEPT]
    return (*kept, "The sender got more warnings than these.") if len(warnings) > len(kept) else tuple(kept)


def _awaited(name: str) -> Source:
    return Source(Report(source=name), down="not_reported")
