"""The demo in the terminal: a line for each turn, over a live table."""

import time
from collections.abc import Callable, Mapping
from typing import Self

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ...collectors.figures import hit_ratios, value, values
from ...collectors.wording import percent, tier_contents
from ...reports import Report
from ...reports.tiers import TIERS

# Where the output is a file or a pipe, the table is printed this often instead.
_LOG_EVERY = 30.0


class TerminalView:
    """Prints each turn, and keeps a live table of the sources below the turns."""

    def __init__(self, sources: Mapping[str, Callable[[], Report]], duration: float, page: str | None) -> None:
        self._sources = sources
        self._duration = duration
        self._page = page
        self._started = self._logged = time.monotonic()
        self._console = Console(highlight=False)
        self._live = Live(console=self._console, get_renderable=self._picture, refresh_per_second=2)

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        if not self._console.is_terminal:
            self._console.line()

    def turn(self, chat: int, question: str, answer: str) -> None:
        said = " ".join("".join(filter(str.isprintable, word)) for word in answer.split())
        line = Text.assemble((f"chat {chat:<3}", "dim"), f"{question} ", (said, "italic"))
        self._console.print(line, no_wrap=True, overflow="ellipsis")
        now = time.monotonic()
        ending = 0 < self._duration <= now - self._started  # Stopping prints the table anyway.
        if not self._console.is_terminal and not ending and now - self._logged >= _LOG_EVERY:
            self._logged = now
            self._console.print(self._picture())

    def _picture(self) -> RenderableType:
        table = Table("Source", "Usage", "Tier", "Holds", "Fill", "Hits", box=box.SIMPLE_HEAD, pad_edge=False)
        for name, function in self._sources.items():
            report = function()
            usage = value(report, "schedule.cache_usage")
            first = [Text(name), Text("not reported", "yellow") if usage is None else Text(percent(usage))]
            fills, hits = values(report, "tiers.*.resident_ratio"), hit_ratios(report)
            for tier in (tier for tier in TIERS if tier in fills):
                holds = tier_contents(report, tier)
                table.add_row(*first, tier, holds, percent(fills[tier]), percent(hits[tier]) if tier in hits else "-")
                first = [Text(), Text()]
            table.add_section()

        elapsed = time.monotonic() - self._started
        progress = Table.grid(padding=(0, 1))
        if self._duration:
            progress.add_row(ProgressBar(self._duration, elapsed, width=30), f"{elapsed:.0f}s of {self._duration:g}s")
        else:
            progress.add_row(f"{elapsed:.0f}s")
        hints = [self._page and f"Status page: {self._page}/", self._console.is_terminal and "Ctrl-C stops"]
        return Group(table, progress, Text("   ".join(hint for hint in hints if hint)))
