"""What panels show for chosen series, by Prometheus's own engine. Samples are a minute apart; it is minute 20."""

import pytest
import yaml

from tests.dashboards.support import queries
from tests.support.tools import ROOT


def pod(name, model="m", **series):
    """The series of a source that is up. Keys are metrics without ``kvcache_``, then ``__`` and a tier."""
    target = f'namespace="n", pod="{name}", job="kvgauge", instance="{name}:19840"'
    source = f'{target}, source="engine"'
    made = {
        f"up{{{target}}}": "1x20",
        f"kvcache_source_up{{{source}}}": "1x20",
        f'kvcache_source_info{{{source}, model="{model}"}}': "1x20",
    }
    for key, values in series.items():
        metric, _, tier = key.partition("__")
        label = f'scale="{tier}"' if metric.startswith("forecast") else f'tier="{tier}"'
        made[f'kvcache_{metric}{{{source}, model="{model}", {label}}}'] = values
    return made


def pinned(name, share, **series):
    return pod(name, tier_pinned_ratio__device=f"{share}x20", **series)


def down(name, reason, model=""):
    source = f'namespace="n", pod="{name}", job="kvgauge", instance="{name}:19840", source="engine"'
    absent = f'kvcache_signal_absent{{{source}, model="{model}", signal="usage", reason="{reason}"}}'
    made = {series: values for series, values in pod(name).items() if series.startswith("up")}
    return made | {f"kvcache_source_up{{{source}}}": "0x20", absent: "1x20"}


def unscraped(name):
    return {f'up{{namespace="n", pod="{name}", job="kvgauge", instance="{name}:19840"}}': "0x20"}


def test_two_pods_at_40_percent_are_40_percent_and_the_silent_ones_are_counted(expect):
    fleet = pinned("a", 0.4) | pinned("b", 0.4) | pod("no-figure") | down("d", "stale") | unscraped("e")
    counts = {"Pods left out": 3, "Sources up": 3, "Sources down": 1, "Sidecars down": 1}
    expect(fleet, {"overview/Pinned": 0.4} | {f"overview/{title}": count for title, count in counts.items()})


def test_a_healthy_fleet_has_a_measured_zero_down_and_an_empty_one_has_no_figure(expect):
    titles = ["overview/Pods left out", "overview/Sources down", "overview/Sidecars down"]
    expect(pinned("a", 0), dict.fromkeys([*titles, "overview/Pinned"], 0))
    expect({'up{job="node"}': "0x20"}, dict.fromkeys(titles))


@pytest.mark.parametrize(
    ("small", "large", "mean"),
    [
        ({"bytes": 1}, {"bytes": 3}, 0.3),
        ({"tokens": 1}, {"tokens": 3}, 0.3),
        ({"bytes": 9, "tokens": 1}, {"tokens": 3}, 0.3),
        ({"bytes": 1}, {"tokens": 3}, 0.5),
        ({}, {"tokens": 3}, 0.5),
        ({"bytes": 0}, {"bytes": 0}, 0.5),
    ],
)
def test_the_mean_is_weighted_by_capacity_only_where_that_drops_nobody(expect, small, large, mean):
    def sizes(units):
        return {f"tier_capacity_{unit}__device": f"{size}x20" for unit, size in units.items()}

    without_a_figure = pod("c", **sizes({"bytes": 1000, "tokens": 1000}))
    fleet = pinned("a", 0.9, **sizes(small)) | pinned("b", 0.1, **sizes(large)) | without_a_figure
    expect(fleet, {"overview/Pinned": mean})


def test_a_source_that_died_two_minutes_ago_is_in_no_stat_and_its_rates_have_ended(expect):
    gauge, counter = "0.5x17 stale", "0+60x17 stale"
    fleet = pod(
        "a",
        tier_pinned_ratio__device=gauge,
        tier_resident_ratio__device=gauge,
        prefix_query_tokens_total=counter,
        prefix_hit_tokens_total__device=counter,
        preemptions_total=counter,
        forecast_query_tokens_total=counter,
        forecast_hit_tokens_total__2=counter,
    )
    titles = [
        "overview/Pinned",
        "overview/Resident",
        "overview/Hit ratio",
        "overview/Preemptions",
        "capacity/At the present size",
        "capacity/At twice",
    ]
    expect(fleet, dict.fromkeys(titles))


def test_an_idle_cache_has_no_hit_ratio_and_one_that_misses_has_0(expect):
    idle = pod("a", prefix_query_tokens_total="500x20", prefix_hit_tokens_total__device="200x20")
    expect(idle, dict.fromkeys(["overview/Hit ratio", *queries("overview/Hit ratio by tier").values()]))
    expect(
        pod("a", prefix_query_tokens_total="0+60x20", prefix_hit_tokens_total__device="0x20"), {"overview/Hit ratio": 0}
    )


def test_the_hit_ratio_is_by_tokens_and_survives_a_restart_and_a_source_with_one_counter(expect):
    busy = pod(
        "a",
        prefix_query_tokens_total="0+900x20",
        prefix_hit_tokens_total__device="0+450x20",
        prefix_hit_tokens_total__host="0+200x20",
    )
    restarted = pod(
        "b", prefix_query_tokens_total="0+100x17 100+100x2", prefix_hit_tokens_total__device="0+50x17 50+50x2"
    )
    halves = pod("c", prefix_query_tokens_total="0+5000x20") | pod("d", prefix_hit_tokens_total__disk="0+5000x20")
    by_tier = queries("overview/Hit ratio by tier")["{{tier}}"]
    expect(busy | restarted | halves, {"overview/Hit ratio": 0.7, by_tier: {'tier="device"': 0.5, 'tier="host"': 0.2}})


def test_choosing_a_model_keeps_its_down_sources_and_those_that_named_none(expect):
    ours = pinned("a", 0.2) | down("b", "stale", "m") | down("c", "not_reported")
    others = pinned("x", 0.9, model="other") | down("y", "stale", "other")
    expect(ours | others, {"overview/Pinned": 0.2, "overview/Sources up": 1, "overview/Sources down": 2}, model="m")


def test_the_table_of_sources_says_who_is_down_and_why(expect):
    fleet = pod("a") | down("b", "stale", "m") | down("c", "not_reported") | unscraped("d")
    states = {"a": "reporting", "b": "stale", "c": "not_reported", "d": "sidecar not scraped"}
    rows = {f'pod="{name}", state="{state}"': int(name == "a") for name, state in states.items()}
    expect(fleet, {f"sum by (pod, state) ({queries('overview/Sources')['A']})": rows})


def test_a_legend_names_a_rank_as_such_and_does_not_repeat_the_pod_as_a_collectors_source(expect):
    series = {
        'kvcache_usage_ratio{pod="a", source="n/a", via="collector", dp_rank="1"}': "0.1x20",
        'kvcache_usage_ratio{pod="b", source="team/b"}': "0.2x20",
        'kvcache_usage_ratio{pod="c", source="pushed", via="collector"}': "0.3x20",
    }
    [query] = queries("overview/Usage by source").values()
    legends = {'where="a", rank="rank 1"': 0.1, 'where="b", source="team/b"': 0.2, 'where="c", source="pushed"': 0.3}
    expect(series, {f"sum by (where, source, rank) ({query})": legends})


def test_a_legend_names_the_pod_or_else_the_instance(expect):
    series = pod("a", usage_ratio="0.1x20") | {'kvcache_usage_ratio{instance="host:19840", source="engine"}': "0.2x20"}
    [query] = queries("overview/Usage by source").values()
    expect(series, {f"sum by (where) ({query})": {'where="a"': 0.1, 'where="host:19840"': 0.2}})


def test_sizes_are_compared_over_the_same_sources(expect):
    def source(name, hits, forecast):
        counters = {f"forecast_hit_tokens_total__{scale}": f"0+{rate}x20" for scale, rate in forecast.items()}
        counters |= {"forecast_query_tokens_total": "0+100x20"} if forecast else {}
        return pod(
            name, prefix_query_tokens_total="0+100x20", prefix_hit_tokens_total__device=f"0+{hits}x20", **counters
        )

    ours, without = source("ours", 40, {0.5: 35, 1: 41, 2: 60}), source("no-forecast", 99, {})
    each_size, _ = queries("capacity/Hit ratio at each size").values()
    forecast, truth = queries("capacity/The forecast beside the truth").values()
    results = {
        "capacity/At the present size": 0.3,
        "capacity/At twice": {'scale="2"': 0.7},
        "capacity/At half": None,
        each_size: {'scale="2"': 0.7},
        truth: 0.4,
        forecast: {'scale="1"': 0.41},
    }
    expect(ours | source("vllm", 20, {2: 80}) | without, results)
    expect(ours | without, {"capacity/At half": {'scale="0.5"': 0.35}, "capacity/At the present size": 0.4})
    expect(without, {"capacity/At the present size": 0.99})


def test_a_size_that_joined_late_is_left_out_until_it_covers_the_time_shown(expect):
    lookups, late = "0+100x20", "_x17 1700+90x3"
    fleet = pod(
        "a",
        forecast_query_tokens_total=lookups,
        forecast_hit_tokens_total__2="0+60x20",
        forecast_hit_tokens_total__8=late,
    )
    expect(fleet, {"capacity/At twice": {'scale="2"': 0.6}, "capacity/At 8 times": None})


def test_twice_the_device_stands_beside_twice_the_host_for_the_sources_with_both(expect):
    def source(name, now, twice, **tiers):
        rates = {"query_tokens_total": 100, "actual_hit_tokens_total": now, "hit_tokens_total__2": twice}
        series = pod(name, **{f"forecast_{metric}": f"0+{rate}x20" for metric, rate in rates.items()})
        [labelled] = [each for each in series if "forecast_hit" in each]
        for tier, rate in tiers.items():
            series[labelled.replace("hit_tokens_total{", f'tier_hit_tokens_total{{tier="{tier}", ')] = f"0+{rate}x20"
        return series

    # The scales of our own engine multiply all of its tiers.
    fleet = source("vllm", 20, 40, host=50) | source("ours", 40, 99, device=50, host=70) | source("no-host", 1, 2)
    ratios = {"With a host tier, now": 0.3, "Twice the device": 0.45, "Twice the host": 0.6}
    expect(fleet, {f"capacity/{title}": share for title, share in ratios.items()})
    expect(source("no-host", 1, 2), {f"capacity/{title}": None for title in ratios})


def test_a_forecast_is_likely_low_where_requests_queue_or_are_preempted(expect):
    def source(name, waiting="0x20", preemptions="7x20", lookups="0+100x20"):
        series = pod(name, sequences=waiting, preemptions_total=preemptions, forecast_query_tokens_total=lookups)
        return {each.replace("sequences{", 'sequences{state="waiting", '): values for each, values in series.items()}

    calm = source("calm") | source("no-forecast", waiting="9x20", lookups="_x20")
    busy = source("queued", waiting="0x18 3 0") | source("preempted", preemptions="0+1x20")
    expect(calm, {"capacity/Forecasts likely low": 0})
    expect(calm | busy, {"capacity/Forecasts likely low": 2})


def test_a_cache_that_removes_nothing_has_no_lifetime(expect):
    def buckets(step):
        name = "kvcache_tier_block_lifetime_seconds_bucket"
        counts = {"15.0": 0, "60.0": step, "+Inf": step}
        return {f'{name}{{tier="device", le="{bound}"}}': f"9+{count}x20" for bound, count in counts.items()}

    median = queries("capacity/Block lifetime")["{{tier}} median"]
    expect(buckets(0), {median: None})
    expect(buckets(10), {median: {'tier="device"': 37.5}})


def test_layers_sort_by_number(expect):
    layers = {"7": "007", "12": "012", "127": "127", "overflow": "overflow"}
    series = {f'kvcache_layer_tier_bytes{{tier="device", layer="{layer}"}}': "5x20" for layer in layers}
    rows = {f'layer="{padded}"': 5 for padded in layers.values()}
    expect(series, {queries("layers/Where each layer lives")["A"]: rows, "layers/Layers reported": 3})


def test_the_keda_example_gets_one_series_or_an_error(expect):
    spec = yaml.safe_load((ROOT / "helm/examples/keda.yaml").read_text())["spec"]
    [trigger] = spec["triggers"]
    assert (trigger["metadata"]["ignoreNullValues"], spec["fallback"]["behavior"]) == (
        "false",
        "currentReplicasIfHigher",
    )
    query = trigger["metadata"]["query"].replace('"inference"', '"n"')
    silent = down("vllm-kvgauge-c", "unreachable") | pinned("another", 0.1)
    expect(pinned("vllm-kvgauge-a", 0.9) | pinned("vllm-kvgauge-b", 0.7) | silent, {query: 0.8})
    expect(silent, {query: None})
