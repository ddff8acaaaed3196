"""Encoding and decoding reports."""

import json
import math

import jsonschema
import msgspec
import numpy
import pytest
from hypothesis import given, settings

from kvgauge.reports import (
    CacheLayerResidencyStats,
    CacheResidencyReport,
    Report,
    ReportError,
    ScheduleMetrics,
    decode,
    encode,
    json_schema,
)
from tests.support.reports import REPORTS, full_report

SCHEMA = jsonschema.Draft202012Validator(json_schema())


def read(**report):
    """The same result from both encodings."""
    report = {"source": "a", **report}
    from_json = decode(json.dumps(report).encode())
    assert decode(msgspec.msgpack.encode(report), "msgpack") == from_json
    return from_json


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None and item is not False}
    if isinstance(value, list):
        return sorted(map(without_nulls, value), key=lambda row: row["global_layer"])
    return value


def rows(count, **stats):
    return [{"global_layer": layer, "stats": dict(stats)} for layer in range(count)]


def test_there_are_54_fields_and_31_a_layer_and_all_start_unreported():
    assert msgspec.structs.astuple(CacheResidencyReport()) == (None,) * 54
    assert msgspec.structs.astuple(CacheLayerResidencyStats()) == (None,) * 31


@settings(max_examples=60)
@given(REPORTS)
def test_any_valid_report_is_taken_whole_fits_the_schema_and_round_trips(sent):
    SCHEMA.validate(sent)
    report, warnings = read(**sent)
    assert warnings == []
    assert json.loads(encode(report)) == without_nulls(sent)
    assert decode(encode(report, "msgpack"), "msgpack").report == report


def test_zero_is_kept_and_null_is_not():
    report, _ = read(schedule={"cache_usage": 0, "active_seqs": None}, prefix_cache={"hit_tokens": {"host": None}})
    assert report.schedule == ScheduleMetrics(cache_usage=0.0)
    assert report.prefix_cache.hit_tokens == {}


def test_other_languages_spellings():
    wait = {"secs": 1, "nanos": 500_000_000}
    residency = {"transfer_wait": wait, "imported_mapped_shards": 7, "device_blocks": 12.0, "failures": 2**64 - 1}
    sent = {"final": None, "dp_rank": "", "residency": residency | {"per_layer": rows(1, transfer_wait=wait)}}
    SCHEMA.validate({"source": "a", **sent})
    report, warnings = read(**sent)
    assert (warnings, report.final, report.dp_rank) == ([], False, None)
    found = report.residency
    assert (found.transfer_wait, found.per_layer[0].stats.transfer_wait) == (1.5, 1.5)
    assert (found.imported_buffered_shards, found.device_blocks, found.failures) == (7, 12, 2**64 - 1)


@pytest.mark.parametrize(
    ("part", "path"),
    [
        ({"schedule": {"cache_usage": 1.7}}, "schedule.cache_usage"),
        ({"schedule": {"active_seqs": -1}}, "schedule.active_seqs"),
        ({"schedule": {"cache_usge": 0.5}}, "schedule.cache_usge"),
        ({"residency": {"transfer_wait": {"secs": -1, "nanos": 0}}}, "residency.transfer_wait"),
        ({"residency": {"per_layer": rows(1, failures=-3)}}, "residency.per_layer[0].stats.failures"),
        ({"residency": {"per_layer": [{"global_layer": -1}]}}, "residency.per_layer[0].global_layer"),
        ({"tiers": {"gpu": {"pinned_ratio": 0.5}}}, "tiers.gpu"),
        ({"absent": {"usage": "lazy"}}, "absent.usage"),
        ({"colour": {"deep": [1, 2]}}, "colour"),
    ],
)
def test_a_bad_value_or_unknown_key_is_named_and_the_rest_is_taken(part, path):
    assert not SCHEMA.is_valid({"source": "a", **part})
    report, warnings = read(**part, forecast={"query_tokens": 5})
    assert [warning.partition(": ")[0] for warning in warnings] == [path]
    assert report.forecast.query_tokens == 5
    assert f'"{path.rpartition(".")[2]}":'.encode() not in encode(report)


@pytest.mark.parametrize("lost", [{"gpu": 900}, {"device": -900}])
def test_a_tier_of_hits_that_is_left_out_leaves_no_false_ratio(lost):
    report, warnings = read(prefix_cache={"query_tokens": 1000, "hit_tokens": {**lost, "host": 0}})
    assert (report.prefix_cache.hit_tokens, report.absent) == ({}, {"prefix_hits": "invalid"})
    assert warnings[0].startswith(f"prefix_cache.hit_tokens.{min(lost)}: ")


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_nan_and_infinity_in_msgpack_are_left_out_as_invalid(value):
    body = {"source": "a", "schedule": {"cache_usage": value}, "residency": {"transfer_wait": value, "failures": value}}
    report, warnings = decode(msgspec.msgpack.encode(body), "msgpack")
    assert len(warnings) == 3
    assert (report.schedule, report.residency) == (ScheduleMetrics(), CacheResidencyReport())
    assert report.absent == {"usage": "invalid"}


@pytest.mark.parametrize("number", [str(2**64), "1e999", "9" * 5000])
def test_numbers_past_64_bits_are_out_of_range(number):
    report, warnings = decode(b'{"source": "a", "residency": {"failures": %s}}' % number.encode())
    assert report.residency.failures is None
    assert warnings[0].startswith("residency.failures: ") and len(warnings[0]) < 200


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"source": None}, "source: missing"),
        ({"source": ""}, "source: missing"),
        ({"source": "x" * 257}, "source: 257 characters"),
        ({"dp_rank": 0}, "dp_rank: must be a string"),
        ({"gpus": {"": {}}}, "gpus: a key is empty"),
        ({"final": 1}, "final: must be true or false"),
        ({"schedule": []}, "schedule: must be an object"),
        ({"schedule": {"cache_usage": "0.5"}}, "schedule.cache_usage: must be a fraction"),
        ({"schedule": {"active_seqs": True}}, "schedule.active_seqs: must be a whole number"),
        ({"schedule": {"active_seqs": 1.5}}, "schedule.active_seqs: must be a whole number"),
        ({"residency": {"per_layer": {}}}, "residency.per_layer: "),
        ({"residency": {"per_layer": [{"stats": {}}]}}, r"residency.per_layer\[0\]: .*global_layer"),
        ({"residency": {"per_layer": [{"global_layer": None}]}}, r"residency.per_layer\[0\].global_layer"),
        ({"residency": {"per_layer": rows(2) + rows(1)}}, r"residency.per_layer\[2\].global_layer: layer 0 has two"),
    ],
)
def test_a_wrong_type_refuses_the_report_and_names_the_path(part, message):
    for format, dump in (("json", msgspec.json.encode), ("msgpack", msgspec.msgpack.encode)):
        with pytest.raises(ReportError, match=f"^{message}"):
            decode(dump({"source": "a", **part}), format)


@pytest.mark.parametrize(
    ("body", "format", "message"),
    [
        (b"", "json", "empty"),
        (b"\x1f\x8b\x08", "json", "Content-Encoding: gzip"),
        (b"null", "json", "must be an object"),
        (b'[{"source": "a"}]', "json", "must be an object"),
        (b'{"source": "a", "schedule": {"cache_usage": NaN}}', "json", "JSON has no NaN"),
        (b'{"source": "caf\xe9"}', "json", "UTF-8"),
        (b'{"source": "a", "x": ' + b"[" * 100_000, "json", "nested too deeply"),
        (b"\x82\xa6source\xa1a\xa1x" + b"\x91" * 100_000, "msgpack", "nested too deeply"),
        (b"\x81\xa6source\xa1a", "json", "send it as application/msgpack"),
        (b'{"source": "a"}', "msgpack", "send it as application/json"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_body_says_why(body, format, message):
    with pytest.raises(ReportError, match=message):
        decode(body, format)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_json_as_windows_saves_it(encoding):
    text = json.dumps(full_report("缓存"), indent=2, ensure_ascii=False)
    assert decode(f"\r\n{text}\n\n".replace("\n", "\r\n").encode(encoding)) == decode(text.encode())


def test_rows_past_the_lowest_128_are_folded_exactly():
    sent = rows(131, device_blocks=2**60 + 1, transfer_wait=0.25, host_blocks=1)
    for row in sent:
        row["stats"]["attention_scratch_peak_bytes"] = row["global_layer"]
    sent[129]["stats"]["host_blocks"] = None
    overflow = {"device_blocks": 5, "transfer_wait": 1, "host_blocks": 1, "attention_scratch_peak_bytes": 7}
    residency = {"per_layer": sent[::-1], "per_layer_overflow": overflow, "per_layer_overflow_layers": 2}
    found = read(residency=residency).report.residency
    assert [row.global_layer for row in found.per_layer] == list(range(128))
    assert found.per_layer_overflow_layers == 5
    assert found.per_layer_overflow == CacheLayerResidencyStats(
        device_blocks=3 * (2**60 + 1) + 5, transfer_wait=1.75, attention_scratch_peak_bytes=130
    )


@pytest.mark.parametrize(
    ("sent", "layers", "blocks"),
    [
        ({}, 2, 2),
        ({"per_layer_overflow_layers": 0}, 2, 2),
        ({"per_layer_overflow_layers": 3}, 5, None),
        ({"per_layer_overflow": {"device_blocks": 4}}, None, 6),
    ],
)
def test_folding_never_invents_what_the_sender_left_out(sent, layers, blocks):
    found = read(residency={"per_layer": rows(130, device_blocks=1), **sent}).report.residency
    assert (found.per_layer_overflow_layers, found.per_layer_overflow.device_blocks) == (layers, blocks)


def test_numpy_scalars_are_sent_as_numbers():
    report = Report(schedule=ScheduleMetrics(cache_usage=numpy.float32(0.5), active_seqs=numpy.int64(3)))
    assert encode(report) == b'{"schedule":{"cache_usage":0.5,"active_seqs":3}}'
