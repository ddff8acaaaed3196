"""Models that keep a position offset from an image request, such as Qwen-VL."""

import json
import threading

import pytest
import torch
import transformers

from kvgauge.engine.blocks.keys import POSITIONS_PART
from kvgauge.engine.hf.fingerprint import Fingerprinter
from tests.engine.support import VOCABULARY, assert_same, engine_for, feed, stock_logits, tokens, with_cache

IMAGE, START = VOCABULARY, VOCABULARY + 1
_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
_OUTPUT = {"intermediate_size": 16, "out_hidden_size": 32}
VISION = {
    "qwen2_vl": _VISION | {"embed_dim": 16, "hidden_size": 32},
    "qwen2_5_vl": _VISION | _OUTPUT | {"window_size": 16, "fullatt_block_indexes": [0]},
    "qwen3_vl": _VISION | _OUTPUT | {"num_position_embeddings": 16, "deepstack_visual_indexes": []},
}


@pytest.fixture(params=VISION)
def model(request):
    text = {
        "vocab_size": VOCABULARY + 3,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "initializer_range": 0.2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
        "bos_token_id": None,
        "eos_token_id": None,
    }
    ids = {"image_token_id": IMAGE, "vision_start_token_id": START, "video_token_id": START + 1}
    config = transformers.AutoConfig.for_model(
        request.param, text_config=text, vision_config=VISION[request.param], **ids
    )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def with_image(before=9, side=8):
    """The ids of text, an image and more text, and the arguments that a processor would add."""
    ids = torch.cat([tokens(before), torch.tensor([[START] + [IMAGE] * (side**2 // 4)]), tokens(5, seed=1)], 1)
    pixels = torch.randn(side**2, 12, generator=torch.Generator().manual_seed(0))
    grid = torch.tensor([[1, side, side]])
    return ids, {"pixel_values": pixels, "image_grid_thw": grid, "mm_token_type_ids": (ids == IMAGE).int()}


def see_an_image(model):
    ids, image = with_image(side=12)
    stock_logits(model, ids, **image)
    assert model.model.rope_deltas.item() != 0


def test_text_after_an_image_request_has_the_stock_logits_also_on_disk(model, tmp_path):
    with engine_for(model, 4, 5, 40, tmp_path, prefill_chunk_tokens=8) as engine:
        ids, image = with_image()
        engine.generate(ids, max_new_tokens=2, **image)
        offset = model.model.rope_deltas
        assert [feed(engine, model, tokens(50)) for _ in range(2)] == [8, 48]  # 8 came before the image
        assert model.model.rope_deltas is offset
    model.model.rope_deltas = None
    with engine_for(model, 4, 2, 40, tmp_path) as engine:
        assert feed(engine, model, tokens(60)) == 48


def test_an_image_request_in_another_thread_does_not_reach_the_text(model):
    main = threading.get_ident()

    def interleave(*_):
        if threading.get_ident() == main:
            thread = threading.Thread(target=see_an_image, args=(model,))
            thread.start()
            thread.join()

    with engine_for(model, 20, prefill_chunk_tokens=8) as engine, model.model.register_forward_pre_hook(interleave):
        feed(engine, model, tokens(30))


def test_decoding_with_a_processors_arguments(model):
    ids = tokens(20)
    see_an_image(model)
    with engine_for(model, 20) as engine, engine.cache_for(ids) as cache:
        steps = [
            model(part, mm_token_type_ids=torch.zeros_like(part), **with_cache(model, cache)).logits
            for part in ids.split([18, 1, 1], 1)
        ]
    assert_same(torch.cat(steps, 1), stock_logits(model, ids))


@pytest.mark.parametrize("reused", [0, 8])
def test_a_request_with_an_image_keeps_its_own_offset_until_the_image_is_cropped(model, reused):
    (ids, image), more = with_image(), tokens(6, seed=2)
    types = torch.nn.functional.pad(image["mm_token_type_ids"], (0, 6))
    expected = stock_logits(model, torch.cat([ids, more], 1), **image | {"mm_token_type_ids": types})
    with engine_for(model, 40) as engine:
        feed(engine, model, ids[:, : reused + 1])
        see_an_image(model)
        with engine.cache_for(ids) as cache:
            assert cache.get_seq_length() == reused
            passed, rest = with_cache(model, cache), image["mm_token_type_ids"][:, reused:]
            first = model(ids[:, reused:], **image | {"mm_token_type_ids": rest}, **passed).logits
            assert_same(torch.cat([first, model(more, **passed).logits], 1), expected[:, reused:])
            cache.crop(reused - cache.get_seq_length())
            assert_same(model(tokens(30)[:, reused:], **passed).logits, stock_logits(model, tokens(30))[:, reused:])
        assert feed(engine, model, tokens(30)) == 28


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("text_first", [False, True])
def test_a_chat_of_images_is_numbered_as_one_input_whatever_runs_between_its_turns(model, text_first, padding):
    text, (ids, image) = (tokens(6, seed=3), {}), with_image(before=4)
    turns = [text] * text_first + [(ids, image), text, (ids, image), text]
    turns[0] = (torch.nn.functional.pad(turns[0][0], (padding, 0)), turns[0][1])
    whole = torch.cat([part for part, _ in turns], 1)
    mask, types = (torch.arange(whole.shape[1]) >= padding).long()[None], (whole == IMAGE).int()
    both = {name: torch.cat([image[name]] * 2) for name in ("pixel_values", "image_grid_thw")}
    expected, logits = stock_logits(model, whole, attention_mask=mask, mm_token_type_ids=types, **both), []
    with engine_for(model, 40) as engine, engine.cache_for(whole) as cache:
        for part, arguments in turns:
            see_an_image(model)
            start, stop = cache.get_seq_length(), cache.get_seq_length() + part.shape[1]
            arguments = arguments | {"mm_token_type_ids": types[:, start:stop], "attention_mask": mask[:, :stop]}
            logits.append(model(part, **arguments, **with_cache(model, cache)).logits)
    assert_same(torch.cat(logits, 1)[:, padding:], expected[:, padding:])


def test_generate_goes_on_from_its_own_image_after_another_request(model):
    (ids, image), options = with_image(), {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, max_new_tokens=6, **image, **options).logits
    with engine_for(model, 40) as engine, engine.cache_for(ids) as cache:
        first = model.generate(ids, max_new_tokens=3, **image, **with_cache(model, cache))
        see_an_image(model)
        assert_same(model.generate(first, max_new_tokens=3, **options, **with_cache(model, cache)).logits, expected[3:])


def test_each_row_keeps_its_offset_when_rows_are_chosen(model):
    (ids, image), more = with_image(), tokens(3, seed=2)
    rows = torch.cat([ids, tokens(ids.shape[1])])
    longer = torch.cat([rows, more.repeat(2, 1)], 1)
    expected = stock_logits(model, longer, **image | {"mm_token_type_ids": (longer == IMAGE).int()})
    with engine_for(model, 40) as engine, engine.cache_for(rows) as cache:
        model(rows, **image | {"mm_token_type_ids": (rows == IMAGE).int()}, **with_cache(model, cache))
        cache.batch_select_indices(torch.tensor([1, 0, 0]))
        assert_same(model(more.repeat(3, 1), **with_cache(model, cache)).logits, expected[[1, 0, 0], -3:])


@pytest.mark.parametrize("images", [False, True])
def test_the_models_own_generate_on_a_reused_prefix(model, images):
    ids, image = with_image() if images else (tokens(11), {})
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, **image}
    expected = model.generate(ids, **options).logits
    with engine_for(model, 40) as engine:
        feed(engine, model, ids[:, :9])
        see_an_image(model)
        with engine.cache_for(ids) as cache:
            assert cache.get_seq_length() == 8
            assert_same(model.generate(ids, **options, **with_cache(model, cache)).logits, expected)


def test_what_was_stored_without_the_positions_part_is_never_served(model, monkeypatch, tmp_path, caplog):
    fingerprint = Fingerprinter.fingerprint

    def as_first_released(fingerprinter):
        found = fingerprint(fingerprinter)
        del found.parts[POSITIONS_PART]
        return found

    with monkeypatch.context() as patch:
        patch.setattr(Fingerprinter, "fingerprint", as_first_released)
        with engine_for(model, 20, 0, 40, tmp_path / "kv") as engine:
            engine.save_prompt_cache(tmp_path / "saved", tokens(21))
    assert POSITIONS_PART not in json.loads((tmp_path / "saved/manifest.json").read_text())["model"]
    with engine_for(model, 20, 0, 40, tmp_path / "kv") as engine:
        assert engine.report().residency.disk_blocks == 10
        assert engine.load_prompt_cache(tmp_path / "saved").tolist() == tokens(20).tolist()
        assert feed(engine, model, tokens(21)) == 0
    assert "save it anew" in caplog.text
