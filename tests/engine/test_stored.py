"""What users have stored: the samples of each format still open, and no damage to them gives a wrong answer.

Those of format 1 were written by kvgauge 0.1.0. Never regenerate a sample: add new ones for a new format.
"""

import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgauge.engine import CacheConfig, CacheEngine, CacheError
from kvgauge.engine.blocks.keys import chain, root_key
from tests.engine.faults import FaultyDisk, block_files, flip
from tests.engine.support import engine_for, feed, probe_each_model_once

SAMPLES = Path(__file__).with_name("samples")
PROMPT = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7]])
MODELS = {path.name: transformers.AutoModelForCausalLM.from_pretrained(path / "model") for path in SAMPLES.iterdir()}

EDITS = st.lists(
    st.tuples(st.integers(0, 10**4), st.sampled_from([1, 1, 0, 8, 10**4]), st.binary(max_size=8)),
    min_size=1,
    max_size=3,
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module", autouse=True)
def _one_probe():
    with pytest.MonkeyPatch.context() as patch:
        probe_each_model_once(patch)
        yield


@contextmanager
def copy_of(sample):
    with tempfile.TemporaryDirectory() as folder:
        yield Path(shutil.copytree(SAMPLES / sample, Path(folder) / "copy"))


def edit(path, edits):
    data = bytearray(path.read_bytes())
    for at, length, replacement in edits:
        at %= len(data) + 1
        data[at : at + length] = replacement[:length] if length == 1 else replacement
    path.write_bytes(data)


def replace_somewhere(value, steps, replacement):
    if not (steps and isinstance(value, dict | list) and value):
        return replacement
    key = list(value)[steps[0] % len(value)] if isinstance(value, dict) else steps[0] % len(value)
    value[key] = replace_somewhere(value[key], steps[1:], replacement)
    return value


def test_keys_never_change():
    keys = chain(root_key({"weights": "0"}, "salt"), [1, 2, 3, 4, 5], 2)
    assert [key.hex() for key in keys] == [
        "00534234f07a69fbd4fa3aed090d8309599d6129",
        "a622969794180207c815f3294337a8e06d49c8c7",
    ]


def samples(pattern):
    return sorted(str(path.relative_to(SAMPLES)) for path in SAMPLES.glob(f"*/{pattern}"))


def from_disk(name, folder):
    with engine_for(MODELS[name], 8, 0, 20, folder) as engine:
        reused = feed(engine, MODELS[name], PROMPT)
        assert reused == engine.report().prefix_cache.hit_tokens["disk"]
    return reused


@pytest.mark.parametrize("sample", samples("disk-*"))
def test_the_disk_sample_opens(sample):
    with copy_of(sample) as folder:
        assert from_disk(Path(sample).parent.name, folder) == 12


@pytest.mark.parametrize("sample", samples("prompt-cache-*"))
def test_the_prompt_cache_sample_opens(sample):
    model = MODELS[Path(sample).parent.name]
    with engine_for(model, 30) as engine:
        assert engine.load_prompt_cache(SAMPLES / sample).tolist() == PROMPT[:, :12].tolist()
        assert feed(engine, model, PROMPT) == 12


def test_files_of_many_small_groups_are_converted_to_a_few():
    with copy_of("deep/disk-v1") as folder:
        before = block_files(folder)
        engine_for(MODELS["deep"], 8, 0, 20, folder).close()
        assert [path.name for path in block_files(folder)] == [
            path.name for path in block_files(SAMPLES / "deep/disk-v2")
        ]
        assert {path.read_bytes()[8] for path in block_files(folder)} == {2}
        assert len(block_files(folder)) < 0.6 * len(before)


def test_a_disk_that_was_exactly_full_is_converted_whole():
    with copy_of("deep/disk-v1") as folder:
        budget = sum(path.stat().st_size for path in block_files(folder))
        config = CacheConfig(disk_budget=budget, disk_path=folder, block_tokens=4)
        with CacheEngine(MODELS["deep"], config) as engine:
            assert len(block_files(folder)) == len(block_files(SAMPLES / "deep/disk-v2"))
            assert feed(engine, MODELS["deep"], PROMPT) == 12


def test_a_conversion_that_cannot_write_loses_nothing(monkeypatch):
    with copy_of("deep/disk-v1") as folder:
        disk, before = FaultyDisk(monkeypatch), block_files(folder)
        disk.full = True
        engine_for(MODELS["deep"], 8, 0, 20, folder).close()
        assert block_files(folder) == before
        disk.full = False
        assert from_disk("deep", folder) == 12


@pytest.mark.parametrize("sample", ["deep/disk-v1", "hybrid/disk-v2"])
def test_no_damaged_file_is_converted_or_resumed_from(sample):
    reused = set()
    for number in range(len(block_files(SAMPLES / sample))):
        with copy_of(sample) as folder:
            flip(block_files(folder)[number], 30)
            reused.add(from_disk(Path(sample).parent.name, folder))
    assert min(reused) == 0


def test_a_prompt_cache_keeps_to_format_1_where_that_can_hold_the_model(tmp_path):
    for name, version in {"deep": 1, "hybrid": 2}.items():
        with engine_for(MODELS[name], 30) as engine:
            engine.save_prompt_cache(tmp_path / name, PROMPT)
        assert json.loads((tmp_path / name / "manifest.json").read_text())["version"] == version


@settings(max_examples=150)
@given(name=st.sampled_from(["full", "mixed"]), pick=st.integers(0, 99), edits=EDITS, device=st.sampled_from([2, 8]))
def test_fuzzed_block_files(name, pick, edits, device):
    with copy_of(f"{name}/disk-v1") as folder:
        files = block_files(folder)
        path = files[pick % len(files)]
        before = path.read_bytes()
        with engine_for(MODELS[name], device, 0, 20, folder) as engine:
            edit(path, edits)  # after start-up, which would weed out a file of the wrong size unread
            intact = path.read_bytes().startswith(before)
            reused = feed(engine, MODELS[name], PROMPT)
            # A sliding layer's oldest block is not needed, so its loss goes unnoticed.
            assert reused == 12 if intact else reused < 12 or name == "mixed"


@settings(max_examples=60)
@given(pick=st.integers(0, 99), at=st.integers(0, 70), text=st.text("0123456789abcdef-.kv", max_size=3))
def test_fuzzed_block_file_names(pick, at, text):
    with copy_of("full/disk-v1") as folder:
        files = block_files(folder)
        path = files[pick % len(files)]
        path.replace(path.with_name(path.name[:at] + text + path.name[at + 1 :]))
        with engine_for(MODELS["full"], 8, 0, 20, folder) as engine:
            assert (feed(engine, MODELS["full"], PROMPT) == 12) == path.exists()


def load_and_check(folder):
    """Refused with our own error, or else every logit is right."""
    with engine_for(MODELS["full"], 8) as engine:
        try:
            engine.load_prompt_cache(folder)
        except CacheError as error:
            assert str(folder) in str(error)
        assert feed(engine, MODELS["full"], PROMPT) in (0, 4, 8, 12)


@settings(max_examples=150)
@given(file=st.sampled_from(["manifest.json", "shard-00000.safetensors"]), edits=EDITS)
def test_fuzzed_prompt_cache_bytes(file, edits):
    with copy_of("full/prompt-cache-v1") as folder:
        edit(folder / file, edits)
        load_and_check(folder)


@settings(max_examples=150)
@given(in_shard=st.booleans(), steps=st.lists(st.integers(0, 20), max_size=4), value=JSON)
def test_fuzzed_prompt_cache_structure(in_shard, steps, value):
    with copy_of("full/prompt-cache-v1") as folder:
        path = folder / ("shard-00000.safetensors" if in_shard else "manifest.json")
        data = path.read_bytes()
        end = 8 + int.from_bytes(data[:8], "little") if in_shard else len(data)
        text = json.dumps(replace_somewhere(json.loads(data[8 * in_shard : end]), steps, value)).encode()
        path.write_bytes(len(text).to_bytes(8, "little") * in_shard + text + data[end:])
        load_and_check(folder)
