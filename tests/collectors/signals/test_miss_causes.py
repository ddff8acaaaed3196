"""The causes of misses in words, for one source and for a model."""

import pytest

from kvgauge.collectors.diagnosis import diagnose, misses_by_model
from kvgauge.collectors.snapshot import Snapshot, Source
from kvgauge.reports import MissReport, PositionHistogram, Report


def source(name="a", model="m", queries=1000, positions=None, **tokens):
    misses = MissReport(query_tokens=queries, tokens=tokens, changed_prefix_positions=positions)
    return Source(Report(source=name, model=model, misses=misses if tokens else None))


def diagnosis_of(**figures):
    return diagnose(Snapshot([one := source(**figures)]), one)


def test_the_causes_with_a_remedy_come_first_and_those_without_tokens_are_left_out():
    found = diagnosis_of(first_seen=500, evicted=50, other_replica=150, changed_prefix=0).signals["miss_causes"]
    assert (found.value, [detail.partition(":")[0] for detail in found.details]) == (
        0.7,
        [
            "15% of prompt tokens were cached on another replica",
            "5% of prompt tokens had been evicted",
            "50% of prompt tokens were new, as far as kvgauge can see",
        ],
    )
    assert found.details[-1].endswith("no cache can serve those.")


def test_new_tokens_are_not_called_hopeless_while_a_cause_is_unmeasured():
    [detail] = diagnosis_of(first_seen=500, other_replica=0).signals["miss_causes"].details
    assert ("--events.inspect-tokens" in detail, "replica" in detail, "no cache" in detail) == (True, False, False)


def test_before_the_first_lookup_there_is_no_share():
    assert diagnosis_of(queries=0, first_seen=0).signals["miss_causes"].value is None


@pytest.mark.parametrize(
    ("buckets", "words"),
    [
        ({"16": 3, "32": 4}, "within its first 16 tokens"),
        ({"16": 1, "32": 3}, "between tokens 16 and 32"),
        ({"16": 0, "32": 1}, "after token 32"),
    ],
)
def test_the_median_position_is_named(buckets, words):
    found = diagnosis_of(changed_prefix=100, positions=PositionHistogram(buckets=buckets, count=4, sum=100))
    assert words in found.signals["miss_causes"].details[0]


def test_more_misses_than_lookups_get_a_warning():
    assert "more missed tokens than were looked up" in diagnosis_of(first_seen=1001).warnings[0]


def test_a_models_sum_covers_only_its_replicas_that_have_causes():
    sources = [
        source("a", evicted=100),
        source("b", queries=3000, evicted=900),
        source("c"),
        source("d", "x", evicted=1),
    ]
    [found] = misses_by_model(Snapshot(sources))
    assert (found.model, found.replicas, found.all_replicas, found.finding.value) == ("m", 2, 3, 0.25)
    assert found.finding.fix.startswith("This leaves out c. What a replica without KV events holds is not seen")
