"""Every field of the report, against figures worked out from the model's shape."""

import re
import resource
import threading
from pathlib import Path

import msgspec
import pytest
import torch

from kvgauge.engine import CacheConfig, CacheEngine, StorageError, prompt_cache
from kvgauge.engine.attention import reader as runs
from kvgauge.engine.blocks import tier_set as tiers
from kvgauge.engine.blocks import transfers
from kvgauge.reports import CacheLayerResidencyReport, CacheResidencyReport, TierReport, decode, encode
from kvgauge.reports.layers import fold_layers
from tests.engine.faults import FaultyDisk, block_files, flip, slow_copier
from tests.engine.support import assert_rows_add_up, engine_for, feed, tiny, tokens, with_cache

LAYERS = 2
TOKEN = 2 * (8 + 8) * 4  # one layer: 2 heads, a key and a value of 8 float32 each
BLOCK = 4 * TOKEN


def expect(engine, **fields):
    residency = engine.report().residency
    assert {name: getattr(residency, name) for name in fields} == fields
    assert_rows_add_up(residency)


def run(model, cache, ids):
    model(ids, **with_cache(model, cache))


def test_this_file_checks_all_54_fields():
    source = Path(__file__).read_text()
    assert len(CacheResidencyReport.__struct_fields__) == 54
    assert [name for name in CacheResidencyReport.__struct_fields__ if not re.search(rf"\b{name}\b", source)] == []


def test_a_new_engine_reports_zeros_and_survives_the_wire(tmp_path):
    with engine_for(tiny(), 4, 4, 4, tmp_path) as engine:
        report = engine.report()
    values = msgspec.structs.asdict(report.residency)
    assert None not in values.values()
    process = {"process_rss_bytes", "process_minor_page_faults", "process_major_page_faults"}
    assert {name for name, value in values.items() if value} - process == {
        "per_layer",
        "per_layer_overflow",
        "queue_capacity",
    }
    assert (report.backend, report.model, report.absent) == ("kvgauge", "llama", {})
    assert report.prefix_cache.hit_tokens == {"device": 0, "host": 0, "disk": 0}
    report.source = "test"
    assert decode(encode(report, "json"), "json") == (report, [])


def test_what_does_not_exist_is_absent():
    with engine_for(tiny(), 4, disable_radix_cache=True) as engine:
        report = engine.report()
        expect(engine, queue_capacity=None, queue_peak_occupancy=None, queue_backpressure=None)
    assert list(report.tiers) == ["device"]
    assert (report.prefix_cache.query_tokens, report.prefix_cache.hit_tokens, report.forecast) == (None, None, None)
    assert report.absent == {"prefix_hits": "disabled", "forecast": "disabled", "miss_causes": "disabled"}
    assert report.misses is None


def test_a_zero_budget_has_no_usage():
    with CacheEngine(tiny(), CacheConfig(device_budget=0)) as engine:
        report = engine.report()
    assert (report.schedule.cache_usage, report.tiers["device"].resident_ratio) == (None, None)
    assert (report.tiers["device"].capacity_bytes, report.absent) == (0, {"usage": "disabled"})


def test_prefill_and_decode_on_the_device():
    model = tiny()
    with engine_for(model, 10, protected_recent_blocks=2, protected_prefix_blocks=1) as engine:
        with engine.cache_for(tokens(14)) as cache:
            run(model, cache, tokens(14))
            expect(
                engine,
                logical_cached_tokens=14,
                key_value_blocks=3 * LAYERS,
                compressed_latent_blocks=0,
                device_blocks=4 * LAYERS,
                current_device_bytes=14 * TOKEN * LAYERS,
                mutable_tail_bytes=2 * TOKEN * LAYERS,
                protected_recent_blocks=2 * LAYERS,
                protected_prefix_blocks=1 * LAYERS,
                block_seals=3 * LAYERS,
                tail_allocations=4 * LAYERS,
                prefill_full_attention_blocks=4 * LAYERS,
                prefill_full_attention_bytes=14 * TOKEN * LAYERS,
                # An output of 4 heads x 14 queries x 8 floats, and a log-sum-exp for each head and query.
                attention_scratch_peak_bytes=4 * 14 * (8 + 1) * 4,
            )
            for _ in range(3):
                run(model, cache, tokens(1))
            expect(
                engine,
                decode_full_attention_blocks=(4 + 4 + 5) * LAYERS,
                decode_full_attention_bytes=(15 + 16 + 17) * TOKEN * LAYERS,
                demand_hits=(4 + 4 + 5) * LAYERS,
                demand_misses=0,
                transfer_wait=0,
            )
            report = engine.report()
            assert (report.schedule.cache_usage, report.schedule.active_seqs) == (0.5, 1)
        expect(
            engine,
            current_device_bytes=16 * TOKEN * LAYERS,
            peak_device_bytes=17 * TOKEN * LAYERS,
            mutable_tail_bytes=0,
            protected_recent_blocks=0,
            protected_prefix_blocks=0,
        )
        report = engine.report()
        assert (report.schedule.cache_usage, report.schedule.active_seqs) == (0, 0)
        assert report.tiers["device"] == TierReport(
            capacity_bytes=10 * BLOCK * LAYERS, capacity_tokens=40, pinned_ratio=0, resident_ratio=0.4
        )


def test_demotions_and_streaming(tmp_path):
    model = tiny()
    with engine_for(model, 4, 2, 20, tmp_path) as engine, engine.cache_for(tokens(38)) as cache:
        run(model, cache, tokens(38))
        before = engine.report().residency
        # Ten blocks: four stay, six went to the host, and four of those on to disk.
        expect(
            engine,
            device_blocks=4 * LAYERS,
            host_blocks=2 * LAYERS,
            disk_blocks=4 * LAYERS,
            current_host_bytes=2 * BLOCK * LAYERS,
            peak_host_bytes=2 * BLOCK * LAYERS,
            current_disk_bytes=4 * BLOCK * LAYERS,
            peak_disk_bytes=4 * BLOCK * LAYERS,
            peak_device_bytes=4 * BLOCK * LAYERS,
            host_demotions=6 * LAYERS,
            disk_demotions=4 * LAYERS,
            transfer_bytes=10 * BLOCK * LAYERS + before.demand_misses * BLOCK,
        )
        run(model, cache, tokens(1))
        expect(
            engine,
            demand_hits=before.demand_hits + 4 * LAYERS,
            demand_misses=before.demand_misses + 6 * LAYERS,
            host_promotions=before.host_promotions + 2 * LAYERS,
            disk_promotions=before.disk_promotions + 4 * LAYERS,
            transfer_bytes=before.transfer_bytes + 6 * BLOCK * LAYERS,
            host_demotions=6 * LAYERS,
        )


def test_hits_by_tier_and_evictions(tmp_path):
    model = tiny()
    with engine_for(model, 4, 2, 2, tmp_path) as engine:
        prompts = [tokens(9, seed) for seed in range(4)]
        for ids in prompts[:3]:
            feed(engine, model, ids)
        # Of six blocks, the device has the newest three, the host two, and the disk the oldest: the end of prompt 0.
        assert feed(engine, model, prompts[0]) == 8
        prefix_cache = engine.report().prefix_cache
        assert (prefix_cache.query_tokens, prefix_cache.hit_tokens) == (36, {"device": 0, "host": 4, "disk": 4})
        expect(engine, evictions=0, host_promotions=LAYERS, disk_promotions=LAYERS)
        feed(engine, model, prompts[3])
        expect(engine, evictions=LAYERS)
        assert engine.report().prefix_cache.evicted_tokens == 4
        assert feed(engine, model, prompts[1]) == 4  # the least recently used chain lost its end


def test_transfer_wait_is_the_time_that_the_caller_waited(monkeypatch, tmp_path):
    model, clock = tiny(), iter(range(10**6))
    with engine_for(model, 4, 0, 20, tmp_path) as engine, engine.cache_for(tokens(21)) as cache:
        run(model, cache, tokens(21))
        before = engine.report().residency.transfer_wait
        for module in (runs, tiers, transfers):
            monkeypatch.setattr(module, "time", type("Clock", (), {"perf_counter": lambda: next(clock)}))
        run(model, cache, tokens(1))  # one staged run a layer, which takes one tick
        assert engine.report().residency.transfer_wait == pytest.approx(before + LAYERS)
        monkeypatch.undo()


def test_disk_writes_in_flight(monkeypatch, tmp_path):
    model, disk = tiny(), FaultyDisk(monkeypatch)
    disk.gate.clear()
    with engine_for(model, 4, 16, 20, tmp_path) as engine:
        with engine.cache_for(tokens(78)) as cache:
            run(model, cache, tokens(78))  # fills memory; two host slots are then freed ahead of need
            assert disk.begun.wait(60)
            expect(
                engine,
                in_flight_write_blocks=2 * LAYERS,
                in_flight_write_bytes=2 * BLOCK * LAYERS,
                host_blocks=16 * LAYERS,
                disk_blocks=0,
                queue_capacity=16,
                queue_peak_occupancy=2,
                queue_backpressure=0,
            )
            disk.gate.set()
            engine.flush()
        expect(
            engine,
            in_flight_write_blocks=0,
            in_flight_write_bytes=0,
            peak_in_flight_write_bytes=2 * BLOCK * LAYERS,
            host_blocks=14 * LAYERS,
            disk_blocks=2 * LAYERS,
        )


def test_a_full_queue_holds_back_the_next_write(monkeypatch, tmp_path):
    model, disk = tiny(), FaultyDisk(monkeypatch)
    disk.gate.clear()
    disk.open_when_awaited(monkeypatch)
    with engine_for(model, 24, 0, 40, tmp_path, disk_queue_capacity=2) as engine:
        feed(engine, model, tokens(96))  # fills the device; three blocks are then written ahead of need
        engine.flush()
        expect(engine, disk_demotions=3 * LAYERS, queue_capacity=2, queue_peak_occupancy=2, queue_backpressure=1)


def test_a_lookup_waits_for_writes_under_way(monkeypatch, tmp_path):
    model, disk = tiny(), FaultyDisk(monkeypatch)
    disk.gate.clear()
    with engine_for(model, 8, 0, 20, tmp_path) as engine:
        feed(engine, model, tokens(32))  # fills the device; its last block is then written ahead of need
        expect(engine, in_flight_write_blocks=LAYERS)
        disk.open_when_awaited(monkeypatch)
        with engine.cache_for(tokens(32)):
            expect(engine, in_flight_waits=LAYERS, device_blocks=8 * LAYERS, disk_blocks=LAYERS)


def test_a_reset_calls_off_writes(monkeypatch, tmp_path):
    model, disk = tiny(), FaultyDisk(monkeypatch)
    disk.gate.clear()
    with engine_for(model, 4, 16, 20, tmp_path, disable_radix_cache=True) as engine:
        with engine.cache_for(tokens(78)) as cache:
            run(model, cache, tokens(78))
            assert disk.begun.wait(60)
            cache.reset()
            # The write that has begun keeps its buffer; the queued one has given its own back.
            expect(engine, cancellations=2 * LAYERS, in_flight_write_blocks=LAYERS, host_blocks=LAYERS)
        disk.gate.set()
        engine.flush()
        expect(engine, host_blocks=0, disk_blocks=0, disk_demotions=0, logical_cached_tokens=0)
        assert block_files(tmp_path) == []


def test_host_demotions_in_flight_and_a_pinned_slab(monkeypatch):
    model, copier = tiny(), slow_copier(monkeypatch)
    with engine_for(model, 8, 5) as engine:
        assert copier.pinned == 5 * BLOCK * LAYERS  # and not the next power of two
        feed(engine, model, tokens(25))
        with engine.cache_for(tokens(6, seed=1)) as cache:
            run(model, cache, tokens(6, seed=1))  # fills the device; one idle block starts to leave
            expect(
                engine,
                in_flight_host_demotion_blocks=LAYERS,
                in_flight_host_demotion_bytes=BLOCK * LAYERS,
                peak_in_flight_host_demotion_bytes=BLOCK * LAYERS,
                device_blocks=8 * LAYERS,
                host_blocks=LAYERS,
                host_demotions=0,
                current_host_bytes=copier.pinned,
                peak_host_bytes=copier.pinned,
            )
            assert engine.report().residency.per_layer_overflow.current_host_bytes == 4 * BLOCK * LAYERS
            engine.flush()
            expect(engine, in_flight_host_demotion_blocks=0, device_blocks=7 * LAYERS, host_demotions=LAYERS)
    assert copier.pinned == 0


def test_a_late_prefetch_is_an_in_flight_wait(monkeypatch):
    model, _ = tiny(), slow_copier(monkeypatch)
    with engine_for(model, 4, 20) as engine, engine.cache_for(tokens(26)) as cache:
        run(model, cache, tokens(26))
        before = engine.report().residency.in_flight_waits
        run(model, cache, tokens(1))
        expect(engine, in_flight_waits=before + 3 * LAYERS, host_blocks=3 * LAYERS)


def test_sliding_layers_discard_and_do_not_count_as_full_attention():
    model = tiny("gemma3")  # two layers with a window of 9, and one full
    with engine_for(model, 20, disable_radix_cache=True, protected_prefix_blocks=1) as engine:
        with engine.cache_for(tokens(30)) as cache:
            run(model, cache, tokens(30))
            # The next query sees tokens 22 to 30, so blocks 1 to 4 go; block 0 is protected.
            expect(
                engine,
                discarded_sliding_blocks=2 * 4,
                device_blocks=8 + 2 * 4,
                protected_prefix_blocks=3,
                prefill_full_attention_blocks=8,
                evictions=0,
            )
            assert [row.stats.logical_cached_tokens for row in engine.report().residency.per_layer] == [30, 30, 30]
        expect(engine, logical_cached_tokens=0, device_blocks=0)


def test_latent_blocks():
    model = tiny("deepseek_v3")
    with engine_for(model, 10) as engine:
        feed(engine, model, tokens(9))
        latent = (12 + 4) * 4
        expect(
            engine, compressed_latent_blocks=2 * LAYERS, key_value_blocks=0, current_device_bytes=8 * latent * LAYERS
        )


def test_failures(tmp_path):
    model = tiny()
    with engine_for(model, 4, 0, 10, tmp_path) as engine:
        feed(engine, model, tokens(5))
    flip(block_files(tmp_path)[0], 100)
    with engine_for(model, 4, 0, 10, tmp_path) as engine:
        assert feed(engine, model, tokens(5)) == 0
        expect(engine, failures=LAYERS)
        with pytest.raises(StorageError):
            engine.load_prompt_cache(tmp_path / "nothing")
        expect(engine, failures=LAYERS + 1)
        assert engine.report().residency.per_layer_overflow.failures == 1


def test_prompt_cache_counters(monkeypatch, tmp_path):
    model = tiny()
    monkeypatch.setattr(prompt_cache, "_SHARD_BYTES", 2 * BLOCK * LAYERS)
    with engine_for(model, 10) as engine:
        engine.save_prompt_cache(tmp_path / "saved", tokens(22))
        expect(engine, prompt_cache_saves=1, prompt_cache_loads=0, prompt_cache_bytes=5 * BLOCK * LAYERS)
    with engine_for(model, 10) as engine:
        engine.load_prompt_cache(tmp_path / "saved")
        expect(engine, prompt_cache_loads=1, prompt_cache_bytes=5 * BLOCK * LAYERS, imported_buffered_shards=0)
        feed(engine, model, tokens(22)[:, :13])
        expect(engine, imported_buffered_shards=2)
        feed(engine, model, tokens(22))
        expect(engine, imported_buffered_shards=3)
        assert engine.report().prefix_cache.hit_tokens == {"device": 12, "disk": 20}


def test_process_figures_are_the_kernels():
    with engine_for(tiny(), 4) as engine:
        before = resource.getrusage(resource.RUSAGE_SELF)
        residency = engine.report().residency
        after = resource.getrusage(resource.RUSAGE_SELF)
    assert before.ru_maxrss * 1024 <= residency.process_rss_bytes <= after.ru_maxrss * 1024
    assert before.ru_minflt <= residency.process_minor_page_faults <= after.ru_minflt
    assert before.ru_majflt <= residency.process_major_page_faults <= after.ru_majflt


def test_layers_past_128_fold_into_the_overflow_row(tmp_path):
    model = tiny(num_hidden_layers=130)
    with engine_for(model, 4, 1, 10, tmp_path) as engine:
        engine.generate(tokens(26), max_new_tokens=2)
        expect(engine, per_layer_overflow_layers=2, key_value_blocks=6 * 130, logical_cached_tokens=24)
        residency = engine.report().residency
    assert [row.global_layer for row in residency.per_layer] == list(range(128))
    assert (residency.per_layer_overflow.disk_blocks, residency.per_layer[0].stats.disk_blocks) == (4, 2)
    # The sidecar makes the same overflow row from a sender that gives all 130 rows.
    unfolded = CacheResidencyReport(
        per_layer=[CacheLayerResidencyReport(layer, residency.per_layer[0].stats) for layer in range(130)]
    )
    fold_layers(unfolded)
    assert unfolded.per_layer_overflow == residency.per_layer_overflow
    assert residency.per_layer_overflow.logical_cached_tokens == 2 * 24


def test_working_memory_does_not_grow_with_the_context():
    model, peaks = tiny("deepseek_v3"), []
    with engine_for(model, 4, 192, block=64) as engine, engine.cache_for(tokens(12288)) as cache:
        for part in tokens(12288).split(8960, 1):  # The first has enough segments for their results to be joined.
            run(model, cache, part)
            peaks.append(engine.report().residency.attention_scratch_peak_bytes)
    assert peaks[0] == peaks[1] > 0


def test_a_report_neither_waits_for_a_step_nor_visits_blocks():
    model, reports = tiny(), []

    def report_from_another_thread(*_):
        pages, engine._store.catalog.pages = engine._store.catalog.pages, None
        thread = threading.Thread(target=lambda: reports.append(engine.report()))
        thread.start()
        thread.join(60)
        engine._store.catalog.pages = pages

    with engine_for(model, 10) as engine, model.model.norm.register_forward_hook(report_from_another_thread):
        engine.generate(torch.cat([tokens(6), tokens(6, seed=1)]), max_new_tokens=1)
    assert [(report.schedule.active_seqs, report.schedule.cache_usage) for report in reports] == [(2, 0.4)]
