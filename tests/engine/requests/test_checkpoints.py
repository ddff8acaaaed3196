"""Recurrent state and windows: where a prompt can resume, and that every way of decoding stays exact."""

from collections import Counter

import pytest
import torch
import transformers

from kvgauge.engine import BudgetError, UnsupportedError
from kvgauge.engine.tiers import disk
from kvgauge.reports import decode, encode
from tests.engine.faults import flip
from tests.engine.hf.test_logits import assert_same_generation, hits
from tests.engine.support import (
    NEWER_FAMILIES,
    assert_same,
    build,
    engine_for,
    feed,
    layout_of,
    stock_logits,
    tiny,
    tokens,
    with_cache,
)
from tests.models.trial import padded

ONE = {"max_new_tokens": 1}
MODES = {
    "beams": {"num_beams": 3},
    "samples": {"do_sample": True, "num_return_sequences": 3},
    "prompt lookup": {"prompt_lookup_num_tokens": 3},
}


def ask(document, seed, length=9):
    return torch.cat([document, tokens(length, seed)], 1)


def checkpoints(engine):
    """The positions at which the engine has a checkpoint."""
    layout = engine._store.layout
    pages = engine._store.catalog.pages
    return sorted((page.index + 1) * layout.block_tokens for page in pages if page.group == layout.pieces[0])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_decoding_modes(family, mode, tmp_path):
    model, ids = tiny(family), tokens(11).repeat(1, 3)
    with engine_for(model, 6, 6, 3000, tmp_path, prefill_chunk_tokens=12) as engine:
        for _ in range(2):
            if (family, mode) == ("jamba", "prompt lookup"):  # With the stock cache, that forgets Jamba's state.
                output = engine.generate(ids, max_new_tokens=14, **MODES[mode])
                assert torch.equal(output, model.generate(ids, max_new_tokens=14))
            else:
                assert_same_generation(engine, model, ids, max_new_tokens=14, **MODES[mode])
        assert hits(engine) >= 24


@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_the_next_turn_of_a_chat_resumes_at_the_last_full_block(family):
    model = tiny(family)
    with engine_for(model, 3000) as engine:
        first = assert_same_generation(engine, model, tokens(45), max_new_tokens=22)
        assert feed(engine, model, ask(first, 1)) == 64


@pytest.mark.parametrize("family", ["gpt_oss", "gemma3", "mistral", *NEWER_FAMILIES])
@pytest.mark.parametrize(("length", "question"), [(64, 5), (79, 40), (95, 100)])
def test_a_second_question_computes_at_most_one_chunk_of_the_document_again(family, length, question, tmp_path):
    model, document = tiny(family), tokens(length)
    for seed in (1, 2):  # A restart comes between the two.
        with engine_for(model, 8, 0, 3000, tmp_path, block=8, prefill_chunk_tokens=16) as engine:
            assert_same_generation(engine, model, ask(document, seed, question), **ONE)
    assert length - 16 < hits(engine) <= length


def test_checkpoints_stay_at_each_chunk_at_the_prompts_end_and_where_it_branched():
    model, document = tiny("lfm2"), tokens(45)
    with engine_for(model, 300, prefill_chunk_tokens=16) as engine:
        engine.generate(ask(document, 1), max_new_tokens=24)
        assert checkpoints(engine) == [16, 32, 48, 52, 64, 76]
        engine.generate(ask(document, 2, length=2), **ONE)
        assert checkpoints(engine) == [16, 32, 44, 48, 52, 64, 76]
        assert feed(engine, model, ask(document, 3)) == 44
        assert engine.report().misses.tokens["evicted"] == 0


def test_a_prompt_that_ends_on_a_block_boundary_is_reused_too():
    with engine_for(tiny("lfm2"), 300) as engine:
        assert [feed(engine, tiny("lfm2"), tokens(count)) for count in (32, 32, 33)] == [0, 28, 32]


def test_a_checkpoint_that_is_in_memory_takes_no_new_pages(monkeypatch):
    model, written = tiny("qwen3_next"), Counter()
    with engine_for(model, 400) as engine:
        store = engine._store
        new_page = store.new_page
        monkeypatch.setattr(store, "new_page", lambda group, *rest: written.update([group]) or new_page(group, *rest))
        assert [feed(engine, model, tokens(32)) for _ in range(2)] == [0, 28]
        assert {written[group] for group in store.layout.pieces} == {len(checkpoints(engine))}


@pytest.mark.parametrize("damaged", [False, True])
def test_a_checkpoint_that_stays_on_disk_is_read_once_and_checked(damaged, monkeypatch, tmp_path):
    model, read, blocks = tiny("qwen3_next"), disk.DiskTier.read, Counter()
    with engine_for(model, 400, 0, 400, tmp_path) as engine:
        feed(engine, model, tokens(30))

    def counting(tier, address, targets):
        targets = list(targets)
        blocks[address] += len(targets)
        read(tier, address, targets)

    monkeypatch.setattr(disk.DiskTier, "read", counting)
    with engine_for(model, 6, 400, 400, tmp_path) as engine:
        layout = engine._store.layout
        pieces = {page.address for page in engine._store.catalog.pages if page.group in layout.pieces}
        if damaged:
            flip(next(tmp_path.glob(f"*/{min(pieces)}")), -1)
        questions = torch.cat([ask(tokens(30)[:, :28], seed, 3) for seed in (1, 2, 3)])
        assert feed(engine, model, questions) == (0 if damaged else 28)
        assert max(blocks[address] for address in pieces) == layout.depth


def test_a_checkpoint_without_room_is_left_out_and_that_is_logged(caplog, tmp_path):
    model = tiny("qwen3_next")
    assert len(layout_of(model).pieces) > 2
    with engine_for(model, 8) as engine:
        assert [feed(engine, model, tokens(26)) for _ in range(2)] == [0, 0]
        assert engine.report().misses.tokens["evicted"] == 24
        with pytest.raises(BudgetError, match="no room for this prompt's checkpoint"):
            engine.save_prompt_cache(tmp_path / "saved", tokens(26))
    assert caplog.text.count("no room for a checkpoint") == 1


@pytest.mark.parametrize("family", ["qwen3_next", "jamba", "mamba2"])
def test_each_row_of_a_padded_batch_resumes_at_its_own_checkpoint(family):
    model, batch = (
        tiny(family),
        padded(tokens(41), tokens(30, seed=1), tokens(30, seed=1), tokens(19, seed=2), tokens(1)),
    )
    with engine_for(model, 3000) as engine:
        for _ in range(2):
            assert_same_generation(engine, model, batch["input_ids"], attention_mask=batch["attention_mask"], **ONE)
        assert hits(engine) == 40 + 28 + 16


@pytest.mark.parametrize("padding", [1, 2, 3, 9])
@pytest.mark.parametrize("chunk", [1, 2, 8])
def test_no_cut_lets_padding_into_the_state(padding, chunk):
    model, batch = tiny("falcon_h1"), padded(tokens(21), tokens(21 - padding, seed=1))
    ids, mask = batch.values()
    arguments = {"attention_mask": mask, "position_ids": (mask.cumsum(-1) - 1).clamp(min=0)}
    with engine_for(model, 3000, prefill_chunk_tokens=chunk) as engine:
        with engine.cache_for(ids, mask) as cache:
            logits = model(ids, **arguments, **with_cache(model, cache)).logits
        assert_same(logits[mask.bool()], stock_logits(model, ids, **arguments)[mask.bool()])
        assert feed(engine, model, tokens(30, seed=1)) == (21 - padding) // 4 * 4


def test_padding_that_leaves_state_behind_is_not_shared(caplog):
    model = build("lfm2", layer_types=["conv", "full_attention"], conv_bias=True)
    torch.nn.init.normal_(model.model.layers[0].conv.in_proj.bias)
    ids, mask = padded(tokens(21), tokens(14, seed=1)).values()
    with engine_for(model, 300) as engine:
        feed(engine, model, tokens(14, seed=1))
        assert_same_generation(engine, model, ids, attention_mask=mask, max_new_tokens=5)
        assert (engine.report().misses.tokens["bypassed"], feed(engine, model, tokens(20, seed=1))) == (14, 12)
    assert "padding changes this model's KV" in caplog.text


def test_state_is_cropped_only_as_far_as_it_was_recorded_and_survives_a_failed_pass():
    model, ids = build("qwen3_next"), tokens(30)

    def interrupt(*_):
        raise KeyboardInterrupt

    with engine_for(model, 3000) as engine, engine.cache_for(ids) as cache:
        model(ids[:, :18], **with_cache(model, cache))
        with pytest.raises(UnsupportedError, match="activate_past_recording"):
            cache.crop(-1)
        with model.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(tokens(1, seed=1), **with_cache(model, cache))
        cache.activate_past_recording(recurrent_states_to_keep=3)
        model(ask(ids[:, 18:20], 1, length=3), **with_cache(model, cache))
        cache.crop(-3)
        assert_same(model(ids[:, 20:], **with_cache(model, cache)).logits, stock_logits(model, ids)[:, 20:])


@pytest.mark.parametrize("family", ["falcon_h1", "gemma4_text", "mamba2"])
def test_a_prompt_cache_has_every_point_at_which_its_prompt_can_resume(family, tmp_path):
    model = tiny(family)
    with engine_for(model, 3000, prefill_chunk_tokens=16) as engine:
        engine.save_prompt_cache(tmp_path / "saved", tokens(50))
    with engine_for(model, 3000, prefill_chunk_tokens=16) as engine:
        engine.load_prompt_cache(tmp_path / "saved")
        assert [feed(engine, model, ids) for ids in (ask(tokens(35), 1), tokens(60))] == [32, 48]


@pytest.mark.parametrize("family", ["qwen3_next", "mamba2"])
def test_a_checkpoint_is_counted_in_the_bytes_of_its_layers(family):
    model = tiny(family)
    stock = transformers.DynamicCache(config=model.config)
    model(tokens(4), **with_cache(model, stock))
    tables = [[vars(layer).get(name, {}) for name in ("conv_states", "recurrent_states")] for layer in stock.layers]
    state = [sum(tensor.nbytes for table in each for tensor in table.values()) for each in tables]
    kv = [2 * layer.keys.nbytes if hasattr(layer, "keys") else 0 for layer in stock.layers]
    with engine_for(model, 3000) as engine:
        feed(engine, model, tokens(5))
        report = engine.report()
    rows = [row.stats for row in report.residency.per_layer]
    assert [row.current_device_bytes for row in rows] == list(map(sum, zip(state, kv, strict=True)))
    assert [row.logical_cached_tokens for row in rows] == [4 if size else None for size in kv]
    assert (report.absent["forecast"], report.tiers["device"].capacity_tokens is None) == ("unsupported", not any(kv))
    report.source = "engine"
    assert decode(encode(report)) == (report, [])


@pytest.mark.parametrize(("layers", "groups"), [(26, 7), (34, 7), (48, 6), (62, 7)])
def test_gemma_3_has_a_few_groups(layers, groups, tmp_path):
    model = build("gemma3", num_hidden_layers=layers, layer_types=None, initializer_range=0.05)
    assert len(layout_of(model).groups) == groups
    for reused in (0, 20):
        with engine_for(model, 3, 2, 30, tmp_path) as engine:
            assert feed(engine, model, tokens(22)) == reused


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_next"])
@pytest.mark.parametrize("mode", ["beams", "samples"])
def test_copies_of_a_cold_prompt_are_computed_once(family, mode):
    with engine_for(tiny(family), 3000) as engine:
        assert_same_generation(engine, tiny(family), tokens(30), max_new_tokens=4, **MODES[mode])
        assert engine.report().timing.prefill_tokens == 30


def test_doge_is_exact_past_the_keys_that_it_keeps(caplog, tmp_path):
    model = build("doge", keep_window_size=24)
    with engine_for(model, 60, prefill_chunk_tokens=8) as engine:
        for length in (20, 20, 50, 50):
            assert_same_generation(engine, model, tokens(length), max_new_tokens=8)
        assert (hits(engine), engine.report().misses.tokens["bypassed"]) == (19, 100)
        with pytest.raises(UnsupportedError, match="attends to only some of its keys"):
            engine.save_prompt_cache(tmp_path / "saved", tokens(50))
    assert "attends to only some of its keys" in caplog.text
