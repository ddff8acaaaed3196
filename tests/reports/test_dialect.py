"""Reports with Rust's spellings or unknown keys: they are not split again and again, and the result is the same."""

import copy

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgauge.reports import CacheLayerResidencyStats, decode
from kvgauge.reports.dialect import MAX_LEARNED_KEYS, Dialect
from kvgauge.reports.lenient_decode import LenientDecoder
from tests.support.reports import full_report

FORMATS = pytest.mark.parametrize("format", ["json", "msgpack"])


def read(report, format="json"):
    return decode(getattr(msgspec, format).encode(report), format)


def layers(report):
    return [row["stats"] for row in report["residency"]["per_layer"]]


@pytest.fixture
def splits(monkeypatch):
    """The path of each part that is split, which is the slow way. No unknown key has been seen yet."""
    paths, split = [], LenientDecoder._open
    monkeypatch.setattr(LenientDecoder, "_dialect", Dialect({}))
    monkeypatch.setattr(LenientDecoder, "_open", lambda self, raw, path: paths.append(path) or split(self, raw, path))
    return paths


@FORMATS
def test_a_report_from_rust_is_never_split(splits, format):
    plain = full_report(layers=80)
    rust = copy.deepcopy(plain)
    rust["residency"]["imported_mapped_shards"] = rust["residency"].pop("imported_buffered_shards")
    for report, wait in ((plain, 2.25), (rust, {"secs": 2, "nanos": 250_000_000})):
        report["tiers"]["host"]["block_lifetimes"]["sum"] = wait
        for stats in (report["residency"], report["residency"]["per_layer_overflow"], *layers(report)):
            stats["transfer_wait"] = wait
    assert read(rust, format) == (read(plain, format).report, [])
    assert splits == []


@FORMATS
def test_only_the_first_report_with_an_unknown_key_is_split_and_every_one_is_warned(splits, format):
    sent = full_report(layers=80)
    clean = read(sent, format).report
    for stats in layers(sent)[1:]:
        stats["new figure"] = None
    warnings = [f"residency.per_layer[{row}].stats.new figure: unknown key, ignored" for row in range(1, 80)]
    assert read(sent, format) == (clean, warnings)
    assert splits
    splits.clear()
    assert read(sent, format) == (clean, warnings)
    assert splits == []


def test_senders_with_different_keys_do_not_disturb_each_other(splits):
    reports = [{"source": "a", "schedule": {key: 1}} for key in ("one", "two")]
    for _ in range(2):
        splits.clear()
        assert [read(report).warnings for report in reports] == [
            ["schedule.one: unknown key, ignored"],
            ["schedule.two: unknown key, ignored"],
        ]
    assert splits == []


def test_a_stream_of_new_keys_is_not_all_remembered(splits):
    for number in range(MAX_LEARNED_KEYS + 1):
        read({"source": "a", f"key{number}": 1})
    splits.clear()
    read({"source": "a", f"key{MAX_LEARNED_KEYS}": 1})
    assert splits == []
    read({"source": "a", "key0": 1})
    assert splits == [""]


@pytest.mark.parametrize("key", ["", 'say "hi"', "back\\slash", "two\nlines", "x" * 65, "缓存", "extra_0", "__class__"])
def test_any_key_can_be_sent_twice(splits, key):
    sent = {"source": "a", "residency": {"per_layer_overflow": {key: 1, "failures": 2}}}
    (report, warnings), again = read(sent), read(sent)
    assert again == (report, warnings)
    assert (report.residency.per_layer_overflow, len(warnings)) == (CacheLayerResidencyStats(failures=2), 1)


def objects(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [each for child in children for each in objects(child)]


KEYS = st.sampled_from(["a", "b", "transfer_wait", "sum", "imported_mapped_shards", "imported_buffered_shards"])
VALUES = st.sampled_from([None, 3, -1, 2**64 - 1, {"secs": 1, "nanos": 5}, {"secs": -1, "nanos": 0}, {"secs": 1}, [1]])


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 99), KEYS, VALUES), max_size=5), st.sampled_from(["json", "msgpack"]))
def test_the_dialect_gives_what_splitting_gives(changes, format):
    sent = full_report()
    parts = objects(sent)
    for place, key, value in changes:
        parts[place % len(parts)][key] = value

    def outcome():
        try:
            return read(sent, format)
        except ValueError as error:
            return str(error)

    def refuse(*_):
        raise msgspec.ValidationError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Dialect, "decode", refuse)
        by_splitting = outcome()
    assert outcome() == by_splitting
