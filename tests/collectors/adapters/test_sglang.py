"""The SGLang adapter."""

import msgspec
import pytest

from kvgauge.collectors.adapters._sglang_info import ServerInfo
from kvgauge.collectors.adapters.sglang import Load, Loads
from kvgauge.collectors.upstream import PageHistory
from tests.collectors.support import CAPACITY, HITS, PINNED, QUERIES, RESIDENT, USAGE, hit_ratios, scrape
from tests.support.upstream import capture

WAITING = "kvcache_sequences"


def scheduler(used=512, hits=600, **labels):
    pairs = ",".join(f'{name}="{value}"' for name, value in labels.items())
    return f"""
        sglang:max_total_num_tokens{{{pairs}}} 2048
        sglang:num_running_reqs{{{pairs}}} 2
        sglang:kv_used_tokens{{{pairs}}} {used}
        sglang:kv_evictable_tokens{{{pairs}}} 1024
        sglang:prefill_effective_tokens_total{{{pairs and pairs + ","}mode="input"}} {1000 - hits}
        sglang:prefill_effective_tokens_total{{{pairs and pairs + ","}mode="device_hit"}} {hits}
    """


def test_both_prefixes_give_the_same_scrape():
    text = capture("sglang-1.0.1", "4-mid-pressure-b")
    assert scrape(text.replace("sglang:", "sglang_")).text == scrape(text).text
    assert scrape(text).value(USAGE) == 1334 / 2048


def test_hits_come_from_the_counters_and_not_from_the_gauge():
    def page(prompt, cached):
        return f"sglang:cache_hit_rate 0\nsglang:prompt_tokens_total {prompt}\nsglang:cached_tokens_total {cached}"

    history = PageHistory("main")
    before, after = scrape(page(500, 100), history), scrape(page(1500, 1000), history)
    assert (after.value(HITS) - before.value(HITS)) / (after.value(QUERIES) - before.value(QUERIES)) == 0.9


@pytest.mark.parametrize(
    ("source", "tier"),
    [
        ("host", "host"),
        ("storage_file", "disk"),
        ("storage_HiCacheFile", "disk"),
        ("storage_MooncakeStore", "remote"),
        ("storage_HiCacheNixl", "unknown"),
    ],
)
def test_hits_by_tier(source, tier):
    page = scrape(f"""
        sglang:prompt_tokens_total 1000
        sglang:cached_tokens_total{{cache_source="device"}} 600
        sglang:cached_tokens_total{{cache_source="{source}"}} 200
    """)
    assert hit_ratios(page) == {"device": 0.6, tier: 0.2}


@pytest.mark.parametrize("label", ["tenant", "source"])
def test_labels_that_users_give_their_requests_add_up(label):
    requests = "".join(
        f'sglang:prompt_tokens_total{{{label}="{name}"}} {prompt}\n'
        f'sglang:cached_tokens_total{{{label}="{name}"}} {hits}\n'
        for name, prompt, hits in [("a", 500, 100), ("b", 500, 300)]
    )
    assert hit_ratios(scrape(requests + "sglang:token_usage 0.5")) == {"unknown": 0.4}


def test_each_rank_has_bytes_of_its_own():
    lines = "".join(
        f'sglang:kv_cache_memory_usage_gb{{tp_rank="{rank}"}} 1.5\nsglang:load_back_bytes_total{{tp_rank="{rank}"}} 7\n'
        f'sglang:num_transfer_failed_reqs_total{{tp_rank="{rank}"}} 3\n'
        for rank in range(2)
    )
    page = scrape(scheduler() + lines)
    names = ("kvcache_tier_capacity_bytes", "kvcache_transfer_bytes_total", "kvcache_failures_total")
    assert [page.value(name) for name in names] == [3 * 2**30, 14, 3]


def test_the_series_of_all_priorities_is_read():
    assert scrape('sglang:num_queue_reqs{priority="1"} 2\nsglang:num_queue_reqs{priority=""} 5').value(WAITING) == 5


def test_ranks_that_repeat_one_cache_count_once():
    page = scrape("".join(scheduler(tp_rank=rank, pp_rank=stage) for rank in range(4) for stage in range(2)))
    assert [page.value(name) for name in (CAPACITY, PINNED, RESIDENT, QUERIES, HITS)] == [2048, 0.25, 0.75, 1000, 600]


def test_replicas_are_kept_apart():
    page = scrape(scheduler(dp_rank=0, tp_rank=0) + scheduler(used=1024, hits=100, dp_rank=1, tp_rank=1))
    assert page.by("dp_rank", PINNED) == {"0": 0.25, "1": 0.5}
    assert page.by("dp_rank", HITS) == {"0": 600, "1": 100}


def test_hits_counted_for_all_replicas_together_are_not_repeated_on_each():
    ranks = "".join(f'sglang:token_usage{{dp_rank="{rank}"}} 0.5\n' for rank in range(2))
    page = scrape(ranks + "sglang:prompt_tokens_total 1000\nsglang:cached_tokens_total 400")
    assert [(each.labels, each.value) for each in page.find(QUERIES)] == [({"source": "main"}, 1000)]
    assert page.by("dp_rank", USAGE) == {"0": 0.5, "1": 0.5}
    assert page.find("kvcache_signal_absent", signal="prefix_hits") == []


@pytest.mark.parametrize("label", ["worker_addr", "source"])
def test_a_routers_workers_are_kept_apart(label):
    page = scrape((scheduler(**{label: "a:1"}) + scheduler(used=0, **{label: "b:1"})).replace("sglang:", "sglang_"))
    assert page.by("dp_rank", PINNED) == {"a:1": 0.25, "b:1": 0}


def test_the_fullest_pool_of_a_hybrid_model_counts():
    assert scrape(scheduler() + "sglang:swa_token_usage 0.9\nsglang:mamba_usage 0").value(PINNED) == 0.9


def with_flags(cache_type=None, sliding=False, **flags):
    text = scheduler() + f"sglang:swa_token_usage {0.1 if sliding else 0}\n"
    text += f'sglang:evicted_tokens_total{{cache_type="{cache_type}"}} 5' if cache_type else ""
    flags = {"version": "0.5.10", "disable_radix_cache": False, "chunked_prefill_size": 8192, **flags}
    return scrape(text, info=msgspec.convert(flags, ServerInfo))


@pytest.mark.parametrize(
    ("backend", "said"),
    [
        ("radix", {}),
        ("radix_cpp", {"cache_type": "RadixCacheCpp"}),
        ("chunk", {"disable_radix_cache": True}),
        ("none", {"disable_radix_cache": True, "chunked_prefill_size": -1}),
        ("hierarchical", {"enable_hierarchical_cache": True}),
        ("hierarchical_cpp", {"enable_hierarchical_cache": True, "cache_type": "RadixCacheCpp"}),
        ("lora", {"enable_lora": True}),
        ("lmcache", {"enable_lmcache": True}),
        ("swa_radix", {"sliding": True}),
        ("swa_chunk", {"sliding": True, "disable_radix_cache": True}),
    ],
)
def test_the_prefix_cache_backend(backend, said):
    page = with_flags(**said)
    assert page.by("prefix_cache_backend", "kvcache_source_info", version="0.5.10") == {backend: 1}
    assert page.reason("prefix_hits") == ("disabled" if backend in ("chunk", "none", "swa_chunk") else None)
    assert page.sources[0].advice.warnings == ()


@pytest.mark.parametrize(
    ("said", "loser", "winner"),
    [
        ({"disable_radix_cache": True, "enable_lmcache": True}, "--enable-lmcache", "--disable-radix-cache"),
        ({"enable_hierarchical_cache": True, "enable_lmcache": True}, "--enable-lmcache", "--enable-hierarchical"),
        ({"sliding": True, "enable_lmcache": True}, "--enable-lmcache", "the model's sliding window"),
    ],
)
def test_a_flag_that_another_overrides_is_pointed_out(said, loser, winner):
    [warning] = with_flags(**said).sources[0].advice.warnings
    assert warning.startswith(f"{loser} has no effect: {winner}")


def test_without_server_info_the_backend_is_not_guessed():
    assert scrape(scheduler()).find("kvcache_source_info")[0].labels == {"source": "main", "backend": "sglang"}


def test_a_missing_chunk_size_is_not_read_as_no_chunks():
    page = scrape(scheduler(), info=ServerInfo(disable_radix_cache=True))
    assert "prefix_cache_backend" not in page.find("kvcache_source_info")[0].labels
    assert page.reason("prefix_hits") == "disabled"


def test_a_cache_of_no_known_kind_is_not_called_radix():
    assert "prefix_cache_backend" not in with_flags(enable_flexkv=True).find("kvcache_source_info")[0].labels


@pytest.mark.parametrize(("held", "pinned", "true"), [(None, 0.25, [None]), (0, 0, [0]), (512, 0.25, [])])
def test_a_usage_that_may_be_stale_is_called_true_only_once_the_engine_confirms_it(held, pinned, true):
    idle = scheduler().replace("running_reqs{} 2", "running_reqs{} 0") + "sglang:token_usage 0.25"
    page = scrape(idle, loads=None if held is None else Loads([Load(0, held)]))
    assert (page.value(PINNED), [each.true for each in page.sources[0].advice.misleading]) == (pinned, true)
