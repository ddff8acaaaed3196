"""Reports for tests: a full one whose every number differs, and a hypothesis strategy for any."""

import itertools
from typing import get_args

from hypothesis import strategies as st
from msgspec import inspect

from kvgauge.reports import CacheLayerResidencyStats, Report
from kvgauge.reports.types import LifetimeBound, PositionBound

AWKWARD_NAMES = [
    'say "hi"',
    "two\nlines",
    "100% %s %a {0}",
    "<script>alert(1)</script>",
    "缓存",
    "back\\slash\\n",
    "a/b c",
]
REPORT_TYPE = inspect.type_info(Report)


def required(kind):
    return kind.types[0] if isinstance(kind, inspect.UnionType) else kind


def full_report(source="worker-0", layers=2, start=1):
    """As JSON. Integers count up from ``start``, so a field that reaches the wrong series shows."""
    numbers = itertools.count(start)

    def fill(kind):
        match required(kind):
            case inspect.StructType(fields=fields):
                return {field.name: fill(field.type) for field in fields}
            case inspect.DictType(key_type=key, value_type=value):
                return {name: fill(value) for name in getattr(key, "values", ["GPU-1"])}
            case inspect.IntType():
                return next(numbers)
            case inspect.FloatType():
                return next(numbers) % 1024 / 1024
        return None

    report = fill(REPORT_TYPE)
    stats = inspect.type_info(CacheLayerResidencyStats)
    report["residency"]["per_layer"] = [{"global_layer": layer, "stats": fill(stats)} for layer in range(layers)]
    for tier in report["tiers"].values():
        tier["block_lifetimes"]["buckets"] = {bound: next(numbers) for bound in get_args(LifetimeBound)}
        tier["block_lifetimes"]["count"] = next(numbers)
    positions = report["misses"]["changed_prefix_positions"]
    positions["buckets"] = {bound: next(numbers) for bound in get_args(PositionBound)}
    positions["count"] = next(numbers)
    report["prefix_cache"]["backend"] = "radix"
    names = {"source": source, "model": "smollm2", "dp_rank": "0", "backend": "my-engine", "version": "1.2"}
    return report | names | {"absent": None, "final": False}


def _strategy(kind):
    match required(kind):
        case inspect.StructType(fields=fields):
            must = {field.name: st.integers(0, 200) for field in fields if field.required}
            may = {field.name: st.none() | _strategy(field.type) for field in fields if not field.required}
            return st.fixed_dictionaries(must, optional=may)
        case inspect.DictType(key_type=key, value_type=value):
            return st.dictionaries(_strategy(key), _strategy(value), max_size=3)
        case inspect.ListType(item_type=item):
            return st.lists(_strategy(item), max_size=3, unique_by=lambda row: row["global_layer"])
        case inspect.LiteralType(values=choices):
            return st.sampled_from(choices)
        case inspect.IntType():
            return st.integers(0, 2**64 - 1)
        case inspect.FloatType(le=highest):
            return st.floats(0, highest)
        case inspect.StrType():
            return NAMES
        case inspect.BoolType():
            return st.booleans()


NAMES = st.sampled_from(AWKWARD_NAMES) | st.text(min_size=1, max_size=8)
REPORTS = st.builds(lambda report, source: report | {"source": source}, _strategy(REPORT_TYPE), NAMES)
