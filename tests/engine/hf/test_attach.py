"""The ways in which people call a model: pipelines, streamers and torch.compile."""

import copy
import threading
import tomllib

import peft
import pytest
import torch
import transformers

from kvgauge.engine import CacheEngine, CacheError, UnsupportedError
from kvgauge.engine.hf import probe
from tests.engine.hf.test_logits import assert_same_generation, hits
from tests.engine.support import (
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
from tests.models.images import image_prompt
from tests.models.tiny import build_tiny
from tests.support.tools import ROOT

TEXT = "The keeper counted ships from the lighthouse, and wrote the weather beside each name."
SHORT = {"max_new_tokens": 3, "do_sample": False}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return transformers.AutoTokenizer.from_pretrained(save_with_tokenizer(tiny(), tmp_path_factory.mktemp("model")))


def bypassed(engine):
    return engine.report().misses.tokens["bypassed"]


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_a_pipeline_reuses_and_the_model_is_then_as_before(family, tokenizer):
    model = build(family)
    pipe = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    attributes, expected = set(vars(model)), pipe(TEXT, **SHORT)
    with engine_for(model, 400) as engine:
        with engine.attach():
            assert [pipe(TEXT, **SHORT) for _ in range(2)] == [expected] * 2
        assert (pipe(TEXT, **SHORT), set(vars(model))) == (expected, attributes)
        assert (hits(engine), engine.report().prefix_cache.query_tokens) == (84, 2 * len(TEXT))


def test_a_streamer_in_another_thread(tokenizer):
    model, ids = build(), tokens(30)
    expected = tokenizer.decode(model.generate(ids, **SHORT)[0, 30:])
    with engine_for(model, 40) as engine, engine.attach():
        for _ in range(2):
            streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
            thread = threading.Thread(target=model.generate, args=(ids,), kwargs=SHORT | {"streamer": streamer})
            thread.start()
            assert "".join(streamer) == expected
            thread.join()
        assert hits(engine) == 28


@pytest.mark.parametrize(
    "arguments",
    [{"stop_strings": ["zzz"]}, {"cache_implementation": "dynamic"}, {"use_cache": True}, {"labels": None}],
    ids=str,
)
def test_an_argument_that_does_not_shape_kv_changes_nothing(arguments, tokenizer, tmp_path, caplog):
    with engine_for(tiny(), 4, 0, 40, tmp_path) as engine:  # The prompt fits only if it is run in chunks.
        for _ in range(2):
            assert_same_generation(engine, tiny(), tokens(50), **SHORT, **arguments, tokenizer=tokenizer)
        assert (hits(engine), bypassed(engine), "bypassed" in caplog.text) == (48, 0, False)


@pytest.mark.parametrize(("family", "reused"), [("bert", 28), ("gpt2", 0)])
def test_token_types_of_zero_are_plain_only_where_the_model_agrees(family, reused):
    model, ids = build(family, is_decoder=True), tokens(30)
    with engine_for(model, 40) as engine:
        assert_same_generation(engine, model, ids, **SHORT)
        assert_same_generation(engine, model, ids, **SHORT, token_type_ids=torch.zeros_like(ids))
        assert (hits(engine), bypassed(engine)) == (reused, 0 if reused else 30)


def test_a_call_that_lifts_causality_shares_nothing():
    model, ids = tiny(), tokens(30)
    with engine_for(model, 40) as engine:
        with engine.cache_for(ids) as cache:
            model(ids, is_causal=False, **with_cache(model, cache))
        assert feed(engine, model, ids) == 0


def test_a_call_that_the_engine_would_refuse_runs_as_before_and_is_counted(caplog):
    model, ids = build(), tokens(30)

    def own_loop(model, input_ids, **_):
        return input_ids

    calls = {
        "sets use_cache itself": lambda: model.generate(ids, **SHORT, use_cache=False),
        "sets cache_implementation itself": lambda: model.generate(ids, **SHORT, cache_implementation="static"),
        f"sets {next(iter(with_cache(model, None)))} itself": lambda: model.generate(
            ids, **SHORT, **with_cache(model, transformers.DynamicCache())
        ),
        "autocast is on": torch.autocast("cpu")(lambda: model.generate(ids, **SHORT)),
        "did not use the cache": lambda: model.generate(ids, **SHORT, custom_generate=own_loop),
    }
    expected = {reason: call() for reason, call in calls.items()}
    with engine_for(model, 40) as engine, engine.attach():
        for reason, call in [*calls.items()] * 2:
            assert torch.equal(call(), expected[reason])
        assert bypassed(engine) == engine.report().prefix_cache.query_tokens == 2 * len(calls) * 30
    assert [caplog.text.count(reason) for reason in calls] == [1] * len(calls)


def test_a_chat_that_passes_its_last_cache_back():
    model = build()
    keyword = next(iter(with_cache(model, None)))
    with engine_for(model, 40) as engine, engine.attach():
        first = model.generate(tokens(30), **SHORT, return_dict_in_generate=True)
        ids = torch.cat([first.sequences, tokens(5, seed=1)], 1)
        second = model.generate(ids, **SHORT, **{keyword: first[keyword]})
        assert hits(engine) == 32
    assert torch.equal(second, model.generate(ids, **SHORT))


def test_a_cache_that_is_passed_back_without_all_that_it_held_is_refused():
    model = build_tiny("image-text", "llava")
    keyword, text = next(iter(with_cache(model, None))), {"input_ids": tokens(30)}
    with engine_for(model, 60) as engine, engine.attach():
        for prompt, left_out in [(image_prompt(model, tokens(9), tokens(5), 0), 0), (text, 32)]:
            first = model.generate(**prompt, **SHORT, return_dict_in_generate=True)
            ids = torch.cat([first.sequences, tokens(5, seed=1)], 1)
            with pytest.raises(UnsupportedError, match="pass the whole conversation, with its images"):
                model.generate(ids[:, left_out:], attention_mask=torch.ones_like(ids), **{keyword: first[keyword]})


def test_an_attached_model_can_assist_another(caplog):
    assistant, expected = build(seed=1), tiny().generate(tokens(30), max_new_tokens=8)
    with engine_for(assistant, 60) as engine, engine.attach():
        assert torch.equal(tiny().generate(tokens(30), max_new_tokens=8, assistant_model=assistant), expected)
        assert bypassed(engine) == engine.report().prefix_cache.query_tokens >= 30
    assert "another's assistant" in caplog.text


def test_the_engines_own_ways_are_counted_once_while_it_is_attached():
    model, ids = build(), tokens(30)
    with engine_for(model, 40) as engine, engine.attach():
        engine.generate(ids, **SHORT)
        with engine.cache_for(ids) as cache:
            model.generate(ids, **SHORT, **with_cache(model, cache))
        copy.deepcopy(model).generate(ids, **SHORT)
        assert (engine.report().prefix_cache.query_tokens, hits(engine)) == (60, 28)


def test_salts_and_the_order_of_undoing():
    model, ids = build(), tokens(30)
    with engine_for(model, 40) as one, engine_for(model, 40) as other:
        first, _ = one.attach(), other.attach(salt="a")
        first.close()
        for salt in ({}, {"salt": "b"}, {"salt": "a"}):
            model.generate(ids, **SHORT, **salt)
        assert (one.report().prefix_cache.query_tokens, hits(other)) == (0, 28)
    assert "generate" not in vars(model)
    with pytest.raises(CacheError, match="is closed"):
        one.attach()


def test_a_model_with_adapters():
    model = peft.get_peft_model(build(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    expected = model.generate(input_ids=tokens(30), **SHORT)
    with engine_for(model, 40) as engine, engine.attach():
        assert all(torch.equal(model.generate(input_ids=tokens(30), **SHORT), expected) for _ in range(2))
        assert hits(engine) == 28


def compile_forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model


def compile_layers(model, **options):
    for number, layer in enumerate(model.model.layers):
        model.model.layers[number] = torch.compile(layer, **options)
    return model


@pytest.mark.parametrize(
    "compiled",
    [torch.compile, compile_forward, compile_layers, lambda model, **options: model.compile(**options) or model],
    ids=["model", "forward", "layers", "in place"],
)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_runs_uncompiled_and_shares_blocks_with_the_plain_one(compiled, fullgraph, tmp_path, caplog):
    torch.compiler.reset()
    with engine_for(tiny(), 20, 0, 20, tmp_path) as engine:
        feed(engine, tiny(), tokens(30))
        config = engine._store.config
    model = compiled(build(), backend="eager", fullgraph=fullgraph)
    with CacheEngine(model, config) as engine, engine.attach():
        assert torch.equal(model.generate(tokens(30), **SHORT), tiny().generate(tokens(30), **SHORT))
        with engine.cache_for(tokens(40)) as cache:
            logits = model(tokens(40)[:, 28:], **with_cache(model, cache)).logits
        assert_same(logits, stock_logits(tiny(), tokens(40))[:, 28:])
        assert hits(engine) == 56
    assert caplog.text.count("run it uncompiled") == 1


def test_a_compiled_wrapper_that_the_engine_was_not_given():
    torch.compiler.reset()
    model, ids = build(), tokens(30)
    with engine_for(model, 20) as engine, engine.cache_for(ids) as cache:
        with pytest.raises(Exception, match="give the engine the compiled model"):
            torch.compile(model, backend="eager", fullgraph=True)(ids, **with_cache(model, cache))
        logits = torch.compile(model, backend="eager")(ids, **with_cache(model, cache)).logits
    assert_same(logits, stock_logits(model, ids))


def test_an_old_transformers_is_named_and_a_newer_one_is_warned_of(monkeypatch, caplog):
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["engine"]
    [required] = (line for line in extra if line.startswith("transformers"))
    assert required == f"transformers>=5.{probe.OLDEST_TRANSFORMERS[1]},<5.{probe.NEWEST_TRANSFORMERS[1] + 1}"
    monkeypatch.setattr(probe.transformers, "__version__", "5.17.0")
    with pytest.raises(UnsupportedError, match=r"supports transformers 5\.20 to 5\.27, and 5\.17\.0 is installed"):
        CacheEngine(tiny())
    monkeypatch.setattr(probe.transformers, "__version__", "5.28.0.dev0")
    CacheEngine(tiny()).close()
    assert "5.28.0.dev0 is installed" in caplog.text
