"""What a signal is. The signals themselves are in ``signals/``, one file each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import Struct

from ..reports.types import Reason, Report
from .figures import FieldPath, find, split
from .rows import Row


class Command(Struct, frozen=True):
    """Text to paste into a shell: a whole command, or whole flags. ``label`` says where it goes."""

    label: str
    text: str


class Finding(Struct):
    """What one source shows for one signal.

    ``value`` is the signal's headline number, if it has one. ``text`` describes the signal, or says why it is absent.
    ``details`` are further sentences, each shown on a line of its own. ``commands`` carry out what these say to do.
    """

    value: float | None
    text: str
    reason: Reason | None = None
    fix: str | None = None
    details: list[str] = []
    commands: list[Command] = []


@dataclass(frozen=True, kw_only=True)
class Signal:
    """A headline figure of a source. It is either present, or absent with a reason."""

    name: str
    title: str
    # It is present when each of these groups of report paths has a value at one of its paths.
    paths: Sequence[Sequence[str]]
    # The metrics that belong to it.
    rows: Sequence[Row] = ()
    # Its sentence for doctor and the status page. This is called only when it is present.
    describe: Callable[[Report], Finding]
    # What a user can do when it is absent, by reason. An adapter's own advice comes first.
    fixes: Mapping[Reason, str] = field(default_factory=dict)
    # Warnings about values that are each in range, but cannot all be true.
    contradictions: Callable[[Report], Iterable[str]] = lambda report: ()
    # Signals are listed in this order, and then by name.
    position: int = 100
    # False only for the GPU readings. The sidecar also takes those itself, and their series have no source.
    per_source: bool = True

    @cached_property
    def _groups(self) -> list[list[FieldPath]]:
        return [[split(path) for path in group] for group in self.paths]

    def is_present(self, report: Report) -> bool:
        for group in self._groups:  # Generators would take twice as long, and every scrape asks this of every source.
            for path in group:
                if find(report, path):
                    break
            else:
                return False
        return True
