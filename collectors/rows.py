"""How a metric is declared: a row ties one field of a report to one series."""

from dataclasses import dataclass
from typing import Literal

from .figures import FieldPath, split


@dataclass(frozen=True, eq=False)
class Metric:
    """One metric family. ``name`` is as it appears in a scrape, so a counter's ends in ``_total``."""

    name: str
    type: Literal["gauge", "counter", "histogram", "summary"]
    help: str


class Labels:
    """Label pairs, and the same as page text with a comma before each. Pairs without a value are left out."""

    __slots__ = ("pairs", "text")

    def __init__(self, **pairs: str | None) -> None:
        self.pairs = {name: value for name, value in pairs.items() if value}
        text = "".join(f',{name}="{_escape(value)}"' for name, value in self.pairs.items())
        self.text = text.encode(errors="replace")


def _escape(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


NO_LABELS = Labels()


@dataclass(frozen=True)
class Row:
    """A report field and its series. If the path has a ``*``, the key found there becomes the label named ``key``."""

    path: FieldPath
    metric: Metric
    labels: Labels
    key: str | None


def metric(name: str, help: str) -> Metric:
    """A counter if the name ends in ``_total``, and otherwise a gauge."""
    return Metric(name, "counter" if name.endswith("_total") else "gauge", help)


def row(name: str, help: str, path: str, key: str | None = None) -> Row:
    """A metric that comes from one path."""
    return Row(split(path), metric(name, help), NO_LABELS, key)


def histogram_row(name: str, help: str, path: str, key: str | None = None) -> Row:
    """A histogram. Its buckets are those of the field's own type."""
    return Row(split(path), Metric(name, "histogram", help), NO_LABELS, key)


def summary_row(name: str, help: str, path: str) -> Row:
    """A summary that has a count and a sum, and no quantiles."""
    return Row(split(path), Metric(name, "summary", help), NO_LABELS, None)


def labelled_rows(name: str, help: str, label: str, key: str | None = None, /, **paths: str) -> list[Row]:
    """A metric that comes from several fields. Each keyword is a value of ``label``, and gives that field's path."""
    family = metric(name, help)
    return [Row(split(path), family, Labels(**{label: value}), key) for value, path in paths.items()]


def residency_rows(name: str, help: str, label: str, template: str, *values: str) -> list[Row]:
    """The same, for fields of ``residency`` whose names are ``template`` filled with each value."""
    return labelled_rows(name, help, label, **{value: f"residency.{template.format(value)}" for value in values})
