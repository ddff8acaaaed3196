"""The series of an upstream's metrics page, and the figures that they give. No series ever stands for several."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

# prometheus-client puts this label on a gauge of a server with several processes. Those that never set it show 0.
_PROCESS = "pid"


class PageSample(NamedTuple):
    """One series on an upstream's page."""

    labels: dict[str, str]
    value: float


class PageError(ValueError):
    """The text is not a whole metrics page; the message says what it is."""


class DisputeError(Exception):
    """Series that should give one figure disagree. It is raised only inside ``Page.strict``."""


@dataclass(frozen=True, kw_only=True)
class LabelRoles:
    """What the labels of one kind of upstream mean. Series that differ by any other label must agree."""

    # These tell engines apart, beside the labels that Prometheus and its peers add.
    engines: tuple[str, ...] = ()
    # These may do so too. An engine's own page has them as well, so they are named only where they differ.
    tie_breakers: tuple[str, ...] = ()
    # The first of these that a series has names its model.
    models: tuple[str, ...] = ()
    # This tells apart the caches of one engine and model.
    rank: str = ""
    # These hold numbers, and their series repeat one cache's figure. The lowest is read.
    copies: tuple[str, ...] = ()
    # Their series each have a part of a sum. With None, that goes for every label.
    parts: tuple[str, ...] | None = None


@dataclass
class Disputes:
    """The families whose series disagreed, by the labels in which they differed."""

    found: dict[tuple[str, ...], set[str]] = field(default_factory=dict)
    raising: bool = False
    # Labels that are known to set series apart. Series that differ by one are in dispute even if their values agree.
    dividing: frozenset[str] = frozenset()

    def dividing_labels(self, roles: LabelRoles) -> frozenset[str]:
        return frozenset(label for labels in self.found for label in labels) - {_PROCESS, *roles.copies}


@dataclass(frozen=True)
class Page:
    """The series of a metrics page, by name.

    A colon in a name reads as an underscore, since routers and relabelling turn it into one.
    ``names`` has every name on the page, also those whose series were not wanted.
    A figure is ``None`` if it has no series, or if its series disagree. Those that do are noted in ``disputes``.
    """

    series: dict[str, list[PageSample]]
    names: Collection[str]
    help: Callable[[str], str]
    roles: LabelRoles = field(default_factory=LabelRoles)
    disputes: Disputes = field(default_factory=Disputes)

    def samples(self, name: str) -> list[PageSample]:
        return self.series.get(name, [])

    def has(self, *names: str) -> bool:
        return any(map(self.samples, names))

    def shows_any(self, *names: str) -> bool:
        """Whether any series of these names is other than 0."""
        return any(sample.value for name in names for sample in self.samples(name))

    def labels(self) -> set[str]:
        """The names of the labels that any series has."""
        return _label_names(sample for samples in self.series.values() for sample in samples)

    def label_values(self, label: str, *names: str) -> list[str]:
        """The values that a label has, in numeric order where they are numbers. Without ``names``, on any series."""
        values = {sample.labels.get(label) for name in names or self.series for sample in self.samples(name)}
        return sorted(filter(None, values), key=numeric_order)

    def value(self, *names: str) -> float | None:
        """The figure under the first of these names that has a series."""
        name = next(filter(self.has, names), "")
        return (self.by(name, parts=()) or {}).get(())

    def count(self, *names: str) -> int | None:
        return whole(self.value(*names))

    def by(self, name: str, *labels: str, parts: Sequence[str] | None = None) -> dict[tuple[str, ...], float] | None:
        """A name's figure for each combination of ``labels``, summed over ``parts``, by default those of the roles."""
        if (samples := self._first_copies(name, labels)) is None:
            return None
        if parts is None:
            parts = sorted(_label_names(samples)) if self.roles.parts is None else self.roles.parts
        values: dict[tuple[str, ...], list[float]] = {}
        for key, group in sorted(_grouped(samples, (*labels, *parts)).items()):
            if (value := self._agreed(name, group)) is None:
                return None
            values.setdefault(key[: len(labels)], []).append(value)
        return {key: _add(each) for key, each in values.items()}

    def sum(self, *names: str, over: Sequence[str] = ()) -> float | None:
        """The sum of the parts of all these names. With ``over``, copies count too: ranks have bytes of their own."""
        figures = [self.by(name, *over) for name in names if self.has(name)]
        values = [value for each in figures for value in (each or {}).values()]
        return _add(values) if values and None not in figures else None

    def total(self, *names: str, over: Sequence[str] = ()) -> int | None:
        return whole(self.sum(*names, over=over))

    def totals(self, name: str, label: str) -> dict[str, int]:
        """That total for each value of a label; the series without it are under the empty string."""
        sums = self.by(name, label) or {}
        totals = {key: total for (key,), value in sums.items() if (total := whole(value)) is not None}
        return totals if len(totals) == len(sums) else {}

    def info(self, name: str, *labels: str) -> dict[str, str]:
        """These labels of a series that carries settings. Empty if there are several, and they disagree."""
        settings = _grouped(self.samples(name), labels)
        if len(settings) > 1 or self._are_divided(self.samples(name)):
            self._dispute(name, self.samples(name), besides=labels)
            return {}
        return {label: value for values in settings for label, value in zip(labels, values, strict=True) if value}

    def has_broken_counter(self) -> bool:
        counters = (samples for name, samples in self.series.items() if name.endswith("_total"))
        return any(whole(sample.value) is None for samples in counters for sample in samples)

    def narrow(self, **labels: str) -> "Page":
        """The series that have these label values, and those that lack the labels altogether."""
        series = self.series
        for label, value in labels.items():
            series = {
                name: [sample for sample in samples if sample.labels.get(label, value) == value]
                for name, samples in series.items()
            }
        return replace(self, series=series)

    def split(self, *labels: str) -> dict[tuple[str, ...], "Page"]:
        """A page for each combination of these labels' values. A label that a series lacks is empty."""
        pages: dict[tuple[str, ...], dict[str, list[PageSample]]] = {}
        for name, samples in self.series.items():
            for values, group in _grouped(samples, labels).items():
                pages.setdefault(values, {})[name] = group
        return {values: replace(self, series=series) for values, series in pages.items()}

    def only(self, names: Iterable[str]) -> "Page":
        return replace(self, series={name: self.series[name] for name in names if self.has(name)})

    def settings(self) -> "Page":
        """The series whose labels are settings. Unlike a measurement, one setting can hold for several caches."""
        return self.only(name for name in self.series if name.endswith("_info"))

    def plus(self, other: "Page") -> "Page":
        names = self.series | other.series
        return replace(self, series={name: self.samples(name) + other.samples(name) for name in names})

    def renamed(self, old: str, new: str) -> "Page":
        """The same series under another prefix, for an upstream that passes on an engine's metrics."""
        return replace(
            self,
            series={new + name.removeprefix(old): samples for name, samples in self.series.items()},
            help=lambda name: self.help(old + name.removeprefix(new)),
        )

    @contextmanager
    def strict(self) -> Iterator[None]:
        """Inside this, a disputed figure raises ``DisputeError``, so that no code can take it for a missing one."""
        was, self.disputes.raising = self.disputes.raising, True
        try:
            yield
        finally:
            self.disputes.raising = was

    def _first_copies(self, name: str, wanted: Sequence[str]) -> list[PageSample] | None:
        """The series of the lowest copy. Copies are set at different moments, but a 0 never stands for a figure."""
        if len(samples := self.samples(name)) < 2:
            return samples
        copies = _grouped(samples, [label for label in self.roles.copies if label not in wanted])
        first = copies[min(copies, key=lambda numbers: list(map(numeric_order, numbers)))]
        if any(sample.value for sample in first) or not self.shows_any(name):
            return first
        self._dispute(name, samples, besides=_label_names(samples).difference(self.roles.copies))
        return None

    def _agreed(self, name: str, samples: list[PageSample]) -> float | None:
        if len(samples) == 1:
            return samples[0].value
        # Only a process's 0 is passed over. Any other series at 0 may be another cache, which is idle.
        processes = _grouped(samples, sorted(_label_names(samples) - {_PROCESS})).values()
        samples = [sample for group in processes for sample in _without_idle_processes(group)]
        # Values are compared by their text, since one NaN is unequal to another.
        if len({repr(sample.value) for sample in samples}) == 1 and not self._are_divided(samples):
            return samples[0].value
        self._dispute(name, samples)
        return None

    def _are_divided(self, samples: list[PageSample]) -> bool:
        return len(_grouped(samples, list(self.disputes.dividing))) > 1

    def _dispute(self, name: str, samples: list[PageSample], besides: Collection[str] = ()) -> None:
        labels = _label_names(samples).difference(besides)
        differing = tuple(sorted(label for label in labels if len(_grouped(samples, [label])) > 1))
        self.disputes.found.setdefault(differing, set()).add(name)
        if self.disputes.raising:
            raise DisputeError(name)


def _add(parts: list[float]) -> float:
    """A sum. A part that is below zero spoils it, and must not merely lower it."""
    return sum(parts) if len(parts) == 1 or min(parts) >= 0 else float("nan")


def _without_idle_processes(samples: list[PageSample]) -> list[PageSample]:
    return [sample for sample in samples if sample.value or _PROCESS not in sample.labels] or samples


def _label_names(samples: Iterable[PageSample]) -> set[str]:
    return {label for sample in samples for label in sample.labels}


def _grouped(samples: Iterable[PageSample], labels: Sequence[str]) -> dict[tuple[str, ...], list[PageSample]]:
    groups: dict[tuple[str, ...], list[PageSample]] = {}
    for sample in samples:
        groups.setdefault(tuple([sample.labels.get(label, "") for label in labels]), []).append(sample)
    return groups


def numeric_order(text: str) -> tuple[int, str]:
    return len(text), text


def whole(value: float | None) -> int | None:
    """A count, or ``None`` for what cannot be one. The bound leaves room to add counts up in 64 bits."""
    return round(value) if value is not None and 0 <= value < 2**53 else None


def product(count: int | None, size: int | None) -> int | None:
    """The tokens in some blocks, or ``None`` if either figure is missing or 0."""
    return whole(count * size) if count and size else None


def share(part: float | None, total: float | None) -> float | None:
    return part / total if part is not None and total else None
