"""The causes of the engine's misses. A block has 4 tokens."""

import errno
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvgauge.engine.telemetry import losses
from tests.engine.faults import block_files, failing_reads, flip
from tests.engine.support import build, engine_for, feed, tiny, tokens, with_cache

ONE_TOKEN = {"max_new_tokens": 1, "do_sample": False}


def outcomes(engine):
    """The hits and the causes that are not 0, once it is checked that they add up."""
    report = engine.report()
    assert list(report.misses.tokens) == ["bypassed", "evicted", "cleared", "first_seen"]
    counts = Counter(report.misses.tokens, hit=sum(report.prefix_cache.hit_tokens.values()))
    assert counts.total() == report.misses.query_tokens == report.prefix_cache.query_tokens
    assert report.forecast is None or report.forecast.query_tokens == counts.total()
    return +counts


def added_by(engine, action):
    before = outcomes(engine)
    action()
    return outcomes(engine) - before


def repeat(engine, model, ids):
    return added_by(engine, lambda: feed(engine, model, ids))


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3"])
@pytest.mark.parametrize("shape", [(30,), (6, 10, 20)], ids=["device", "three tiers"])
def test_every_request_agrees_with_an_oracle_that_knows_only_the_tokens(family, shape, tmp_path):
    """The oracle has every text that was ever computed, and sees what the model is really given."""
    model, choose, chats, computed, widths = tiny(family), random.Random(0), [], set(), []
    spy = model.get_input_embeddings().register_forward_hook(lambda _, given, __: widths.append(given[0].shape[1]))
    with engine_for(model, *shape, path=tmp_path) as engine, spy:
        for number in range(80):
            old = choose.choice(chats[-12:]) if chats and choose.random() < 0.75 else []
            kept = old[: choose.choice([50, 50, choose.randint(0, 50)])]
            prompt = kept + tokens(choose.randint(0 if kept else 1, 14), 100 + number)[0].tolist()
            widths.clear()
            before = outcomes(engine)
            ids = torch.tensor([prompt])
            chats.append(engine.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4)[0].tolist())

            hit = len(prompt) - (sum(widths) - 3)
            expected = Counter(hit=hit)
            for position in range(hit, len(prompt)):
                end = position // 4 * 4 + 4
                known = end <= len(prompt) and tuple(prompt[:end]) in computed
                only_the_last_token = hit == len(prompt) - 1
                expected["evicted" if known and not only_the_last_token else "first_seen"] += 1
            assert outcomes(engine) - before == +expected, number
            computed |= {tuple(chats[-1][:end]) for end in range(4, len(chats[-1]), 4)}
        assert min(outcomes(engine)[outcome] for outcome in ("hit", "evicted", "first_seen")) > 100


def test_a_block_that_comes_back_from_a_lower_tier_is_a_hit(tmp_path):
    with engine_for(tiny(), 4, 2, 20, tmp_path) as engine:
        for seed in range(3):
            feed(engine, tiny(), tokens(13, seed))
        assert repeat(engine, tiny(), tokens(13, 0)) == {"hit": 12, "first_seen": 1}
        assert engine.report().prefix_cache.hit_tokens["disk"]


def test_a_damaged_file_clears_its_block_and_the_cached_ones_behind_it(tmp_path):
    ids = tokens(22)
    for length in (5, 9):
        known = set(block_files(tmp_path))
        with engine_for(tiny(), 8, 0, 20, tmp_path) as engine:
            feed(engine, tiny(), ids[:, :length])
    [second] = set(block_files(tmp_path)) - known
    with engine_for(tiny(), 8, 0, 20, tmp_path) as engine:
        feed(engine, tiny(), ids[:, :17])

    flip(second, -20)
    with engine_for(tiny(), 8, 0, 20, tmp_path) as engine:
        assert repeat(engine, tiny(), ids) == {"hit": 4, "cleared": 12, "first_seen": 6}
        assert repeat(engine, tiny(), ids) == {"hit": 20, "first_seen": 2}

    second.unlink()  # Between two runs, so that only the blocks behind it show that it was ever there.
    with engine_for(tiny(), 8, 0, 20, tmp_path) as engine:
        assert repeat(engine, tiny(), ids) == {"hit": 4, "cleared": 16, "first_seen": 2}

    with engine_for(tiny(), 8, 0, 20, tmp_path) as engine, failing_reads(errno.EIO):
        assert repeat(engine, tiny(), ids) == {"cleared": 20, "first_seen": 2}


def test_a_damaged_window_is_the_cause_for_the_blocks_that_it_had_passed(tmp_path):
    model = tiny("mistral")
    with engine_for(model, 12, 0, 20, tmp_path) as engine:
        feed(engine, model, tokens(41))
    for file in block_files(tmp_path):
        flip(file, -20)
    with engine_for(model, 12, 0, 20, tmp_path) as engine:
        assert repeat(engine, model, tokens(41)) == {"cleared": 40, "first_seen": 1}


def test_a_damaged_prompt_cache_is_cleared_once(tmp_path):
    with engine_for(tiny(), 8) as engine:
        engine.save_prompt_cache(tmp_path / "saved", tokens(16))
    flip(next((tmp_path / "saved").glob("shard-*")), -20)
    with engine_for(tiny(), 8) as engine:
        engine.load_prompt_cache(tmp_path / "saved")
        assert repeat(engine, tiny(), tokens(19)) == {"hit": 12, "cleared": 4, "first_seen": 3}
        for seed in (1, 2):
            feed(engine, tiny(), tokens(29, seed))
        assert repeat(engine, tiny(), tokens(19)) == {"evicted": 16, "first_seen": 3}


def test_a_row_that_another_holds_back_is_bypassed_and_padding_is_no_token(caplog):
    known, new = tokens(17, 1), tokens(12, 2)
    ids = torch.cat([known, torch.cat([torch.zeros(1, 5, dtype=torch.long), new], 1)])
    with engine_for(tiny(), 30) as engine:
        feed(engine, tiny(), known)
        added = added_by(engine, lambda: engine.generate(ids, attention_mask=(ids > 0).long(), **ONE_TOKEN))
        assert added == {"hit": 5, "bypassed": 11, "first_seen": 1 + 12}
    assert "the others could not resume as late" in caplog.text


def test_tokens_after_a_hole_in_the_mask_are_bypassed(caplog):
    ids, mask = tokens(20), torch.ones(1, 20, dtype=torch.long)
    mask[0, 9:11] = 0
    with engine_for(tiny(), 30) as engine:
        feed(engine, tiny(), ids)
        added = added_by(engine, lambda: engine.generate(ids, attention_mask=mask, **ONE_TOKEN))
        assert added == {"hit": 8, "first_seen": 1, "bypassed": 9}
    assert "a hole in the attention mask" in caplog.text


def embeddings(model, ids):
    return {"inputs_embeds": model.get_input_embeddings()(ids).detach()}


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    ("changes", "inputs", "reason"),
    [
        ({}, embeddings, "embeddings instead of token ids"),
        ({"family": "gpt2"}, lambda _, ids: {"input_ids": ids, "token_type_ids": ids % 2}, "token types"),
        ({"attention_dropout": 0.1}, lambda model, ids: model.train() and {"input_ids": ids}, "dropout"),
        (
            {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            lambda _, ids: {"input_ids": ids},
            "RoPE rescales",
        ),
    ],
)
def test_a_call_that_cannot_use_the_cache_is_bypassed_and_the_log_says_why(changes, inputs, reason, beams, caplog):
    model, ids = build(**changes), tokens(13, rows=2)
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    with engine_for(model, 60) as engine:
        for _ in range(2):
            engine.generate(**inputs(model, ids), attention_mask=mask, num_beams=beams, max_new_tokens=3)
        assert outcomes(engine) == {"bypassed": 2 * 23}
    assert caplog.text.count(reason) == 1


def test_cached_tokens_whose_outputs_are_wanted_are_bypassed(caplog):
    with engine_for(tiny(), 30) as engine:
        feed(engine, tiny(), tokens(14))
        wanting = {"output_hidden_states": True, "return_dict_in_generate": True}
        added = added_by(engine, lambda: engine.generate(tokens(14), **wanting, **ONE_TOKEN))
        assert added == {"bypassed": 12, "first_seen": 2}
    assert "asks for outputs" in caplog.text


def test_a_steered_prompt_is_new_once_and_then_bypassed(caplog):
    model = build()
    with engine_for(model, 30) as engine, model.model.layers[0].register_forward_hook(lambda *call: call[2] * 2):
        for expected in ({"first_seen": 14}, {"bypassed": 12, "first_seen": 2}):
            assert added_by(engine, lambda: engine.generate(tokens(14), **ONE_TOKEN)) == expected
    assert "forward hook" in caplog.text


def test_a_prompt_in_a_cache_that_was_reset_is_bypassed():
    with engine_for(tiny(), 30) as engine, engine.cache_for(tokens(14)) as cache:
        tiny()(tokens(14), **with_cache(tiny(), cache))
        cache.reset()
        for count in (9, 1):
            tiny()(tokens(count, 1), **with_cache(tiny(), cache))
        assert outcomes(engine) == {"first_seen": 14, "bypassed": 9}


def test_a_loss_beyond_the_horizon_is_forgotten(monkeypatch):
    monkeypatch.setattr(losses, "_LEAST_HORIZON", 0)
    with engine_for(tiny(), 4) as engine:  # It holds one of these prompts, and remembers the 32 blocks before it.
        for seed in range(20):
            feed(engine, tiny(), tokens(13, seed))
        assert repeat(engine, tiny(), tokens(13, 10)) == {"evicted": 12, "first_seen": 1}
        assert repeat(engine, tiny(), tokens(13, 5)) == {"first_seen": 13}


def test_reports_add_up_while_other_threads_generate():
    with engine_for(tiny(), 12) as engine, ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(engine.generate, tokens(18, seed % 5), **ONE_TOKEN) for seed in range(40)]
        while not all(call.done() for call in calls):
            report = engine.report()
            counted = [*report.misses.tokens.values(), *report.prefix_cache.hit_tokens.values()]
            assert sum(counted) == report.misses.query_tokens
        assert outcomes(engine).total() == 40 * 18
