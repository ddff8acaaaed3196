"""The traps in each engine's page that the captures do not show."""

import pytest

from kvgauge.collectors.upstream import PageHistory
from tests.collectors.support import CAPACITY, HITS, PINNED, QUERIES, RESIDENT, USAGE, hit_ratios, scrape
from tests.support.upstream import capture

OLD, NEW = "vllm:gpu_cache_usage_perc 0.25\n", "vllm:kv_cache_usage_perc 0.25\n"
RUNNING = "vllm:num_requests_running 1\n"


@pytest.mark.parametrize("usage", [OLD, NEW, OLD + NEW])
def test_vllms_usage_has_one_series_under_either_name(usage):
    page = scrape(RUNNING + usage)
    assert (page.value(USAGE), page.by("tier", PINNED), page.find(RESIDENT)) == (0.25, {"device": 0.25}, [])
    assert page.reason("usage") is None


def test_vllm_without_a_usage_has_a_reason():
    page = scrape(RUNNING)
    assert (page.value(USAGE), page.find(PINNED), page.reason("usage")) == (None, [], "not_reported")


@pytest.mark.parametrize("value", ["NaN", "1.7", "-1", "+Inf"])
def test_a_usage_out_of_range_is_absent_and_the_rest_is_kept(value):
    page = scrape(f"{RUNNING}vllm:kv_cache_usage_perc {value}")
    assert (page.value(USAGE), page.find(PINNED), page.reason("usage")) == (None, [], "invalid")
    assert page.value("kvcache_sequences", state="active") == 1


def vllm(queries=1000, hits=600, prompt=1000, waiting=0, more=""):
    return f"""
        vllm:num_requests_waiting {waiting}
        vllm:prompt_tokens_total {prompt}
        vllm:prefix_cache_queries_total {queries}
        vllm:prefix_cache_hits_total {hits}
        {more}
    """


def by_source(device, host):
    name = "vllm:prompt_tokens_cached_by_source_total"
    return f'{name}{{source="device"}} {device}\n{name}{{source="host"}} {host}\n{name}{{source="disk"}} 0'


@pytest.mark.parametrize("external_queries", [400, 1000])
def test_external_hits_share_the_local_denominator(external_queries):
    external = f"vllm:external_prefix_cache_queries_total {external_queries}\nvllm:external_prefix_cache_hits_total 200"
    assert hit_ratios(scrape(vllm(more=external))) == {"device": 0.6, "unknown": 0.2}


def test_vllms_hits_by_tier_name_no_tier_that_it_lacks():
    assert hit_ratios(scrape(vllm(more=by_source(600, 200)))) == {"device": 0.6, "host": 0.2}


def test_a_counter_keeps_its_origin_until_the_engine_restarts():
    history = PageHistory("main")
    scrape(vllm(), history)
    assert scrape(vllm(2000, 900, 2000, more=by_source(100, 5)), history).by("tier", HITS) == {"device": 900}
    assert scrape(vllm(200, 90, 200, more=by_source(90, 5)), history).by("tier", HITS) == {"device": 90, "host": 5}


def test_recounted_lookups_are_unreliable_until_the_engine_restarts():
    history = PageHistory("main")

    def hits(*counts, **more):
        page = scrape(vllm(*counts, **more), history)
        return page.value(QUERIES), page.value(HITS), page.reason("prefix_hits")

    assert hits(9000, 600, 1000) == (9000, 600, None)  # Under 10,000 ahead.
    assert hits(50_000, 600, 1000, waiting=1) == (50_000, 600, None)  # It may be one long prompt that waits.
    assert hits(50_000, 600, 1000) == (None, None, "unreliable")
    assert hits(950_000, 700, 901_000) == (None, None, "unreliable")
    assert hits(100, 0, 100) == (100, 0, None)


def config(**labels):
    pairs = ",".join(f'{name}="{value}"' for name, value in labels.items())
    return f"vllm:cache_config_info{{{pairs}}} 1\n"


@pytest.mark.parametrize(("queries", "reason"), [(60_000, None), (600_000, "unreliable")])
def test_a_long_prompt_in_prefill_is_not_a_recount(queries, reason):
    running = RUNNING + config(block_size=16, num_gpu_blocks=4000)
    assert scrape(vllm(queries, 0, prompt=0, more=running)).reason("prefix_hits") == reason


def test_a_page_of_the_same_process_without_its_counters_is_no_restart():
    history, started = PageHistory("main"), "process_start_time_seconds 1e9\n"
    scrape(started + vllm(), history)
    assert scrape(started + RUNNING, history).reason("prefix_hits") == "invalid"
    assert scrape(started + vllm(more=by_source(5, 5)), history).by("tier", HITS) == {"device": 600}
    assert history.restarts == 0


@pytest.mark.parametrize("page", [vllm(queries="NaN"), vllm(hits=-1), "sglang:prompt_tokens_total NaN"])
def test_a_broken_counter_is_invalid(page):
    assert (scrape(page).find(HITS), scrape(page).reason("prefix_hits")) == ([], "invalid")


@pytest.mark.parametrize(("queries", "ratios", "reason"), [(1000, {"unknown": 0.4}, None), (0, {}, "disabled")])
def test_with_prefix_caching_off_a_connectors_hits_still_count(queries, ratios, reason):
    external = (
        f"vllm:external_prefix_cache_queries_total {queries}\nvllm:external_prefix_cache_hits_total {queries * 0.4}"
    )
    page = scrape(vllm(0, 0, more=config(enable_prefix_caching="False") + external))
    assert (hit_ratios(page), page.reason("prefix_hits"), page.reason("forecast")) == (ratios, reason, "disabled")


def test_the_stated_capacity_wins_and_bytes_are_never_guessed():
    page = scrape(config(engine=0, block_size=16, num_gpu_blocks=1000, kv_cache_size_tokens=9000))
    assert (page.by("tier", CAPACITY), page.find("kvcache_tier_capacity_bytes")) == ({"device": 9000}, [])


def test_an_old_vllm_counts_hits_in_blocks():
    old = "vllm:gpu_prefix_cache_queries_total 10\nvllm:gpu_prefix_cache_hits_total 4"
    page = scrape(config(block_size=16) + old)
    assert (page.value(QUERIES), page.value(HITS)) == (160, 64)


def test_prefix_caching_switched_off_is_not_a_hit_ratio_of_0():
    page = scrape(vllm(0, 0, more=config(enable_prefix_caching="False")))
    assert (page.value(QUERIES), page.value(HITS), page.reason("prefix_hits")) == (None, None, "disabled")
    assert page.find("kvcache_source_info", prefix_cache_backend="none")


def test_v0s_hit_rate_and_missing_swap_space_are_dropped():
    page = scrape(OLD + config(num_cpu_blocks=0) + "vllm:gpu_prefix_cache_hit_rate 0.5\nvllm:cpu_cache_usage_perc 0")
    assert (page.find(HITS), page.reason("prefix_hits"), page.find(tier="host")) == ([], "unsupported", [])


def test_vllms_host_usage_is_pinned_space():
    offload = "vllm:kv_offload_cpu_cache_usage_perc 0\nvllm:kv_offload_load_bytes_total 4096"
    page = scrape(NEW + offload + "\nvllm:kv_offload_store_bytes_total 8192")
    assert (page.value(PINNED, tier="host"), page.find(RESIDENT)) == (0, [])
    assert page.value("kvcache_transfer_bytes_total") == 12288
    assert [each.metric for each in page.sources[0].advice.misleading] == ["vllm:kv_offload_cpu_cache_usage_perc"]


LMCACHE = """
    lmcache:num_lookup_tokens_total{worker_id="0"} 1000
    lmcache:num_lookup_hits_total{worker_id="0"} 100
    lmcache:num_lookup_tokens_total{worker_id="1"} 1000
    lmcache:num_lookup_hits_total{worker_id="1"} 100
    lmcache:num_requested_tokens_total{worker_id="0"} 100
    lmcache:num_hit_tokens_total{worker_id="0"} 100
    lmcache:retrieve_hit_rate{worker_id="0"} 1
    lmcache:local_cache_usage{worker_id="0"} 4096
    lmcache:local_cache_usage{worker_id="1"} 4096
    lmcache:local_storage_usage{worker_id="0"} 0
"""


def test_lmcache_counts_lookups_once_and_every_workers_bytes():
    page = scrape(LMCACHE)
    assert (page.value(QUERIES), hit_ratios(page)) == (1000, {"unknown": 0.1})
    assert page.by("tier", "kvcache_tier_bytes") == {"host": 8192}
    assert [(each.shown, each.true) for each in page.sources[0].advice.misleading] == [(1, 0.1)]


def test_lmcache_on_vllms_page_adds_its_bytes_and_no_hit():
    page = scrape(vllm(more="vllm:external_prefix_cache_hits_total 100" + LMCACHE))
    assert hit_ratios(page) == {"device": 0.6, "unknown": 0.1}
    assert page.by("tier", "kvcache_tier_bytes") == {"host": 8192}
    assert page.by("backend", "kvcache_source_info") == {"vllm": 1}


def test_lmcaches_server():
    lookups = "lmcache_mp_lookup_requested_tokens_total 1000\n"
    assert hit_ratios(scrape(lookups)) == {"unknown": 0}
    page = scrape(f"""{lookups}
        lmcache_mp_lookup_hit_tokens_total 300
        lmcache_mp_lookup_hit_l1_tokens_total 200
        lmcache_mp_lookup_hit_l2_tokens_total 100
        lmcache_mp_l1_usage_ratio 0.5
    """)
    assert (hit_ratios(page), page.by("tier", RESIDENT)) == ({"host": 0.2, "unknown": 0.1}, {"host": 0.5})


def test_lmdeploys_usage_is_claimed_as_neither_pinned_nor_resident():
    page = scrape(capture("lmdeploy-0.18.0", "1-loaded"))
    assert (page.value(USAGE), page.find(PINNED), page.find(RESIDENT)) == (0.375, [], [])


TENSORRT = """
    trtllm_kv_cache_utilization{model_name="m"} 0.25
    trtllm_kv_cache_hit_rate{model_name="m"} 0.99
    trtllm_kv_cache_max_blocks{model_name="m"} 100
    trtllm_kv_cache_tokens_per_block{model_name="m"} 32
    trtllm_kv_cache_missed_blocks_total{model_name="m"} 30
"""


def test_tensorrt_llm():
    assert hit_ratios(scrape(TENSORRT)) == {"unknown": 0}
    page = scrape(TENSORRT + 'trtllm_kv_cache_reused_blocks_total{model_name="m"} 10')
    assert (page.value(PINNED, model="m"), page.value(CAPACITY), page.value(QUERIES)) == (0.25, 3200, 1280)
    assert hit_ratios(page) == {"unknown": 0.25}


def test_tensorrt_llm_without_its_iteration_statistics_names_the_switch():
    page = scrape("trtllm_request_success_total 3")
    assert (page.value(USAGE), page.reason("usage")) == (None, "disabled")
    assert "enable_iter_perf_stats" in page.sources[0].advice.fixes["usage"]


def test_llama_cpps_prompt_tokens_leave_the_cached_ones_out():
    page = scrape("llamacpp:prompt_tokens_total 600\nllamacpp:prompt_tokens_cached_total 400")
    assert (hit_ratios(page), page.reason("usage")) == ({"unknown": 0.4}, "unsupported")
