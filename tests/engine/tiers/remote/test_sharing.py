"""Replicas that share prefixes through a real Valkey. ``feed`` compares each result with the stock cache's."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvgauge.engine import BudgetError
from kvgauge.reports import RemoteReport, decode, encode
from tests.engine.cuda_stand_in import FakeCuda
from tests.engine.faults import block_files
from tests.engine.hf.test_logits import assert_same_generation
from tests.engine.support import (
    assert_rows_add_up,
    assert_same,
    build,
    engine_for,
    feed,
    save_with_tokenizer,
    stock_logits,
    tiny,
    tokens,
    with_cache,
)
from tests.support.processes import wait_for
from tests.support.tools import run


def test_three_replicas_compute_a_document_once(valkey):
    model, reused = tiny(), []
    for replica in range(3):
        with engine_for(model, 30, remote_url=valkey.url) as engine:
            reused.append(feed(engine, model, torch.cat([tokens(40), tokens(3, seed=replica + 1)], 1)))
        report = engine.report()
    size = sum(map(len, valkey.values().values()))
    assert (reused, report.prefix_cache.backend) == ([0, 40, 40], "hierarchical")
    assert (report.prefix_cache.hit_tokens, report.misses.tokens["first_seen"]) == ({"device": 0, "remote": 40}, 3)
    counts = dict.fromkeys(("written_bytes", "failed_reads", "failed_writes", "skipped_reads", "skipped_writes"), 0)
    assert report.remote == RemoteReport(read_bytes=size, **counts)
    assert list(report.tiers) == ["device"]  # Nobody has measured the store's size.
    assert report.forecast.actual_hit_tokens == report.forecast.hit_tokens["1"] == 0
    assert_rows_add_up(report.residency)
    report.source = "a"
    assert decode(encode(report)).warnings == []


def test_an_engine_without_the_tier_reports_nothing_of_it():
    with engine_for(tiny(), 30) as engine:
        feed(engine, tiny(), tokens(9))
        assert (engine.report().remote, list(engine.report().prefix_cache.hit_tokens)) == (None, ["device"])


def test_blocks_are_shared_while_their_request_runs_and_fetched_only_once(valkey):
    model, ids = tiny(), tokens(41)
    with engine_for(model, 30, remote_url=valkey.url) as one, engine_for(model, 30, remote_url=valkey.url) as other:
        assert feed(other, model, ids[:, :9]) == 0
        other.persist()
        with one.cache_for(ids) as cache:
            model(ids[:, cache.get_seq_length() :], **with_cache(model, cache))
            wait_for(lambda: len(valkey.values()) == 10)
            assert [feed(other, model, ids) for _ in range(2)] == [40, 40]
        assert other.report().prefix_cache.hit_tokens == {"device": 48, "remote": 32}
    assert valkey.client.info("commandstats")["cmdstat_mget"]["calls"] == 2  # One batch for each replica.


@pytest.mark.parametrize("family", ["gemma3", "mistral", "deepseek_v3", "qwen3_next", "mamba2", "gemma4_text"])
def test_each_kind_of_layer_resumes_as_it_does_on_one_engine(family, valkey):
    model, options = tiny(family), {"prefill_chunk_tokens": 16}
    prompts = [tokens(42), torch.cat([tokens(37), tokens(6, seed=1)], 1)]
    for ids in prompts:
        valkey.client.flushall()
        with engine_for(model, 400, remote_url=valkey.url, **options) as first:
            feed(first, model, prompts[0])
            first.flush()
            with engine_for(model, 400, remote_url=valkey.url, **options) as second:
                reused = feed(second, model, ids)
                assert second.report().prefix_cache.hit_tokens["remote"] == reused >= 32
        with engine_for(model, 400, **options) as alone:
            feed(alone, model, prompts[0])
            assert feed(alone, model, ids) == reused


@pytest.mark.parametrize("on_cuda", [False, True])
def test_a_padded_batch_with_beams_spreads_over_the_local_tiers(on_cuda, valkey, monkeypatch, tmp_path):
    model, ids, mask = tiny(), tokens(61, rows=2), (torch.arange(61) >= torch.tensor([[0], [8]])).long()
    if on_cuda:
        FakeCuda(monkeypatch)
    for replica in "ab":
        with engine_for(model, 10, 6, 60, tmp_path / replica, remote_url=valkey.url) as engine:
            assert_same_generation(engine, model, ids, attention_mask=mask, max_new_tokens=5, num_beams=2)
    assert engine.report().prefix_cache.hit_tokens["remote"] == 60 + 52


def test_a_running_request_never_needs_the_store_again(valkey, tmp_path):
    model, ids = tiny(), tokens(61)
    with engine_for(model, 30, remote_url=valkey.url) as engine:
        feed(engine, model, ids)
    with engine_for(model, 4, 2, 20, tmp_path, remote_url=valkey.url) as engine, engine.cache_for(ids) as cache:
        assert cache.get_seq_length() == 60
        valkey.kill()
        assert_same(model(ids[:, 60:], **with_cache(model, cache)).logits, stock_logits(model, ids)[:, 60:])


def test_the_store_adds_no_room_for_a_request(valkey):
    model, ids = tiny(), tokens(61)
    with engine_for(model, 30, remote_url=valkey.url) as engine:
        feed(engine, model, ids)
    with engine_for(model, 8, remote_url=valkey.url) as engine:
        with pytest.raises(BudgetError):
            feed(engine, model, ids)
        assert (engine.max_sequence_tokens(), engine.report().schedule.cache_usage) == (32, 0)
        assert feed(engine, model, ids[:, :21]) == 20


def test_salts_and_weights_keep_blocks_apart(valkey):
    def reused(model, salt):
        with engine_for(model, 30, remote_url=valkey.url) as engine:
            return feed(engine, model, tokens(21), salt=salt)

    assert [reused(tiny(), "a"), reused(tiny(), "b"), reused(build(seed=1), "a"), reused(tiny(), "a")] == [0, 0, 0, 20]


def test_a_value_is_the_file_of_the_disk_tier(valkey, tmp_path):
    """So the disk tier's stored samples hold for it too."""
    with engine_for(tiny("gemma3"), 30, 0, 30, tmp_path, remote_url=valkey.url) as engine:
        feed(engine, tiny("gemma3"), tokens(21))
    assert (
        valkey.values() == {f"kvgauge:{file.name}".encode(): file.read_bytes() for file in block_files(tmp_path)} != {}
    )


def test_a_local_hit_puts_back_what_the_store_has_evicted(valkey):
    model = tiny()
    with engine_for(model, 30, remote_url=valkey.url) as engine:
        feed(engine, model, tokens(21))
        engine.flush()
        values = valkey.values()
        valkey.client.delete(min(values))
        feed(engine, model, tokens(21))
        engine.flush()
        assert valkey.values() == values
        assert engine.report().remote.written_bytes == 6 * len(values[min(values)])


def test_threads_on_two_replicas_with_little_room(valkey):
    model = tiny()
    prompts = [torch.cat([tokens(16, seed=n % 3), tokens(5 + n % 7, seed=n % 5 + 9)], 1) for n in range(30)]
    expected = [model.generate(ids, max_new_tokens=6).tolist() for ids in prompts]
    with engine_for(model, 14, 4, remote_url=valkey.url) as one, engine_for(model, 14, remote_url=valkey.url) as other:
        with ThreadPoolExecutor(6) as pool:
            answers = [
                pool.submit((one, other)[n % 2].generate, ids, max_new_tokens=6) for n, ids in enumerate(prompts)
            ]
        assert [answer.result().tolist() for answer in answers] == expected
        reports = [one.report(), other.report()]
    assert sum(report.prefix_cache.hit_tokens["remote"] for report in reports) > 0
    assert [(report.residency.failures, report.schedule.cache_usage) for report in reports] == [(0, 0)] * 2
    wait_for(lambda: not [thread for thread in threading.enumerate() if thread.name == "kvgauge-remote"])


def test_the_command_reuses_what_another_process_computed(valkey, tmp_path):
    flags = ["--model", save_with_tokenizer(tiny(), tmp_path), "--block-tokens", 4, "--max-new-tokens", 2, "--json"]
    runs = [json.loads(run("generate", "a" * 21, *flags, "--remote-url", valkey.url).stdout) for _ in range(2)]
    assert [each["reused_tokens"]["remote"] for each in runs] == [0, 20]
    assert runs[0]["completion"] == runs[1]["completion"]
