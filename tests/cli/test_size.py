"""``kvgauge size``."""

import gzip
import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from kvgauge.cli import main
from kvgauge.cli.progress import ProgressLine
from tests.forecast.traces.support import letter_tokenizer, plain_lru
from tests.support.tools import ROOT, data, missing, run

FIXTURES = ROOT / "tests/fixtures/traces"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def summary(*arguments):
    result = run("size", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    names = ("format", "block_tokens", "requests", "prompt_tokens", "distinct_blocks")
    return *(found[name] for name in names), found["unlimited"]["hit_tokens"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("unchained-ids.jsonl", ("bailian", 16, 60, 19_696, 530, 11_680)),
        ("session-deltas.jsonl", ("aiperf", 512, 15, 73_728, 52, 47_104)),
        ("agent-session.json", ("weka", 64, 5, 5500, 23, 3904)),
        ("dynamo-request-trace.jsonl", ("dynamo", 16, 5, 5500, 98, 3968)),
    ],
)
def test_the_format_and_its_block_size_are_found(name, expected):
    assert summary(FIXTURES / name) == expected


def test_the_text_names_the_format_and_what_was_assumed():
    lines = run("size", *[FIXTURES / "agent-session.json"] * 2, "--tokenizer=unused").stdout.splitlines()
    assert lines[:2] == [
        "10 requests, 11,000 prompt tokens, 46 distinct blocks",
        "Format: weka, with 64 tokens in a block",
    ]
    assert lines[2].startswith("Note: All 2 conversations start together")
    assert "--tokenizer is not used" in lines[3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["agent-session.json", "--block-tokens=512"], "its blocks have 64 tokens, not 512"),
        (["agent-session.json", "--format=mooncake"], "line 1: Object missing required field `input_length`"),
        (["agent-session.json", "--format=openai"], "has no request with a prompt\nA record with neither"),
        (["chat-log.jsonl"], "holds text, so give --tokenizer"),
        (["chat-log.jsonl", "--tokenizer=."], "has no tokenizer_config.json"),
        (["nothing"], "cannot read nothing"),
    ],
)
def test_flags_that_do_not_fit_the_trace(arguments, message):
    result = run("size", *arguments, cwd=FIXTURES)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_progress_goes_to_standard_error(monkeypatch):
    clock = iter(range(0, 10**6, 60)).__next__
    monkeypatch.setattr("kvgauge.cli.size.ProgressLine", lambda stream: ProgressLine(stream, clock))
    result = CliRunner().invoke(main, ["size", str(FIXTURES / "agent-session.json"), "--json"])
    assert json.loads(result.stdout)["requests"] == 5
    assert {"Reading: 100%", "Replaying: 80%"} <= set(result.stderr.splitlines())


def size_in_python(before, after, *arguments):
    script = f"import sys\n{before}\nfrom kvgauge.cli import main\ntry: main()\nfinally: {after}"
    return subprocess.run([sys.executable, "-c", script, "size", *arguments], capture_output=True, text=True)


def test_a_tokenizer_in_a_folder_is_loaded_without_pytorch(tmp_path):
    letter_tokenizer().save_pretrained(tmp_path)
    report = "print([name for name in sys.modules if name.split('.')[0] == 'torch'], file=sys.stderr)"
    result = size_in_python("", report, FIXTURES / "chat-log.jsonl", "--tokenizer", tmp_path)
    assert (result.returncode, result.stderr) == (0, "[]\n")
    assert "Format: openai, with 16 tokens in a block" in result.stdout
    (tmp_path / "chat_template.jinja").unlink()
    assert "has no chat template" in run("size", FIXTURES / "chat-log.jsonl", "--tokenizer", tmp_path).stderr


def test_without_the_extra_the_message_names_it():
    result = size_in_python("sys.modules['transformers'] = None", "pass", FIXTURES / "chat-log.jsonl", "--tokenizer=a")
    assert result.returncode == 1
    assert "pip install '.[tokenizer]'" in result.stderr


def test_a_tokenizer_from_the_hub_gives_the_tokens_that_transformers_does():
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    except OSError as error:
        missing(f"{SMOL} cannot be downloaded: {error}")
    chats = [json.loads(line)["body"]["messages"] for line in (FIXTURES / "chat-log.jsonl").read_text().splitlines()]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    _, _, requests, tokens, _, hits = summary(FIXTURES / "chat-log.jsonl", "--tokenizer", SMOL)
    assert (requests, tokens, hits) == (5, sum(map(len, prompts)), plain_lru(prompts, 16, 10**6, partial=False))
