"""``kvgauge size``."""

import gzip
import json

import pytest

from kvgauge.forecast.model_size import token_bytes
from tests.support.tools import data, run

REQUESTS = [(1024, [1, 2]), (700, [1, 3]), (512, [4]), (1100, [1, 2, 5]), (700, [1, 3])]
TRACE = "".join(json.dumps({"timestamp": 0, "input_length": n, "hash_ids": ids}) + "\n" for n, ids in REQUESTS)
LLAMA_8B = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}


def size(tmp_path, content, *flags):
    (tmp_path / "trace").write_bytes(content)
    return run("size", tmp_path / "trace", *flags)


def test_the_conversation_trace_gives_the_reference_integers():
    capacities = [f"--capacity={blocks}" for blocks in (1000, 10_000, 30_000, 100_000)]
    found = json.loads(run("size", data("traces/conversation_trace.jsonl"), "--json", *capacities).stdout)
    totals = [found[name] for name in ("requests", "block_references", "distinct_blocks", "prompt_tokens")]
    assert totals == [12_031, 288_500, 182_790, 144_793_823]
    assert [(point["hit_blocks"], round(point["hit_ratio"], 4)) for point in (*found["curve"], found["unlimited"])] == [
        (12_847, 0.0454),
        (61_046, 0.2157),
        (93_978, 0.3322),
        (104_924, 0.3708),
        (105_710, 0.3736),
    ]


def test_the_table_the_plot_and_the_smallest_size_in_bytes(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"torch_dtype": "bfloat16"}))
    text = size(tmp_path, TRACE.encode(), "--capacity=2", "--model-config", tmp_path).stdout
    rows = [line.split() for line in text.splitlines()]
    assert ["2", "1,024", "128", "MiB", "3", "1,536", "0.3806"] in rows
    assert ["unlimited", "5", "2,236", "0.5540"] in rows
    assert "█" in text
    assert text.endswith("4 blocks (2,048 tokens, 256 MiB) get 90% of the possible hits.\n")


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(TRACE.encode(), mtime=0),
        TRACE.replace("\n", "\r\n\r\n").rstrip().encode("utf-8-sig"),
        gzip.compress(TRACE.encode("utf-16"), mtime=0),
    ],
    ids=["gzip", "BOM, CRLF and blank lines", "UTF-16 in gzip"],
)
def test_a_trace_as_people_save_it(tmp_path, content):
    assert size(tmp_path, content, "--json").stdout == run("size", "-", "--json", input=TRACE).stdout != ""


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TRACE.encode() + b"\n{oops\n", "line 7: JSON is malformed"),
        (TRACE.encode() + b'{"input_length": 5}', "line 6: Object missing required field `hash_ids`"),
        (TRACE.encode() + b"\xff\xfe\xfd", "line 6: this is not JSON text"),
        (b'{"input_length": 64, "hash_ids": [1, 2, 3, 4]}', "line 1: 64 tokens do not make 4 blocks of 512"),
        (gzip.compress(TRACE.encode(), mtime=0)[:-20], "damaged or cut short"),
        (b"\n", "has no request"),
    ],
)
def test_a_bad_line_is_named(tmp_path, content, message):
    result = size(tmp_path, content)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_whole_numbers_may_have_a_point(tmp_path):
    found = json.loads(size(tmp_path, b'{"input_length": 4.0, "hash_ids": [1.0]}\n' * 2, "--json").stdout)
    assert found["unlimited"]["hit_tokens"] == 4


def test_a_trace_without_repeats_has_no_best_size(tmp_path):
    assert "no cache would hit" in size(tmp_path, b'{"input_length": 5, "hash_ids": [1]}').stdout


@pytest.mark.parametrize(
    ("config", "kibibytes"),
    [
        (LLAMA_8B, 128),
        ({"text_config": LLAMA_8B | {"head_dim": 256}}, 256),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, 36),
        ({"num_hidden_layers": 61, "num_attention_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, 68.625),
    ],
    ids=["grouped heads", "multimodal", "GPT-2", "MLA"],
)
def test_the_bytes_of_a_token(tmp_path, config, kibibytes):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert token_bytes(tmp_path, "float16") == kibibytes * 1024
    with pytest.raises(ValueError, match="give --kv-dtype"):
        token_bytes(tmp_path, None)


@pytest.mark.parametrize(
    "hybrid",
    [
        {"layer_types": ["mamba"]},
        {"attn_layer_period": 8},
        {"hybrid_override_pattern": "M-M*"},
        {"text_config": LLAMA_8B | {"full_attention_interval": 4}},
    ],
)
def test_a_model_with_layers_that_keep_no_kv_gets_no_guess(tmp_path, hybrid):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | hybrid))
    with pytest.raises(ValueError, match="leave --model-config out"):
        token_bytes(tmp_path, "float16")
