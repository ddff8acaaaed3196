"""What the Misses dashboard shows for chosen series, by Prometheus's own engine."""

from typing import get_args

from kvgauge.reports.types import MissCause
from tests.dashboards.support import PANELS, queries

HIT_SHARE, CAUSE_SHARES = queries("misses/Share of prompt tokens by outcome").values()
HIT_TOKENS, CAUSE_TOKENS = queries("misses/Prompt tokens by outcome").values()


def labels(pod, model="m", via=""):
    instance, source = ("collector", f"n/{pod}") if via else (pod, "engine")
    return f'namespace="n", pod="{pod}", instance="{instance}", source="{source}", model="{model}", via="{via}"'


def replica(pod, tracked, *, model="m", via="", **causes):
    """A number is a steady count of tokens a minute, and text is the samples themselves."""
    own = labels(pod, model, via)
    series = {f'kvcache_miss_tokens_total{{{own}, cause="{cause}"}}': each for cause, each in causes.items()}
    series[f"kvcache_miss_query_tokens_total{{{own}}}"] = tracked
    return {name: each if isinstance(each, str) else f"0+{each}x20" for name, each in series.items()}


def by_cause(**values):
    return {f'cause="{cause}"': value for cause, value in values.items()}


def test_every_cause_has_a_figure_and_a_graph():
    for cause in get_args(MissCause):
        kinds = {panel["type"] for panel in PANELS.values() if f'cause="{cause}"' in panel["targets"][0]["expr"]}
        assert kinds == {"stat", "timeseries"}


def test_shares_are_by_tokens_and_a_cause_that_nobody_measures_has_no_figure(expect):
    fleet = replica("a", 900, evicted=90, cleared=0, first_seen=180) | replica("b", 100, evicted=60, first_seen=20)
    untracked = {f"kvcache_prefix_query_tokens_total{{{labels('c')}}}": "0+9000x20"}
    [by_replica] = queries("misses/Evicted, for each replica").values()
    results = {
        HIT_SHARE: 0.65,
        CAUSE_SHARES: by_cause(evicted=0.15, cleared=0, first_seen=0.2),
        f"sum by (where) ({by_replica})": {'where="a"': 0.1, 'where="b"': 0.6},
        "misses/Hit": 0.65,
        "misses/Cleared": 0,
        "misses/On another replica": None,
        "misses/Changed prefix, for each replica": None,
        "misses/Replicas that measure each cause": by_cause(evicted=2, cleared=1, first_seen=2),
    }
    expect(fleet | untracked, results)


def test_an_idle_replica_has_no_shares_and_one_without_causes_has_no_hits(expect):
    expect(replica("a", "500x20", evicted="100x20"), {HIT_SHARE: None, CAUSE_SHARES: None, HIT_TOKENS: 0})
    expect(replica("a", 100), {HIT_SHARE: None, HIT_TOKENS: None})


def test_replicas_that_leave_arrive_and_restart_make_no_spike(expect):
    fleet = (
        replica("stays", 600, evicted=120)
        | replica("left", "0+6000x17 stale", evicted="0+6000x17 stale")
        | replica("found-late", "_x18 9000000+600x2", evicted="_x18 8000000+120x2")
        | replica("restarted", "0+600x17 600+600x2", evicted="0+120x17 120+120x2")
    )
    # The one that was found late counts for two minutes, and Prometheus adds half a step.
    expect(fleet, {HIT_SHARE: 0.8, CAUSE_SHARES: by_cause(evicted=0.2), CAUSE_TOKENS: by_cause(evicted=5)})


def test_a_cause_that_begins_or_ends_within_the_window_is_never_taken_for_hits(expect):
    begins = replica("a", 100, other_replica="_x17 0+40x3", first_seen="0+50x17 860+10x2")
    ends = replica("a", 100, other_replica="0+40x18 stale", first_seen="0+10x18 230 280")
    near_half = f"abs({HIT_SHARE} - 0.5) < bool 0.1"  # A rate is extended by half a step at either end of its samples.
    expect(begins, {near_half: 1, "misses/On another replica": 0.06})
    expect(ends, {near_half: 1, "misses/On another replica": None})


def test_a_collector_takes_the_place_of_the_sidecar_for_the_pods_that_it_tracks(expect):
    def absent(pod, reason, via=""):
        return {f'kvcache_signal_absent{{{labels(pod, via=via)}, signal="miss_causes", reason="{reason}"}}': "1x20"}

    fleet = (
        replica("both", 600, first_seen=300)
        | replica("both", 600, via="collector", other_replica=240, first_seen=60)
        | replica("warming", 600, first_seen=60)
        | absent("warming", "warming_up", "collector")
        | replica("no-events", 600, via="collector", other_replica=0, first_seen=60)
        | absent("no-events", "disabled")
    )
    why = f"sum by (pod, reason) ({queries('misses/Why causes are absent')['A']})"
    tokens = by_cause(other_replica=4, first_seen=3)
    expect(fleet, {HIT_TOKENS: 23, CAUSE_TOKENS: tokens, why: {'pod="warming", reason="warming_up"': 1}})


def test_prefill_seconds_take_each_models_own_cost(expect):
    def cost(pod, model, seconds):
        rates = {"seconds": seconds, "tokens": 1000}
        return {f"kvcache_prefill_{unit}_total{{{labels(pod, model)}}}": f"0+{n}x20" for unit, n in rates.items()}

    small = replica("a", 6000, model="small", evicted=600) | cost("a", "small", 1)
    large = replica("b", 6000, model="large", via="collector", evicted=600, cleared=60) | cost("b", "large", 100)
    untimed = replica("c", 6000, model="untimed", evicted=6000, first_seen=0)
    expect(small | large | untimed, {"misses/Estimated prefill seconds by cause": by_cause(evicted=1.01, cleared=0.1)})


def test_prompts_that_do_not_change_have_no_position(expect):
    def buckets(step):
        name, counts = "kvcache_changed_prefix_position_tokens_bucket", {"32.0": 0, "64.0": step, "+Inf": step}
        return {f'{name}{{{labels("a")}, le="{bound}"}}': f"9+{count}x20" for bound, count in counts.items()}

    median = queries("misses/Where prompts change")["median"]
    expect(replica("a", 100) | buckets(0), {median: None})
    expect(replica("a", 100) | buckets(10), {median: 48})
