"""Parsing a metrics page, only as far as the adapters need it."""

import re
from functools import cache, partial

from ..page import Page, PageError, PageSample

MAX_SAMPLES = 50_000

_NAME = r"[a-zA-Z_:][a-zA-Z0-9_:]*+"
# A sample up to its value. What may follow, a timestamp or an exemplar, is of no use here.
_SAMPLE = re.compile(
    rf'({_NAME})(?:[ \t]*+\{{((?:[^"}}]++|"(?:[^"\\]++|\\.)*+")*+)\}}[ \t]*+|[ \t]++)'
    r"((?i:[-+]?(?:inf|nan|[\d.]++(?:e[-+]?\d++)?)))(?!\S)"
)
_NAMES = re.compile(rf"\n[ \t]*+(?:# TYPE )?({_NAME})")


def parse_page(text: str, wanted: frozenset[str]) -> Page:
    """Parse the series with the ``wanted`` names. Other lines are filtered out first, as parsing all takes 30 ms."""
    text = "\n" + text
    _check_whole(text)
    labels_of = cache(_labels)  # Most of an engine's series have the same labels.
    series: dict[str, list[PageSample]] = {}
    for number, found in enumerate(_lines_of(wanted).finditer(text)):
        if number == MAX_SAMPLES:
            raise PageError(f"it has over {MAX_SAMPLES} series about the cache; ask for fewer engines on one page")
        if (sample := _SAMPLE.match(found[1])) is None:
            raise PageError(f"line {text.count(chr(10), 0, found.start()) + 1} is not a valid sample")
        name = sample[1].replace(":", "_")
        try:
            series.setdefault(name, []).append(PageSample(labels_of(sample[2] or ""), float(sample[3])))
        except (ValueError, IndexError):
            raise PageError("one of its samples has malformed labels or a malformed value") from None
    names = {name.replace(":", "_") for name in set(_NAMES.findall(text))}
    return Page(series, names, cache(partial(_help, text)))


def _labels(text: str) -> dict[str, str]:
    """A series' labels. As in Prometheus, an empty label is no label."""
    from prometheus_client.parser import parse_labels  # Imported late, for a short start-up.

    return {name: value for name, value in parse_labels(text).items() if value}


def _help(text: str, name: str) -> str:
    found = re.search(rf"# HELP {name.replace('_', '[:_]')} (.*)", text)
    return found[1] if found else ""


@cache
def _lines_of(wanted: frozenset[str]) -> re.Pattern[str]:
    rests: dict[str, list[str]] = {}
    for name in sorted(wanted):
        prefix, _, rest = name.partition("_")
        rests.setdefault(prefix, []).append(rest.replace("_", "[:_]", 1))  # Ray writes ray_vllm:name.
    names = "|".join(f"{prefix}[:_](?:{'|'.join(endings)})" for prefix, endings in rests.items())
    return re.compile(rf"\n[ \t]*+((?:{names})(?![\w:]).*)")


def _check_whole(text: str) -> None:
    stripped = text.strip()
    if not stripped:
        raise PageError("it is empty")
    if stripped[0] == "<":
        raise PageError("it is HTML, not metrics; check the path, and whether a proxy wants a sign-in")
    if stripped[0] == "[":
        raise PageError("it is JSON, not metrics; TensorRT-LLM has its metrics page at /prometheus/metrics")
    if stripped[0] == "{":
        raise PageError("it is JSON, not metrics; give the URL of a page in Prometheus's text format, usually /metrics")
    first, last = stripped.partition("\n")[0], stripped.rpartition("\n")[2].lstrip()
    if not first.startswith("#") and not _SAMPLE.match(first) and "\n" in stripped:
        raise PageError("its first line is not a comment or a sample")
    # A cut between two lines shows only where it leaves a description without a type, or a histogram without a count.
    if last.startswith("# HELP") or re.match(rf'{_NAME}(?<=_bucket)\{{(?!.*le="\+Inf")', last):
        raise PageError("it is cut short")
    if not last.startswith("#") and not _SAMPLE.match(last):
        raise PageError("it is cut short" if "\n" in stripped else "it is not in Prometheus's text format")
