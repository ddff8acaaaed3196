"""No series stands for several: pages of many engines, and labels that we do not know."""

import random
import re

import pytest

from kvgauge.collectors.page import PageError
from kvgauge.collectors.upstream import MAX_CACHES, PageHistory
from tests.collectors.support import CAPACITY, HITS, QUERIES, USAGE, config, scrape, vllm, warnings_of
from tests.support.upstream import CAPTURES, PAGES, capture

FIXTURES = sorted([*PAGES.glob("*.txt"), *CAPTURES.glob("*/metrics-*.txt")])
every_fixture = pytest.mark.parametrize("path", FIXTURES, ids=lambda path: f"{path.parent.name}/{path.stem}")


def lines_of(text):
    return [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]


def labelled(line, **labels):
    """The line with more labels."""
    pairs = "".join(f'{name}="{value}",' for name, value in labels.items())
    return re.sub(r"^([\w:]+)(?:\{|(?= ))", lambda found: f"{found[1]}{{{pairs}{'' if '{' in found[0] else '}'}", line)


def from_engine(text, **labels):
    return "".join(f"{labelled(line, **labels)}\n" for line in lines_of(text))


def changed(line):
    start, value = re.match(r"([\w:]+(?:\{.*\})? )(\S+)", line).groups()
    return f"{start}{float(value) / 2 + 0.125}"


def figures(lines):
    """Each figure's series and value, the reasons for absence, and all warnings."""
    page = scrape("\n".join(lines))
    states = ("kvcache_signal_absent", "kvcache_source_info")
    found = {(each.name, *sorted(each.labels.items())): each.value for each in page.samples if each.name not in states}
    warnings = " ".join(warning for source in page.sources for warning in source.advice.warnings)
    return found, warnings


@every_fixture
def test_neither_order_nor_a_label_that_changes_nothing_matters(path):
    lines, chance = lines_of(path.read_text()), random.Random(path.name)
    truth = figures(lines)
    for variant in (
        lines,
        [labelled(line, rack="r1") for line in lines],
        [labelled(line, rack=rack) for line in lines for rack in ("r1", "r2")],
    ):
        assert figures(chance.sample(variant, len(variant))) == truth


@every_fixture
def test_series_that_disagree_give_the_same_figure_or_none_and_the_label_is_named(path):
    lines, chance = lines_of(path.read_text()), random.Random(path.name)
    truth, _ = figures(lines)
    for share in (0.03, 0.1, 0.3, 1):
        others = [labelled(changed(line), rack="r2") for line in lines if chance.random() < share]
        variant = [labelled(line, rack="r1") for line in lines] + others
        found, warnings = figures(chance.sample(variant, len(variant)))
        assert found.items() <= truth.items()
        assert found == truth or "rack" in warnings


@pytest.mark.parametrize("label", ["instance", "pod", "k8s_pod_name", "service_instance_id", "worker_addr"])
def test_engines_of_every_kind_on_one_page_read_as_each_does_alone(label):
    texts = {path.parent.name: path.read_text() for path in FIXTURES if path.parent != PAGES}
    texts |= {name: (PAGES / f"{name}.txt").read_text() for name in ("nim", "ray", "triton-trtllm", "dynamo-worker")}
    alone = [from_engine(text, **{label: name}) for name, text in texts.items()]
    expected = {series: value for text in alone for series, value in figures(lines_of(text))[0].items()}
    together = lines_of("".join(alone) + from_engine("prompt_tokens_total 5", **{label: "another program"}))
    assert figures(random.Random(0).sample(together, len(together)))[0] == expected
    assert len(scrape("\n".join(together)).sources) == len(texts) + 1  # One of them has two ranks.


def usage(value, **labels):
    return from_engine(f"vllm:kv_cache_usage_perc {value}", **labels)


def test_an_engines_name_does_not_depend_on_the_others():
    a, b = usage(0.1, instance="a:1", engine=0), usage(0.2, instance="b:1", engine=0)
    assert scrape(b).by("dp_rank", USAGE) == {"b:1/0": 0.2}
    assert scrape(a + b).by("dp_rank", USAGE) == {"a:1/0": 0.1, "b:1/0": 0.2}


def test_one_address_in_two_clusters_is_two_engines():
    page = scrape(usage(0.1, instance="a", cluster="east") + usage(0.2, instance="a", cluster="west"))
    assert page.by("dp_rank", USAGE) == {"east/a": 0.1, "west/a": 0.2}
    assert scrape(usage(0.2, instance="a", cluster="west")).by("dp_rank", USAGE) == {"west/a": 0.2}
    assert scrape(usage(0.2, engine=0, namespace="its own page")).by("dp_rank", USAGE) == {"0": 0.2}


def test_a_dynamo_workers_id_is_named_only_beside_another():
    a, b = usage(0.1, worker_id="a", engine=0), usage(0.2, worker_id="b", engine=0)
    assert (scrape(a).by("dp_rank", USAGE), scrape(a + b).by("dp_rank", USAGE)) == (
        {"0": 0.1},
        {"a/0": 0.1, "b/0": 0.2},
    )


def test_rays_workers_are_kept_apart():
    text = (usage(0.1, WorkerId="a") + usage(0.2, WorkerId="b")).replace("vllm:", "ray_vllm_")
    assert scrape(text).by("dp_rank", USAGE) == {"a": 0.1, "b": 0.2}


def test_long_names_that_begin_alike_stay_apart():
    page = scrape(usage(0.1, instance="x" * 300 + "a") + usage(0.2, instance="x" * 300 + "b"))
    assert sorted(page.by("dp_rank", USAGE).values()) == [0.1, 0.2]


def test_two_kinds_of_engine_without_a_label_between_them_both_report():
    assert sorted(each.value for each in scrape(usage(0.1) + "sglang:token_usage 0.2").find(USAGE)) == [0.1, 0.2]


def test_a_measurement_without_a_rank_is_not_repeated_on_each_and_a_setting_is():
    ranks = usage(0.1, engine=0) + usage(0.2, engine=1)
    page = scrape(ranks + "vllm:num_requests_running 5\n" + config(block_size=16, num_gpu_blocks=200))
    assert (page.find("kvcache_sequences"), page.by("dp_rank", CAPACITY)) == ([], {"0": 1600, "1": 1600})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (usage(0.1, pid=1) + usage(0.2, pid=2) + usage(0, pid=3), "label pid"),
        (usage(0, shard=1) + usage(0.2, shard=2), "label shard"),
        (usage(0.1) + usage(0.2), "No label tells them apart"),
    ],
)
def test_a_usage_in_dispute_is_absent(text, said):
    page = scrape(text + "vllm:gpu_cache_usage_perc 0.3")
    assert (page.value(USAGE), page.reason("usage")) == (None, "unreliable")
    assert said in warnings_of(page)


def test_figures_that_agree_by_chance_across_a_label_in_dispute_are_absent_too():
    same = "vllm:num_requests_running 5\n" + config(block_size=16, num_gpu_blocks=100)
    page = scrape(
        "".join(
            usage(share, replica=name) + from_engine(same, replica=name) for name, share in [("a", 0.1), ("b", 0.9)]
        )
    )
    assert (page.find("kvcache_sequences"), page.find(CAPACITY)) == ([], [])


@pytest.mark.parametrize(("first", "second", "read"), [(0.5, 0.51, 0.5), (0.5, 0, 0.5), (0, 0, 0), (0, 0.9, None)])
def test_a_copy_at_0_does_not_stand_for_one_that_has_a_figure(first, second, read):
    page = scrape(f'sglang:token_usage{{tp_rank="0"}} {first}\nsglang:token_usage{{tp_rank="1"}} {second}')
    assert (page.value(USAGE), "label tp_rank" in warnings_of(page)) == (read, read is None)


def test_two_models_keep_their_hits_though_their_sizes_cannot_be_told_apart():
    sizes = "".join(config(block_size=16, num_gpu_blocks=count, enable_prefix_caching=True) for count in (10, 20))
    page = scrape(from_engine(vllm(), model_name="a") + from_engine(vllm(hits=5), model_name="b") + sizes)
    assert (page.by("model", HITS), page.find(CAPACITY)) == ({"a": 600, "b": 5}, [])


def test_settings_in_dispute_give_no_capacity():
    page = scrape(usage(0.1) + config(block_size=16, num_gpu_blocks=9, zone="a") + config(block_size=16, zone="b"))
    assert (page.value(USAGE), page.value(CAPACITY), page.reason("capacity")) == (0.1, None, "unreliable")
    assert "label zone" in warnings_of(page)


def test_one_engines_restart_leaves_the_doubts_about_another():
    history, doubted = PageHistory("main"), from_engine(vllm(90_000, 600, 1000), instance="a")
    scrape(doubted + from_engine(vllm(), instance="b"), history)
    doubted = from_engine(vllm(91_000, 600, 2000), instance="a")
    page = scrape(doubted + from_engine(vllm(10, 0, 10), instance="b"), history)
    assert (page.by("dp_rank", QUERIES), page.by("dp_rank", HITS), history.restarts) == ({"b": 10}, {"b": 0}, 1)


def test_events_are_not_joined_to_a_page_of_many():
    joined = []
    text = capture("vllm-0.32.0", "0-fresh")
    page = scrape(text + text.replace("smollm2", "other"), join=lambda reading, _: joined.append(reading))
    assert (joined, len(page.sources)) == ([], 2)
    assert "an --upstream of its own" in page.sources[0].advice.fixes["forecast"]


def test_too_many_caches():
    with pytest.raises(PageError, match="ask for fewer engines"):
        scrape("".join(usage(0, instance=number) for number in range(MAX_CACHES + 1)))
