"""The traps in each engine's page that the captures do not show."""

import pytest

from kvgauge.collectors.upstream import PageHistory
from tests.collectors.support import (
    BYTES,
    CAPACITY,
    HITS,
    PINNED,
    QUERIES,
    RESIDENT,
    USAGE,
    config,
    hit_ratios,
    scrape,
    vllm,
    warnings_of,
)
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


def test_a_capacity_that_no_number_can_hold_is_absent_and_the_rest_is_kept():
    page = scrape(NEW + config(block_size=10**18, num_gpu_blocks=10**18))
    assert (page.value(USAGE), page.value(CAPACITY)) == (0.25, None)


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
    assert [(each.shown, each.true) for each in page.sources[0].advice.misleading] == [(1, None)]


def test_lmcache_on_vllms_page_adds_its_bytes_and_no_hit():
    page = scrape(vllm(more="vllm:external_prefix_cache_hits_total 100" + LMCACHE))
    assert hit_ratios(page) == {"device": 0.6, "unknown": 0.1}
    assert page.by("tier", "kvcache_tier_bytes") == {"host": 8192}
    assert page.by("backend", "kvcache_source_info") == {"vllm": 1}


SERVER_HITS = """
    lmcache_mp_lookup_requested_tokens_total{model_name="a",cache_salt="x"} 600
    lmcache_mp_lookup_requested_tokens_total{model_name="b"} 400
    lmcache_mp_lookup_hit_tokens_total 300
    lmcache_mp_lookup_hit_l1_tokens_total 200
    lmcache_mp_lookup_hit_l2_tokens_total 100
"""


def pool(backend, fill, held, tag="a"):
    labels = f'{{backend="{backend}",l1_tag="{tag}"}}'
    return f"lmcache_mp_l1_usage_ratio{labels} {fill}\nlmcache_mp_l1_memory_usage_bytes{labels} {held}\n"


def stores(**sizes):
    return "".join(f'lmcache_mp_l2_usage_bytes{{l2_name="{name}"}} {size}\n' for name, size in sizes.items())


def test_lmcaches_server_without_labels_has_host_memory():
    page = scrape(SERVER_HITS + "lmcache_mp_l1_usage_ratio 0.5")
    assert (hit_ratios(page), page.by("tier", RESIDENT)) == ({"host": 0.2, "unknown": 0.1}, {"host": 0.5})
    assert scrape("lmcache_mp_lookup_requested_tokens_total 1000").find(HITS) == []


@pytest.mark.parametrize(
    ("pools", "fills", "held", "hits"),
    [
        (
            pool("gds", 0.9, 900) + pool("dram", 0.1, 10),
            {"disk": 0.9, "host": 0.1},
            {"disk": 900, "host": 10},
            "unknown",
        ),
        (pool("gds", 0.9, 900), {"disk": 0.9}, {"disk": 900}, "disk"),
        (pool("dram", 1, 100) + pool("devdax", 0.5, 150, "b"), {"host": 0.625}, {"host": 250}, "host"),
        (pool("dram", 1, 100) + pool("dram", 0, 0, "b"), {}, {"host": 100}, "host"),
    ],
)
def test_lmcaches_first_level_is_in_the_tier_of_its_medium(pools, fills, held, hits):
    page = scrape(SERVER_HITS + pools + stores(s3=7))
    assert (page.by("tier", RESIDENT), page.by("tier", BYTES)) == (fills, held | {"remote": 7})
    assert hit_ratios(page) == {hits: 0.2, "remote": 0.1}


def test_lmcaches_second_level_is_never_guessed():
    page = scrape(SERVER_HITS + stores(fs=1, raw_block=2, valkey=4, nixl_store=8))
    assert (page.by("tier", BYTES), hit_ratios(page)) == ({"disk": 3, "remote": 4}, {"host": 0.2, "unknown": 0.1})
    assert "nixl_store are left out" in warnings_of(page)


def test_vllms_failures_and_the_bytes_of_all_its_tiers():
    lines = """
        vllm:kv_offload_tiering_promotion_job_failures_total{tier="1:fs"} 1
        vllm:kv_offload_tiering_promotion_job_failures_total{tier="2:obj"} 2
        vllm:kv_offload_tiering_cascade_job_failures_total{tier="1:fs"} 4
        vllm:nixl_num_failed_transfers_total 8
        vllm:nixl_num_failed_notifications_total 8
        vllm:mooncake_store_operation_total{operation="save_put",status="ok"} 1000
        vllm:mooncake_store_operation_total{operation="save_put",status="error"} 16
        lmcache:put_failed_count{worker_id="0"} 32
        lmcache:put_failed_count{worker_id="1"} 64
        vllm:kv_offload_load_bytes_total 1
        vllm:kv_offload_total_bytes_total{transfer_type="CPU_to_GPU"} 1
        vllm:kv_offload_tiering_read_bytes_total{tier="1:fs"} 2
        vllm:kv_offload_tiering_write_bytes_total{tier="1:fs"} 4
    """
    page = scrape(lines)
    assert (page.value("kvcache_failures_total"), page.value("kvcache_transfer_bytes_total")) == (127, 7)
    assert scrape(NEW).find("kvcache_failures_total") == []


@pytest.mark.parametrize(
    ("labels", "lengths", "said"),
    [
        ({"block_size": 2096, "mamba_block_size": 2096}, [900] * 10, "blocks of 2,096 tokens, and 100% of prompts"),
        ({"block_size": 2096, "mamba_block_size": 2096}, [900] * 9 + [90_000], "90% of prompts"),
        ({"block_size": 2096, "mamba_block_size": 2096}, [2050] * 10, "the mean prompt has 2,050"),
        ({"block_size": 2096, "mamba_block_size": 2096}, [9000] * 9 + [10], None),
        ({"block_size": 2096, "mamba_block_size": 2096, "cache_hit_alignment_tokens": 32}, [900] * 10, None),
        ({"block_size": 2096, "mamba_block_size": 2096, "enable_prefix_caching": False}, [900] * 10, None),
        ({"block_size": 2096, "mamba_block_size": 2096}, [], None),
        ({"block_size": 16, "mamba_block_size": None}, [9] * 10, None),
    ],
)
def test_a_hybrid_models_blocks_that_the_usual_prompt_cannot_fill(labels, lengths, said):
    name = "vllm:request_prompt_tokens"
    lines = [
        f'{name}_bucket{{le="{le}"}} {sum(n <= float(le) for n in lengths)}' for le in ("2000.0", "5000.0", "+Inf")
    ]
    lines += [f"{name}_count {len(lengths)}", f"{name}_sum {sum(lengths)}"]
    warnings = warnings_of(scrape(config(**labels) + "\n".join(lines)))
    assert said in warnings if said else not warnings


def test_lmdeploys_usage_is_claimed_as_neither_pinned_nor_resident():
    page = scrape(capture("lmdeploy-0.18.0", "1-loaded"))
    assert (page.value(USAGE), page.find(PINNED), page.find(RESIDENT)) == (0.375, [], [])


TENSORRT = """
    trtllm_kv_cache_utilization{model_name="m"} 0.25
    trtllm_kv_cache_max_blocks{model_name="m"} 100
    trtllm_kv_cache_tokens_per_block{model_name="m"} 32
    trtllm_kv_cache_missed_blocks_total{model_name="m"} 30
"""


def test_tensorrt_llm():
    assert hit_ratios(scrape(TENSORRT)) == {"unknown": 0}
    page = scrape(TENSORRT + 'trtllm_kv_cache_hit_rate 0.99\ntrtllm_kv_cache_reused_blocks_total{model_name="m"} 10')
    assert (page.value(PINNED, model="m"), page.value(CAPACITY), page.value(QUERIES)) == (0.25, 3200, 1280)
    assert hit_ratios(page) == {"unknown": 0.25}


def test_tensorrt_llm_without_its_iteration_statistics_names_the_switch():
    page = scrape("trtllm_request_success_total 3")
    assert (page.value(USAGE), page.reason("usage")) == (None, "disabled")
    assert "enable_iter_perf_stats" in page.sources[0].advice.fixes["usage"]


def test_what_tensorrt_llm_counts_without_a_rank_is_not_repeated_on_each():
    ranks = "".join(f'trtllm_kv_cache_utilization{{dp_rank="{rank}"}} 0.5\n' for rank in range(2))
    requests = """
        trtllm_num_requests_running 3
        trtllm_prompt_tokens_total 1000
        trtllm_prompt_cached_tokens_per_request_sum 0
    """
    page = scrape(ranks + requests)
    assert page.by("dp_rank", "kvcache_sequences") == {"0": 3}
    assert [(each.labels, each.value) for each in page.find(HITS)] == [({"source": "main", "tier": "unknown"}, 0)]


def triton(model="llm", version=1, **blocks):
    labels = f'model="{model}",version="{version}"'
    name = "nv_trt_llm_kv_cache_block_metrics"
    return "".join(f'{name}{{{labels},kv_cache_block_type="{kind}"}} {count}\n' for kind, count in blocks.items())


def test_triton_has_a_report_for_each_version_of_an_engine_and_none_for_other_models():
    other = 'nv_inference_first_response_histogram_ms_count{model="tokenizer",version="1"} 1'
    page = scrape(triton(used=1, max=4) + triton(version=2, used=3, max=4) + other)
    assert page.by("dp_rank", USAGE, model="llm") == {"1": 0.25, "2": 0.75}
    assert len(page.sources) == 2


DYNAMO = """
    dynamo_component_total_blocks{{model="m",dp_rank="{rank}"}} {blocks}
    dynamo_component_gpu_cache_usage_percent{{model="m",dp_rank="{rank}"}} {usage}
"""


@pytest.mark.parametrize("text", [triton(fraction=0, max=0), DYNAMO.format(rank=0, blocks=0, usage=0)])
def test_gauges_that_an_engine_has_not_set_yet_are_not_a_usage_of_0(text):
    assert (scrape(text).value(USAGE), scrape(text).reason("usage")) == (None, "no_traffic")


def test_dynamos_gauges_fill_only_what_its_engine_lacks():
    ranks = DYNAMO.format(rank=0, blocks=9, usage=0.1) + DYNAMO.format(rank=1, blocks=9, usage=0.2)
    assert scrape(ranks).by("dp_rank", PINNED, model="m") == {"0": 0.1, "1": 0.2}
    page = scrape(ranks + 'vllm:kv_cache_usage_perc{engine="0",model_name="m"} 0.5')
    assert page.by("dp_rank", PINNED, model="m") == {"0": 0.5, "1": 0.2}
    assert set(page.by("backend", "kvcache_source_info")) == {"vllm"}


@pytest.mark.parametrize(("prefix", "backend"), [("", "nim"), ("ray_vllm_", "ray"), ("ray_vllm:", "ray")])
def test_nim_and_ray_give_all_that_vllm_does(prefix, backend):
    text = capture("vllm-0.32.0", "4-mid-pressure-b")
    theirs, vllms = scrape(text.replace("vllm:", prefix)), scrape(text)

    def measured(page):
        return [each for each in page.samples if each.name not in ("kvcache_source_info", "kvcache_signal_absent")]

    assert measured(theirs) == measured(vllms)
    assert theirs.by("backend", "kvcache_source_info") == {backend: 1}


def test_ray_has_no_series_of_the_devices_hits_while_only_its_connector_has_hit():
    page = scrape("ray_vllm_prefix_cache_queries_total 1000\nray_vllm_external_prefix_cache_hits_total 600")
    assert hit_ratios(page) == {"device": 0, "unknown": 0.6}


def test_a_nim_that_also_has_vllms_names_is_one_engine():
    assert scrape(NEW + "gpu_cache_usage_perc 0.25").by("backend", "kvcache_source_info") == {"vllm": 1}


def test_a_routers_default_of_0_is_no_measurement():
    names = ("gpu_cache_usage_perc", "gpu_prefix_cache_queries_total", "gpu_prefix_cache_hits_total")
    page = scrape("".join(f'vllm:{name}{{server="http://a"}} 0\n' for name in names))
    assert (page.reason("usage"), page.reason("prefix_hits")) == ("unsupported", "unsupported")
    assert "The router" in scrape('vllm:healthy_pods_total{server="a"} 1').sources[0].advice.fixes["usage"]


def test_llama_cpps_prompt_tokens_leave_the_cached_ones_out():
    page = scrape("llamacpp:prompt_tokens_total 600\nllamacpp:prompt_tokens_cached_total 400")
    assert (hit_ratios(page), page.reason("usage")) == ({"unknown": 0.4}, "unsupported")
