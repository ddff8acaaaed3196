"""Options, and the choice of backend."""

import itertools
import logging

import peft
import pytest

from kvgauge.engine import BudgetError, CacheConfig, CacheEngine, ConfigError
from kvgauge.engine.config import budgets, resolve_backend
from tests.engine.support import assert_same, build, engine_for, feed, stock_logits, tiny, tokens, with_cache

# What each name may be combined with.
ALLOWED = {
    "none": {"disable_radix_cache", "disable_chunked_prefill", "host_budget", "disk_budget"},
    "chunk": {"disable_radix_cache", "host_budget", "disk_budget"},
    "swa_chunk": {"disable_radix_cache", "host_budget", "disk_budget"},
    "radix": {"disable_chunked_prefill"},
    "swa_radix": {"disable_chunked_prefill"},
    "lora": {"disable_chunked_prefill"},
    "hierarchical": {"enable_hierarchical_cache", "disable_chunked_prefill", "host_budget", "disk_budget"},
}
FLAGS = {
    "enable_hierarchical_cache": {"enable_hierarchical_cache": True},
    "disable_radix_cache": {"disable_radix_cache": True},
    "disable_chunked_prefill": {"disable_chunked_prefill": True},
    "host_budget": {"host_budget": "1GiB"},
    "disk_budget": {"disk_budget": "1GiB", "disk_path": "kv"},
}
COMBINATIONS = [set(chosen) for n in range(6) for chosen in itertools.combinations(FLAGS, n)]
MODELS = [{"sliding": sliding, "adapters": adapters} for sliding in (False, True) for adapters in (False, True)]


def resolve(said, model, name=None):
    options = {option: value for flag in said for option, value in FLAGS[flag].items()}
    return resolve_backend(CacheConfig(**options, prefix_cache_backend=name), **model)


def test_every_combination_of_plain_flags():
    for said, model in itertools.product(COMBINATIONS, MODELS):
        if {"enable_hierarchical_cache", "disable_radix_cache"} <= said:
            with pytest.raises(ConfigError, match="enable_hierarchical_cache contradicts disable_radix_cache"):
                resolve(said, model)
            continue
        expected = "radix"
        if said & {"enable_hierarchical_cache", "host_budget", "disk_budget"}:
            expected = "hierarchical"
        if "disable_radix_cache" in said:
            expected = "none" if "disable_chunked_prefill" in said else "chunk"
        if model["sliding"]:
            expected = {"radix": "swa_radix", "chunk": "swa_chunk"}.get(expected, expected)
        if model["adapters"]:
            expected = {"radix": "lora"}.get(expected, expected)
        assert resolve(said, model) == expected, (said, model)


@pytest.mark.parametrize("name", ALLOWED)
def test_every_combination_with_a_named_backend(name):
    for said, model in itertools.product(COMBINATIONS, MODELS):
        suits = model["sliding"] if name.startswith("swa") else model["adapters"] or name != "lora"
        if said <= ALLOWED[name] and suits:
            assert resolve(said, model, name) == name
            continue
        with pytest.raises(ConfigError) as error:
            resolve(said, model, name)
        named = {word for word in [*FLAGS, f"prefix_cache_backend={name}"] if word in str(error.value)}
        if said <= ALLOWED[name]:
            assert f"={name} is for a model with" in str(error.value)
        else:
            assert len(named) == 2
            assert named & (said - ALLOWED[name])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix_cache_backend": "radix_cpp"}, "radix_cpp exists only in SGLang: use radix"),
        ({"prefix_cache_backend": "hierarchical_cpp"}, "hierarchical_cpp .* use hierarchical"),
        ({"prefix_cache_backend": "lmcache"}, "lmcache needs lmcache_adapter, .* give remote_url instead"),
        ({"remote_url": "redis://a", "disable_radix_cache": True}, "remote_url contradicts disable_radix_cache"),
        ({"remote_url": "redis://a", "prefix_cache_backend": "radix"}, "remote_url contradicts prefix_cache_backend"),
        ({"remote_url": "redis://a", "lmcache_adapter": "{}"}, "lmcache_adapter contradicts remote_url"),
        ({"remote_url": 6379}, "remote_url must be a string"),
        ({"remote_password_file": "secret"}, "remote_password_file needs remote_url"),
        ({"remote_timeout": float("nan")}, "remote_timeout is nan"),
        ({"prefix_cache_backend": "lru"}, "lru is unknown: choose one of none, "),
        ({"device_budget": "lots"}, "device_budget: 'lots' is not a size"),
        ({"device_budget": None}, "device_budget: None is not a size"),
        ({"host_budget": -1}, "host_budget: -1 is not a size"),
        ({"block_tokens": 0}, "block_tokens is 0"),
        ({"block_tokens": 2.5}, "block_tokens is 2.5"),
        ({"disk_budget": "1GiB"}, "needs disk_path"),
        ({"disk_path": "kv"}, "needs disk_budget"),
        ({"enable_hierarchical_cache": True, "host_budget": 0}, "enable_hierarchical_cache contradicts host_budget=0"),
        ({"prefix_cache_backend": "hierarchical", "host_budget": 0}, "host_budget=0 contradicts prefix_cache_backend"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ConfigError, match=message):
        CacheConfig(**options)


def test_a_hierarchy_with_no_budget_gets_a_host_tier():
    config = CacheConfig(device_budget="1KiB", enable_hierarchical_cache=True)
    assert budgets(config) == {"device": 1024, "host": 2048, "disk": 0}


@pytest.mark.parametrize(
    ("backend", "family", "passes", "reused"),
    [
        ("none", "llama", 1, 0),
        ("chunk", "llama", 3, 0),
        ("swa_chunk", "gemma3", 3, 0),
        ("radix", "llama", 3, 20),
        ("swa_radix", "gemma3", 3, 20),
        ("lora", "llama", 3, 20),
        ("hierarchical", "llama", 3, 20),
    ],
)
def test_each_backend_does_what_its_name_says(backend, family, passes, reused, caplog):
    model, ids, calls = build(family), tokens(22), []
    decoder, config = model.model, {"prefix_cache_backend": backend, "prefill_chunk_tokens": 8}
    if backend == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    with caplog.at_level(logging.INFO), engine_for(model, 10, **config) as engine:
        with decoder.register_forward_hook(lambda *_: calls.append(1)), engine.cache_for(ids) as cache:
            logits = model(ids, **with_cache(model, cache)).logits
        assert_same(logits, stock_logits(model, ids))
        assert (len(calls), feed(engine, model, ids)) == (passes, reused)
        assert engine.report().prefix_cache.backend == backend
    assert f"prefix cache backend: {backend}" in caplog.text


def test_long_contexts_spill_without_reuse(tmp_path):
    model = tiny()
    with engine_for(model, 4, 2, 20, tmp_path, disable_radix_cache=True) as engine:
        assert [feed(engine, model, tokens(70)) for _ in range(2)] == [0, 0]
        assert engine.report().residency.peak_disk_bytes == 12 * 1024


@pytest.mark.parametrize(("tier", "least"), [("device", 2048), ("host", 1024), ("disk", 1080)])
def test_a_budget_too_small_says_what_is_needed(tier, least, tmp_path):
    options = {"block_tokens": 4, "disk_path": tmp_path if tier == "disk" else None}
    with pytest.raises(BudgetError, match=f"{tier}_budget is .* needs at least {least} bytes"):
        CacheEngine(tiny(), CacheConfig(**options, **{f"{tier}_budget": least - 1}))
    with CacheEngine(tiny(), CacheConfig(**options, **{f"{tier}_budget": least})) as engine:
        assert feed(engine, tiny(), tokens(7)) == 0


def test_a_budget_that_cannot_be_allocated():
    with pytest.raises(BudgetError, match=r"cannot allocate .* lower host_budget"):
        CacheEngine(tiny(), CacheConfig(host_budget="900PiB"))


def test_a_context_beyond_all_budgets_fails_cleanly():
    model = tiny()
    with engine_for(model, 4, 2) as engine:
        with pytest.raises(BudgetError, match=r"at least 10 KiB.*device_budget 4 KiB, host_budget 2 KiB"):
            engine.generate(tokens(40), max_new_tokens=1)
        assert (engine.report().residency.block_seals, engine.report().prefix_cache.query_tokens) == (0, 0)
        with pytest.raises(BudgetError, match=r"at least 7 KiB, and the tiers are full"):
            engine.generate(tokens(24), max_new_tokens=20)
        assert (engine.report().schedule.cache_usage, engine.report().schedule.active_seqs) == (0, 0)
        assert feed(engine, model, tokens(40)[:, :24]) == 23  # exactly full, and its last block is written to


def test_an_unchunked_prompt_must_fit_in_memory(tmp_path):
    with (
        engine_for(tiny(), 4, 0, 50, tmp_path, disable_chunked_prefill=True) as engine,
        pytest.raises(BudgetError, match="one forward pass fills must fit in memory"),
    ):
        engine.generate(tokens(40), max_new_tokens=1)
