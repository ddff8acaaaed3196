"""The cache never changes an answer."""

import weakref

import pytest
import torch
import transformers

from tests.engine.support import (
    FAMILIES,
    assert_same,
    build,
    engine_for,
    feed,
    pretrained,
    stock_logits,
    tiny,
    tokens,
    with_cache,
)

BUDGETS = {
    "fits": {"device": 200, "block": 4},
    "all tiers": {"device": 4, "host": 3, "disk": 200, "block": 4},
    "odd blocks": {"device": 4, "host": 60, "block": 7, "prefill_chunk_tokens": 5},
    "disk only": {"device": 5, "disk": 400, "block": 1},
    "no device": {"device": 0, "host": 60, "block": 16},
}
DETAILS = {"return_dict_in_generate": True, "output_logits": True}


_STOCK_RESULTS = weakref.WeakKeyDictionary()


def stock_generation(model, ids, arguments):
    """Many tests compare with the same generation, which is made only once."""
    known = _STOCK_RESULTS.setdefault(model, {})
    key = repr(
        [value.tolist() if torch.is_tensor(value) else value for value in (ids, *arguments, *arguments.values())]
    )
    if key not in known:
        torch.manual_seed(1)
        known[key] = model.generate(ids, **arguments, **DETAILS)
    return known[key]


def assert_same_generation(engine, model, ids, tolerance=1e-4, **arguments):
    expected = stock_generation(model, ids, arguments)
    torch.manual_seed(1)
    actual = engine.generate(ids, **arguments, **DETAILS)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits), tolerance)
    return actual.sequences


def hits(engine):
    return sum(engine.report().prefix_cache.hit_tokens.values())


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_of_two_turns_matches_the_stock_cache(family, budget, tmp_path):
    model, block = tiny(family), BUDGETS[budget]["block"]
    with engine_for(model, path=tmp_path, **BUDGETS[budget]) as engine:
        first = assert_same_generation(engine, model, tokens(45), max_new_tokens=10)
        assert feed(engine, model, torch.cat([first, tokens(9, seed=1)], 1)) == 54 // block * block


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((name, {}) for name in ("gpt_neox", "olmo2", "phi", "phi3", "starcoder2", "diffllama", "falcon", "mpt")),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}),
        ("mixtral", {"num_local_experts": 3}),
        ("cohere2", {"sliding_window": 7, "num_hidden_layers": 4}),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 7}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_more_architectures(family, changes):
    model = build(family, **changes)
    with engine_for(model, 4, 20) as engine:
        assert_same_generation(engine, model, tokens(30), max_new_tokens=4)
        assert feed(engine, model, tokens(30)) == 28


def test_blocks_in_all_three_tiers(tmp_path):
    model, ids = tiny(), tokens(60)
    with engine_for(model, 4, 3, 50, tmp_path) as engine, engine.cache_for(ids) as cache:
        logits = [model(ids[:, :50], **with_cache(model, cache)).logits]
        logits += [model(ids[:, n : n + 1], **with_cache(model, cache)).logits for n in range(50, 60)]
        residency = engine.report().residency
    assert (residency.device_blocks, residency.host_blocks, residency.disk_blocks) == (8, 6, 16)
    assert_same(torch.cat(logits, 1), stock_logits(model, ids))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models(name, tmp_path):
    model = pretrained(name)
    text = "The quick brown fox jumps over the lazy dog, and then it counts the stars above the quiet hill. " * 6
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    # GPT-2's logits are near -100, so this is one part in 100,000 of them.
    tolerance = 1e-3 if "gpt2" in name else 1e-4
    for budget in ({"device": 4, "host": 2, "disk": 20, "block": 16}, {"device": 8, "block": 50}):
        with engine_for(model, path=tmp_path, **budget) as engine:
            for _ in range(2):
                assert_same_generation(engine, model, ids, tolerance, max_new_tokens=4, do_sample=False)
            assert hits(engine) == (ids.shape[1] - 1) // budget["block"] * budget["block"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.02), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3"])
def test_half_precision(family, dtype, tolerance, tmp_path):
    model, ids = build(family, dtype=dtype), tokens(50)
    with engine_for(model, 4, 3, 50, tmp_path) as engine, engine.cache_for(ids) as cache:
        logits = [model(part, **with_cache(model, cache)).logits for part in ids.split([47, 1, 1, 1], 1)]
    assert_same(torch.cat(logits, 1), stock_logits(model, ids), tolerance)


@pytest.mark.parametrize("family", ["llama", "gemma3", "deepseek_v3", "gpt2", "bloom"])
@pytest.mark.parametrize(
    "mode",
    [
        {"do_sample": True, "num_return_sequences": 3, "top_k": 20},
        {"num_beams": 3},
        {"num_beams": 6, "num_return_sequences": 2},
        {"prompt_lookup_num_tokens": 4},
    ],
    ids=["sampling", "beams", "more beams than device blocks", "speculation"],
)
def test_decoding_modes(family, mode, tmp_path):
    model, ids = tiny(family), tokens(11).repeat(1, 3)
    with engine_for(model, 4, 5, 200, tmp_path) as engine:
        for _ in range(2):
            assert_same_generation(engine, model, ids, max_new_tokens=14, **mode)
        assert hits(engine) == 32


@pytest.mark.parametrize("family", FAMILIES)
def test_left_padded_batches(family, tmp_path):
    model, ids = tiny(family), tokens(30, rows=3)
    mask = (torch.arange(30) >= torch.tensor([[0], [5], [19]])).long()
    with engine_for(model, 4, 4, 200, tmp_path) as engine:
        for _ in range(2):
            assert_same_generation(engine, model, ids * mask, attention_mask=mask, max_new_tokens=7)


@pytest.mark.parametrize("padding", [(0, 2), (0, 9), (6, 0)])
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_padded_batch_that_fits_still_does_once_its_prefix_is_known(family, padding, tmp_path):
    model, ids = tiny(family), tokens(11, rows=2)
    mask = (torch.arange(11) >= torch.tensor(padding)[:, None]).long()
    with engine_for(model, 4, 0, 100, tmp_path) as engine:
        for _ in range(2):
            assert_same_generation(engine, model, ids * mask, attention_mask=mask, max_new_tokens=6)


def test_a_padded_row_shares_blocks_with_the_same_prompt_unpadded():
    model, ids = tiny(), tokens(30, rows=2)
    mask = (torch.arange(30) >= torch.tensor([[0], [5]])).long()
    with engine_for(model, 100) as engine:
        feed(engine, model, ids[:1])
        feed(engine, model, ids[1:, 5:])
        assert_same_generation(engine, model, ids * mask, attention_mask=mask, max_new_tokens=3)
        assert hits(engine) == 28 + 23


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3", "bloom"])
def test_masks_with_holes_and_right_padding(family):
    model, ids = tiny(family), tokens(40, rows=2)
    mask = torch.ones_like(ids)
    mask[0, 9:21] = mask[1, :3] = mask[1, 33:] = 0
    with engine_for(model, 4, 50) as engine, engine.cache_for(ids, mask) as cache:
        logits = [
            model(ids[:, start:stop], attention_mask=mask[:, :stop], **with_cache(model, cache)).logits
            for start, stop in [(0, 30), (30, 31), (31, 40)]
        ]
    assert_same(torch.cat(logits, 1)[mask.bool()], stock_logits(model, ids, attention_mask=mask)[mask.bool()])


@pytest.mark.parametrize("family", ["llama", "mistral", "deepseek_v3"])
def test_a_context_of_many_segments(family, tmp_path):
    model = tiny(family, **({"sliding_window": 1500} if family == "mistral" else {}))
    with engine_for(model, 20, 20, 40, tmp_path, block=64, prefill_chunk_tokens=700) as engine:
        assert_same_generation(engine, model, tokens(3000), 3e-4, max_new_tokens=3)


def test_chunks_are_joined_into_the_output_of_one_call():
    model, ids = tiny(), tokens(30)
    asked = [
        {"output_hidden_states": True},
        {"output_hidden_states": True, "logits_to_keep": 9},
        {"logits_to_keep": 9},
        {"logits_to_keep": torch.tensor([2, 20])},
        {"labels": ids},
    ]
    for arguments in asked:
        with engine_for(model, 8, prefill_chunk_tokens=4) as engine, engine.cache_for(ids) as cache:
            actual = model(ids, **arguments, **with_cache(model, cache))
        expected = model(ids, **arguments)
        for name in ("logits", "hidden_states", "loss"):
            assert_same(actual.get(name), expected.get(name))
    with engine_for(model, 8, prefill_chunk_tokens=4) as engine, engine.cache_for(ids) as cache:
        as_tuple = model(ids, None, None, cache, return_dict=False)
    assert isinstance(as_tuple, tuple)
    assert_same(as_tuple[0], stock_logits(model, ids))


def test_attention_weights_come_from_the_models_own_attention():
    model, ids = tiny(attention="eager"), tokens(20)
    with engine_for(model, 4, 10) as engine, engine.cache_for(ids) as cache:
        model(ids[:, :17], **with_cache(model, cache))
        weights = model(ids[:, 17:], output_attentions=True, **with_cache(model, cache)).attentions
    assert_same(weights[1], model(ids, output_attentions=True).attentions[1][:, :, 17:])
