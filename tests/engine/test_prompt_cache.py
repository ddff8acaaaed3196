"""Saved prefixes."""

import json
import shutil
import stat

import pytest
import safetensors.torch
import torch

from kvgauge.engine import ConfigError, StorageError, UnsupportedError
from tests.engine.faults import FaultyDisk, flip, no_free_descriptors
from tests.engine.support import build, engine_for, feed, tiny, tokens

PROMPT = torch.cat([tokens(42), tokens(5, seed=1)], 1)


@pytest.fixture
def saved(tmp_path):
    with engine_for(tiny(), 20) as engine:
        assert engine.save_prompt_cache(tmp_path / "saved", tokens(42)) == 40
    return tmp_path / "saved"


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3", "deepseek_v3"])
def test_saved_from_every_tier_and_loaded_elsewhere(family, tmp_path):
    model = tiny(family)
    with engine_for(model, 4, 2, 20, tmp_path / "kv") as engine:
        engine.save_prompt_cache(tmp_path / "here", tokens(42), salt="the author")
    shutil.move(tmp_path / "here", tmp_path / "there")
    with engine_for(model, 4, 20) as engine:
        ids = engine.load_prompt_cache(tmp_path / "there", salt="a reader")
        assert ids.tolist() == tokens(42)[:, :40].tolist()
        assert engine.report().residency.device_blocks == 0
        assert feed(engine, model, ids, salt="a reader") == 39
        assert [feed(engine, model, PROMPT, salt=salt) for salt in ("a reader", "")] == [40, 0]


def test_the_files_are_private_safetensors_and_json(saved):
    assert sorted(path.name for path in saved.iterdir()) == ["manifest.json", "shard-00000.safetensors"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (saved, *saved.iterdir())} == {0o600, 0o700}
    assert safetensors.torch.load_file(saved / "shard-00000.safetensors")["block.9.layer.1"].shape == (4, 2, 16)
    assert json.loads((saved / "manifest.json").read_text())["version"] == 1


@pytest.mark.parametrize(
    ("changes", "block", "difference"),
    [
        ({"seed": 1}, 4, r"differs in weights \(\w+ there, \w+ here\)$"),
        ({"dtype": torch.bfloat16}, 4, r"dtype \(float32 there, bfloat16 here\)"),
        ({"rms_norm_eps": 0.5}, 4, r"differs in config.rms_norm_eps \(1e-06 there, 0.5 here\)$"),
        ({}, 8, r"differs in block_tokens \(4 there, 8 here\)$"),
    ],
)
def test_one_for_another_model_is_refused_naming_the_difference(saved, changes, block, difference):
    with engine_for(build(**changes), 20, block=block) as engine, pytest.raises(UnsupportedError, match=difference):
        engine.load_prompt_cache(saved)


def test_a_damaged_shard_is_recomputed(saved, caplog):
    flip(saved / "shard-00000.safetensors", -1)
    with engine_for(tiny(), 20) as engine:
        engine.load_prompt_cache(saved)
        assert feed(engine, tiny(), PROMPT) == 36
        assert engine.report().residency.failures == 2
    assert "shard-00000.safetensors is damaged: block.9.layer.1 does not match" in caplog.text


def test_a_shard_that_could_not_be_opened_is_tried_again(saved):
    with engine_for(tiny(), 20) as engine:
        engine.load_prompt_cache(saved)
        with no_free_descriptors(), engine.cache_for(PROMPT) as cache:
            assert cache.get_seq_length() == 0
        assert feed(engine, tiny(), PROMPT) == 40


def test_edited_tokens_get_no_kv(saved):
    manifest = json.loads((saved / "manifest.json").read_text())
    manifest["tokens"][5] += 1
    (saved / "manifest.json").write_text(json.dumps(manifest))
    with engine_for(tiny(), 20) as engine:
        assert feed(engine, tiny(), engine.load_prompt_cache(saved)) == 4


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (('"version":1', '"version":3'), "has format 3, and this kvgauge reads 1 and 2"),
        (("shard-00000", "shard-00001"), "shard-00001.safetensors is missing"),
        (("shard-00000", "../saved/shard-00000"), "manifest.json is damaged"),
        (("{", ""), "manifest.json is damaged"),
    ],
)
def test_a_bad_manifest(saved, edit, message):
    (saved / "manifest.json").write_text((saved / "manifest.json").read_text().replace(*edit))
    with engine_for(tiny(), 20) as engine, pytest.raises(StorageError, match=message):
        engine.load_prompt_cache(saved)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved(saved, encoding):
    manifest = saved / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), indent=2), encoding=encoding, newline="\r\n")
    with engine_for(tiny(), 20) as engine:
        engine.load_prompt_cache(saved)
        assert feed(engine, tiny(), PROMPT) == 40


def test_a_save_that_cannot_be_done_loses_nothing(saved, monkeypatch):
    before = {path: path.read_bytes() for path in saved.iterdir()}
    with engine_for(tiny(), 20) as engine:
        with pytest.raises(StorageError, match="it exists"):
            engine.save_prompt_cache(saved, tokens(9))
        with pytest.raises(UnsupportedError, match=r"at least block_tokens \(4\) tokens"):
            engine.save_prompt_cache(saved.with_name("short"), tokens(3))
        FaultyDisk(monkeypatch).full = True
        with pytest.raises(StorageError, match="new: No space left on device"):
            engine.save_prompt_cache(saved.with_name("new"), tokens(9))
    with engine_for(tiny(), 20, disable_radix_cache=True) as engine, pytest.raises(ConfigError, match="chunk does not"):
        engine.save_prompt_cache(saved.with_name("new"), tokens(9))
    assert list(saved.parent.iterdir()) == [saved]
    assert {path: path.read_bytes() for path in saved.iterdir()} == before
