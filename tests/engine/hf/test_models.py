"""What the engine refuses, and what it leaves of the user's model."""

import copy
import inspect
import os
import threading

import peft
import pytest
import torch
import transformers

from kvgauge.engine import CacheEngine, CacheError, UnsupportedError
from tests.engine.support import assert_same, build, engine_for, feed, stock_logits, tiny, tokens, with_cache
from tests.models.tiny import build_tiny

REFUSED = {
    "T5ForConditionalGeneration .* encoder-decoder": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    ),
    "RecurrentGemmaForCausalLM .*recurrent state outside": lambda: build_tiny("causal", "recurrent_gemma"),
    "DeepseekV32ForCausalLM .* indexed_attention layers": lambda: build_tiny("causal", "deepseek_v32"),
    "RobertaForCausalLM .* numbers positions": lambda: build("roberta", is_decoder=True),
    "BertLMHeadModel .* not causal": lambda: build("bert"),
    "RoFormerForCausalLM .* not causal": lambda: build("roformer", embedding_size=32),
    "LlamaModel .* not a causal language model": lambda: build().model,
    "Gemma3ForCausalLM .* not causal": lambda: build("gemma3", use_bidirectional_attention=True),
    "LlamaForCausalLM .* disagree about the sliding window": lambda: build(sliding_window=5),
    "LlamaForCausalLM .*prompt learning": lambda: peft.get_peft_model(
        build(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "LlamaForCausalLM .* offloaded": lambda: build().to("meta"),
    "Linear .* needs a transformers model": lambda: torch.nn.Linear(1, 1),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_at_construction_by_name(message):
    model = REFUSED[message]()
    with pytest.raises(UnsupportedError, match=message):
        CacheEngine(model)


def test_gathering_is_announced(caplog):
    CacheEngine(tiny("llama")).close()
    assert caplog.text == ""
    CacheEngine(tiny("bloom")).close()
    assert "BloomForCausalLM cannot be replaced" in caplog.text
    assert "gathers one layer at a time" in caplog.text


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_model_is_as_before_outside_the_engine(attention):
    model, ids, elsewhere = build(attention=attention), tokens(20), []
    expected, signature, attributes = stock_logits(model, ids), inspect.signature(model.forward), set(vars(model))
    main = threading.get_ident()

    def use_it_in_another_thread(*_):
        if threading.get_ident() == main:
            thread = threading.Thread(target=lambda: elsewhere.append(stock_logits(model, ids)))
            thread.start()
            thread.join()

    with engine_for(model, 10) as engine, engine.cache_for(ids) as cache:
        with model.model.layers[0].register_forward_hook(use_it_in_another_thread):
            model(ids, **with_cache(model, cache))
        assert (model.config._attn_implementation, inspect.signature(model.forward)) == (attention, signature)
        assert torch.equal(stock_logits(model, ids), expected)
        assert model(ids).logits.requires_grad
        twin = copy.deepcopy(model)
    assert torch.equal(elsewhere[0], expected)
    assert set(vars(model)) == attributes
    torch.nn.init.zeros_(model.lm_head.weight)
    assert torch.equal(stock_logits(twin, ids), expected)


def test_a_failed_forward_leaves_the_cache_as_it_was():
    model, ids = build(), tokens(20)

    def interrupt(*_):
        raise KeyboardInterrupt

    with engine_for(model, 4, 10) as engine, engine.cache_for(ids) as cache:
        model(ids[:, :10], **with_cache(model, cache))
        with model.model.layers[0].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(tokens(7, seed=1), **with_cache(model, cache))
        assert (cache.get_seq_length(), model.config._attn_implementation) == (10, "sdpa")
        assert_same(model(ids[:, 10:], **with_cache(model, cache)).logits, stock_logits(model, ids)[:, 10:])


def test_the_models_own_generate_takes_the_cache():
    model, ids = tiny(), tokens(22)
    with engine_for(model, 4, 10) as engine:
        for reused in (0, 20):
            with engine.cache_for(ids) as cache:
                assert cache.get_seq_length() == reused
                output = model.generate(ids, max_new_tokens=6, **with_cache(model, cache))
            assert output.tolist() == model.generate(ids, max_new_tokens=6).tolist()


def test_inference_mode_and_a_model_in_training_mode():
    model = build().train()
    with torch.inference_mode():
        engine = engine_for(model, 4, 10)
        feed(engine, model, tokens(30))
    with engine:
        assert feed(engine, model, tokens(39)) == 28


def test_cropping_a_sliding_window_needs_recording():
    model, ids = tiny("mistral"), tokens(40)
    with engine_for(model, 20) as engine, engine.cache_for(ids) as cache:
        model(ids[:, :25], **with_cache(model, cache))
        with pytest.raises(UnsupportedError, match="activate_past_recording"):
            cache.crop(-12)
        cache.activate_past_recording()
        model(tokens(15, seed=1), **with_cache(model, cache))
        cache.crop(-15)
        assert_same(model(ids[:, 25:], **with_cache(model, cache)).logits, stock_logits(model, ids)[:, 25:])


def test_misuse_is_refused_with_the_fix():
    model, ids = build(), tokens(9)
    with engine_for(model, 10) as engine, engine.cache_for(ids) as cache:
        passed = with_cache(model, cache)
        model(ids, **passed)
        misuses = {
            "not to a part of it": lambda: model.model(ids, **passed),
            "holds 1 sequences and the call has 2": lambda: model(ids.repeat(2, 1), **passed),
            "cannot be copied": lambda: copy.deepcopy(cache),
            "no keys tensor": lambda: cache.layers[0].keys,
            "negated": lambda: cache.crop(3),
            "drop use_cache": lambda: engine.generate(ids, use_cache=False),
            "drop cache_implementation": lambda: engine.generate(ids, cache_implementation="static"),
            "shape .sequences, tokens.": lambda: engine.cache_for(ids[0]).__enter__(),
            "autocast": torch.autocast("cpu")(lambda: model(ids, **passed)),
            "create a new engine": lambda: model.double()(ids, **passed),
        }
        for message, misuse in misuses.items():
            with pytest.raises(UnsupportedError, match=message):
                misuse()
        assert cache.get_seq_length() == 9
    with pytest.raises(CacheError, match="is closed"):
        model(ids, **passed)
    with pytest.raises(CacheError, match="engine is closed"):
        engine.generate(ids)


def test_a_forked_child_is_refused(monkeypatch):
    with engine_for(tiny(), 10) as engine, monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(UnsupportedError, match="fork"):
            engine.flush()


def test_rows_that_leave_a_batch_take_their_passed_tokens_along():
    model = tiny("mistral")
    with engine_for(model, 40, disable_radix_cache=True) as engine, engine.cache_for(tokens(32, rows=2)) as cache:
        model(tokens(32, rows=2), **with_cache(model, cache))
        counts = [engine.report().residency.logical_cached_tokens]
        for rows in ([1, 1], [1]):
            cache.batch_select_indices(torch.tensor(rows))
            counts.append(engine.report().residency.logical_cached_tokens)
    assert (counts, engine.report().residency.logical_cached_tokens) == ([64, 32, 32], 0)
