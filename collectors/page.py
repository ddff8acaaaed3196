"""An upstream's metrics page, parsed only as far as the adapters need it."""

import re
from collections.abc import Collection, Iterable
from functools import cache
from typing import NamedTuple

MAX_SAMPLES = 20_000

_NAME = r"[a-zA-Z_:][a-zA-Z0-9_:]*+"
# A sample up to its value. What may follow, a timestamp or an exemplar, is of no use here.
_SAMPLE = re.compile(
    rf'{_NAME}(?:[ \t]*+\{{(?:[^"}}]++|"(?:[^"\\]++|\\.)*+")*+\}}[ \t]*+|[ \t]++)'
    r"(?i:[-+]?(?:inf|nan|[\d.]++(?:e[-+]?\d++)?))(?!\S)"
)
_NAMES = re.compile(rf"\n[ \t]*+(?:# TYPE )?({_NAME})")


class PageSample(NamedTuple):
    """One series on an upstream's page."""

    name: str
    labels: dict[str, str]
    value: float


class PageError(ValueError):
    """The text is not a whole metrics page; the message says what it is."""


class Page:
    """The series of a metrics page, by name.

    A colon in a name reads as an underscore, since routers and relabelling turn it into one.
    ``names`` has every name on the page, also those whose series were not wanted.
    """

    def __init__(self, series: dict[str, list[PageSample]], names: Collection[str], text: str) -> None:
        self._series = series
        self.names = names
        self._text = text

    def samples(self, name: str) -> list[PageSample]:
        return self._series.get(name, [])

    def value(self, *names: str) -> float | None:
        """The first series of the first name that has one: for a figure that several ranks or processes repeat."""
        return next((sample.value for name in names for sample in self.samples(name)), None)

    def count(self, *names: str) -> int | None:
        return whole(self.value(*names))

    def total(self, name: str) -> int | None:
        """The sum of a name's series: for a figure of which each series has a part."""
        values = [sample.value for sample in self.samples(name)]
        return whole(sum(values)) if values and min(values) >= 0 else None

    def totals(self, name: str, label: str) -> dict[str, int]:
        """That sum for each value of a label; the series without it are under the empty string."""
        sums: dict[str, float] = {}
        for sample in self.samples(name):
            key = sample.labels.get(label, "")
            sums[key] = sums.get(key, 0) + sample.value
        totals = {key: total for key, value in sums.items() if (total := whole(value)) is not None}
        return totals if len(totals) == len(sums) else {}

    def has_broken_counter(self) -> bool:
        counters = (samples for name, samples in self._series.items() if name.endswith("_total"))
        return any(whole(sample.value) is None for samples in counters for sample in samples)

    def labels(self, name: str) -> dict[str, str]:
        return next((sample.labels for sample in self.samples(name)), {})

    def label_values(self, label: str, *names: str) -> list[str]:
        """In numeric order, where they are numbers. Without ``names``, from every series."""
        values = {sample.labels.get(label, "") for name in names or self._series for sample in self.samples(name)}
        return sorted(values, key=lambda value: (len(value), value))

    def narrow(self, **labels: str) -> "Page":
        """The series that have these label values, and those that lack the labels altogether."""
        series = self._series
        for label, value in labels.items():
            series = {
                name: [sample for sample in samples if sample.labels.get(label, value) == value]
                for name, samples in series.items()
            }
        return Page(series, self.names, self._text)

    def lowest(self, *labels: str) -> "Page":
        """Of each name, only the series that come first by these labels, which hold numbers."""

        def order(sample: PageSample) -> list[tuple[int, str]]:
            return [(len(value := sample.labels.get(label, "")), value) for label in labels]

        series = {}
        for name, samples in self._series.items():
            first = min(map(order, samples), default=None)
            series[name] = [sample for sample in samples if order(sample) == first]
        return Page(series, self.names, self._text)

    def help(self, name: str) -> str:
        found = re.search(rf"# HELP {name.replace('_', '[:_]', 1)} (.*)", self._text)
        return found[1] if found else ""


def whole(value: float | None) -> int | None:
    """A count, or ``None`` for what cannot be one. The bound leaves room to add counts up in 64 bits."""
    return round(value) if value is not None and 0 <= value < 2**53 else None


def share(part: float | None, total: float | None) -> float | None:
    return part / total if part is not None and total else None


def parse_page(text: str, wanted: frozenset[str]) -> Page:
    """Parse the series with the ``wanted`` names. Other lines are filtered out first, as parsing all takes 30 ms."""
    text = "\n" + text
    _check_whole(text)
    lines: list[str] = []
    for found in _lines_of(wanted).finditer(text):
        if len(lines) == MAX_SAMPLES:
            raise PageError(f"it has over {MAX_SAMPLES} series about the cache")
        if (sample := _SAMPLE.match(found[1])) is None:
            raise PageError(f"line {text.count(chr(10), 0, found.start()) + 1} is not a valid sample")
        lines.append(sample[0].replace(":", "_", 1) if ":" in found[2] else sample[0])
    series: dict[str, list[PageSample]] = {}
    for parsed in _parse(lines):
        series.setdefault(parsed.name, []).append(parsed)
    return Page(series, {name.replace(":", "_", 1) for name in set(_NAMES.findall(text))}, text)


def _parse(lines: Iterable[str]) -> Iterable[PageSample]:
    """The samples, each series once: a page may have one both with a colon and with an underscore."""
    from prometheus_client.parser import text_string_to_metric_families  # Imported late, for a short start-up.

    try:
        families = list(text_string_to_metric_families("\n".join(lines)))
        samples = [
            PageSample(each.name, each.labels, float(each.value)) for family in families for each in family.samples
        ]
    except (ValueError, IndexError, OverflowError):
        raise PageError("one of its samples has malformed labels or a malformed value") from None
    return {(sample.name, *sorted(sample.labels.items())): sample for sample in samples}.values()


@cache
def _lines_of(wanted: frozenset[str]) -> re.Pattern[str]:
    rests: dict[str, list[str]] = {}
    for name in sorted(wanted):
        prefix, _, rest = name.partition("_")
        rests.setdefault(prefix, []).append(rest)
    names = "|".join(f"{prefix}[:_](?:{'|'.join(endings)})" for prefix, endings in rests.items())
    return re.compile(rf"\n[ \t]*+(({names})(?![\w:]).*)")


def _check_whole(text: str) -> None:
    stripped = text.strip()
    if not stripped:
        raise PageError("it is empty")
    if stripped[0] == "<":
        raise PageError("it is HTML, not metrics")
    if stripped[0] in "[{":
        raise PageError("it is JSON, not metrics; TensorRT-LLM has its metrics page at /prometheus/metrics")
    first, last = stripped.partition("\n")[0], stripped.rpartition("\n")[2].lstrip()
    if not first.startswith("#") and not _SAMPLE.match(first) and "\n" in stripped:
        raise PageError("its first line is not a comment or a sample")
    # A cut between two lines shows only where it leaves a description without a type, or a histogram without a count.
    if last.startswith("# HELP") or re.match(rf'{_NAME}(?<=_bucket)\{{(?!.*le="\+Inf")', last):
        raise PageError("it is cut short")
    if not last.startswith("#") and not _SAMPLE.match(last):
        raise PageError("it is cut short" if "\n" in stripped else "it is not in Prometheus's text format")
