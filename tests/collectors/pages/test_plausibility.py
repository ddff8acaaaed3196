"""Impossible figures are absent, and return when the evidence against them ends."""

import pytest

from kvgauge.collectors.upstream import PageHistory
from tests.collectors.support import CAPACITY, HITS, PINNED, QUERIES, USAGE, config, hit_ratios, scrape, vllm


class Traffic:
    """A vLLM whose counters grow by what each call gives. A call returns the reason that its hits are absent."""

    def __init__(self, more=""):
        self._history, self._totals, self._more = PageHistory("main"), [0] * 4, more

    def __call__(self, queries, hits, prompts, preemptions=0, running=0):
        self._totals = [sum(pair) for pair in zip(self._totals, (queries, hits, prompts, preemptions), strict=True)]
        more = f"vllm:num_preemptions_total {self._totals[3]}\nvllm:num_requests_running {running}\n{self._more}"
        self.page = scrape(vllm(*self._totals[:3], more=more), self._history)
        return self.page.reason("prefix_hits")


def test_a_cancelled_prompt_on_a_fresh_engine_is_no_recount():
    grow = Traffic()
    assert [grow(12_000, 0, 0), grow(500, 200, 500), grow(50_000_000, 9_000_000, 50_000_000)] == [None] * 3


def test_cancelled_prompts_now_and_then_are_no_recount():
    grow = Traffic()
    for _ in range(5):
        assert [grow(20_000, 9000, 20_000) for _ in range(4)] + [grow(90_000, 2000, 0)] == [None] * 5


@pytest.mark.parametrize(
    ("stretch", "reasons"),
    [
        ((150_000, 45_000, 100_000, 9), ["unreliable"] * 3),  # Preempted requests hit their own blocks.
        ((150_000, 45_000, 100_000), [None, None, "unreliable"]),  # A waiting request is counted at every step.
        ((100_000, 150_000, 100_000), ["unreliable"] * 3),
    ],
)
def test_counters_that_part_are_distrusted_until_they_agree_again(stretch, reasons):
    grow = Traffic()
    assert grow(10**7, 10**6, 10**7) is None
    assert [grow(*stretch) for _ in range(3)] == reasons
    assert [grow(0, 0, 0), grow(6000, 0, 6000), grow(6000, 0, 6000)] == ["unreliable", "unreliable", None]
    assert grow.page.value(QUERIES) == 10**7 + 3 * stretch[0] + 12_000
    assert grow(*stretch) == "unreliable"


def test_a_recount_that_no_cancellation_could_explain_is_distrusted_at_once():
    grow = Traffic(config(block_size=16, num_gpu_blocks=2000))
    assert [grow(50_000, 0, 50_000), grow(2_950_000, 2_000_000, 50_000, running=5)] == [None, "unreliable"]
    assert Traffic(config(block_size=16, num_gpu_blocks=1500))(874_960, 270_000, 600_000) == "unreliable"


def test_a_release_that_counts_lookups_once_keeps_its_hits_through_steady_cancellations():
    grow = Traffic('vllm:prompt_tokens_cached_by_source_total{source="device"} 5')
    assert [grow(260_000, 0, 200_000, preemptions=1) for _ in range(9)] == [None] * 9


def test_an_engine_that_misses_a_page_is_still_doubted():
    history, other = PageHistory("main"), 'trtllm_kv_cache_utilization{instance="b"} 0\n'
    page = 'trtllm_kv_cache_utilization{{instance="a"}} {}\ntrtllm_num_requests_running{{instance="a"}} {}'
    shown = [
        scrape(other + text, history).by("dp_rank", USAGE) for text in (page.format(0.75, 0), "", page.format(0.8, 2))
    ]
    assert shown == [{"b": 0}] * 3


def test_a_restart_ends_distrust():
    history = PageHistory("main")
    assert [scrape(vllm(*counts), history).reason("prefix_hits") for counts in [(50_000, 600, 1000), (9, 0, 9)]] == [
        "unreliable",
        None,
    ]


@pytest.mark.parametrize(("queries", "reason"), [(60_000, None), (600_000, "unreliable")])
def test_a_long_prompt_in_prefill_is_no_recount(queries, reason):
    assert Traffic(config(block_size=16, num_gpu_blocks=4000))(queries, 0, 0, running=1) == reason


def test_an_engine_that_is_never_idle_is_judged_too():
    grow = Traffic(config(block_size=16, num_gpu_blocks=4000))
    assert [grow(30_000, 9000, 20_000, 1, running=8) for _ in range(9)][-2:] == ["unreliable"] * 2


@pytest.mark.parametrize(
    "page",
    [
        "vllm:prefix_cache_queries_total {queries}\nvllm:prefix_cache_hits_total {hits}",
        "sglang:prompt_tokens_total {queries}\nsglang:cached_tokens_total {hits}",
        "lmdeploy:prompt_tokens_total {queries}\nlmdeploy:cached_tokens_total {hits}",
        "lmcache:num_lookup_tokens_total {queries}\nlmcache:num_lookup_hits_total {hits}",
        "lmcache_mp_lookup_requested_tokens_total {queries}\nlmcache_mp_lookup_hit_tokens_total {hits}",
        "trtllm_prompt_tokens_total {queries}\ntrtllm_prompt_cached_tokens_total {hits}",
    ],
)
def test_more_hits_than_lookups_on_any_engine(page):
    history = PageHistory("main")
    before, after = (scrape(page.format(queries=queries, hits=101), history) for queries in (100, 101))
    assert (before.find(QUERIES), before.find(HITS), before.reason("prefix_hits")) == ([], [], "unreliable")
    assert (after.value(QUERIES), after.value(HITS)) == (101, 101)


SGLANG, RECENT = "sglang:prompt_tokens_total 1000\n", "sglang:max_total_num_tokens 9\n"
TENSORRT = "trtllm_kv_cache_tokens_per_block 32\ntrtllm_kv_cache_missed_blocks_total 30\n"


@pytest.mark.parametrize(
    ("text", "hits", "reason"),
    [
        (SGLANG + RECENT, 0, None),
        (SGLANG + "# TYPE sglang:cached_tokens_total counter", 0, None),
        (SGLANG + "sglang:cache_hit_rate 0", None, "not_reported"),
        (SGLANG + RECENT + "sglang:cache_hit_rate 0.3", None, "unreliable"),
        (SGLANG + RECENT + 'sglang:realtime_tokens_total{mode="prefill_cache"} 5', None, "unreliable"),
        (TENSORRT + "trtllm_kv_cache_hit_rate 0", 0, None),
        (TENSORRT + "trtllm_kv_cache_hit_rate 0.3", None, "unreliable"),
        ("vllm:prefix_cache_queries_total 1000", None, "not_reported"),
        ("ray_vllm_prefix_cache_queries_total 1000", None, "not_reported"),
    ],
)
def test_a_missing_counter_of_hits_is_0_only_where_the_page_shows_it(text, hits, reason):
    assert (scrape(text).value(HITS), scrape(text).reason("prefix_hits")) == (hits, reason)


def test_one_engines_counter_does_not_show_that_another_would_have_it():
    prompts = "".join(f'sglang:prompt_tokens_total{{instance="{name}"}} 1000\n' for name in ("old", "new"))
    assert scrape(prompts + 'sglang:cached_tokens_total{instance="new"} 5').by("dp_rank", HITS) == {"new": 5}


def test_a_hit_that_a_gauge_showed_once_rules_out_0_until_the_counter_appears():
    history = PageHistory("main")
    pages = ["sglang:cache_hit_rate 0.3", "sglang:cache_hit_rate 0", "sglang:cached_tokens_total 5"]
    assert [scrape(SGLANG + RECENT + text, history).value(HITS) for text in pages] == [None, None, 5]


@pytest.mark.parametrize(
    ("gauge", "cached", "listed"), [(0.05, 800, []), (1, 800, []), (0, 800, [(0, None)]), (0, 0, [])]
)
def test_a_gauge_of_recent_hits_is_never_corrected_by_the_lifetime_ratio(gauge, cached, listed):
    text = f"sglang:prompt_tokens_total 1000\nsglang:cached_tokens_total {cached}\nsglang:cache_hit_rate {gauge}"
    assert [(each.shown, each.true) for each in scrape(text).sources[0].advice.misleading] == listed


LONG_PROMPTS = "vllm:request_prompt_tokens_count 2\nvllm:request_prompt_tokens_sum 40000"


@pytest.mark.parametrize(
    ("labels", "more", "capacity"),
    [
        ({"mamba_block_size": None}, "", 1600),
        ({"mamba_block_size": 16}, "", None),
        ({"mamba_page_size_padded": 4096}, "", None),
        ({"mamba_block_size": 16, "kv_cache_size_tokens": 50_000}, "", 50_000),
        ({}, LONG_PROMPTS, None),
        ({"sliding_window": 512}, LONG_PROMPTS, 1600),
    ],
)
def test_a_capacity_from_a_stale_block_size(labels, more, capacity):
    page = scrape(config(block_size=16, num_gpu_blocks=100, **labels) + more)
    assert (page.value(CAPACITY), page.reason("capacity")) == (capacity, None if capacity else "unreliable")


HOST_POOL = "trtllm_kv_cache_host_utilization 0"


@pytest.mark.parametrize(
    ("more", "steps"),
    [
        (HOST_POOL, [(0.8, 3, None), (0.75, 0, None), (0.8, 3, None)]),
        (HOST_POOL, [(0.4, 3, None), (0, 0, 0), (0.4, 3, 0.4)]),
        (HOST_POOL.replace(" 0", '{dp_rank="0"} 0'), [(0.4, 3, 0.4), (0.3, 0, None)]),
        ("", [(0.02, 0, 0.02), (0.95, 9, 0.95)]),
        (HOST_POOL, [(0.02, 0, None), (0.95, 9, None)]),
        ("", [(0.8, 3, 0.8), (0.75, 0, None), (0.8, 3, None), (0.2, 1, 0.2), (0.8, 3, 0.8)]),
    ],
)
def test_host_blocks_are_not_pinned_blocks_of_the_device(more, steps):
    history, blocks = PageHistory("main"), "trtllm_kv_cache_max_blocks 10\ntrtllm_kv_cache_tokens_per_block 10\n"
    for shown, running, true in steps:
        page = scrape(
            f"{blocks}trtllm_kv_cache_utilization {shown}\ntrtllm_num_requests_running {running}\n{more}", history
        )
        assert (page.value(USAGE), page.value(PINNED, tier="device")) == (true, true)
        assert page.value(CAPACITY) == (None if true is None else 100)


def external(hits, queries=80_000, **by_source):
    lines = [f"vllm:external_prefix_cache_hits_total {hits}", f"vllm:external_prefix_cache_queries_total {queries}"]
    lines += [f'vllm:prompt_tokens_cached_by_source_total{{source="{name}"}} {n}' for name, n in by_source.items()]
    return "\n".join(lines) + "\n"


NIXL, IDLE_NIXL = "vllm:nixl_bytes_transferred_count 9\n", "vllm:nixl_bytes_transferred_count 0\n"
OFFLOAD = "vllm:kv_offload_cpu_cache_usage_perc 0\n"
PEERS = 'vllm:kv_offload_tiering_chunk_queries_total{tier="1:p2p"} 9\n'


@pytest.mark.parametrize(
    ("more", "ratios"),
    [
        (external(80_000) + NIXL, {"device": 0.2}),
        (external(80_000) + NIXL + OFFLOAD, {}),
        (external(80_000), {}),  # A connector without metrics that never misses.
        (external(79_000), {}),
        (external(30_000, device=20_000, p2p=30_000), {"device": 0.2}),
        (external(30_000), {"device": 0.2, "unknown": 0.3}),
        (external(30_000) + IDLE_NIXL + OFFLOAD, {"device": 0.2, "unknown": 0.3}),  # A prefill node.
        (external(30_000) + IDLE_NIXL, {"device": 0.2, "unknown": 0.3}),
        (external(80_000) + IDLE_NIXL, {"device": 0.2}),  # The transfers are counted a moment later.
        (external(30_000, device=20_000, host=30_000) + NIXL + OFFLOAD, {"device": 0.2, "host": 0.3}),
        (external(80_000) + OFFLOAD, {"device": 0.2, "unknown": 0.8}),
        (external(80_000, device=20_000, host=30_000, p2p=50_000) + NIXL + OFFLOAD, {"device": 0.2, "host": 0.3}),
        (external(30_000, device=20_000, p2p=30_000) + PEERS, {"device": 0.2, "remote": 0.3}),
        (external(80_000, device=20_000, p2p=80_000) + NIXL + PEERS, {}),
        (external(80_000) + NIXL + config(enable_prefix_caching=False), {}),
    ],
)
def test_a_prefill_nodes_hand_off_is_no_reuse(more, ratios):
    page = scrape(vllm(100_000, 20_000, 100_000, more=more))
    assert hit_ratios(page) == ratios
    assert bool(page.reason("prefix_hits")) != bool(ratios)


@pytest.mark.parametrize(("role", "hits"), [("prefill", 400), ("unified", 400), ("decode", None)])
def test_sglangs_decode_node_does_not_repeat_its_prefill_nodes_hits(role, hits):
    labels = f'{{engine_type="{role}"}}'
    assert (
        scrape(f"sglang:prompt_tokens_total{labels} 1000\nsglang:cached_tokens_total{labels} 400").value(HITS) == hits
    )
