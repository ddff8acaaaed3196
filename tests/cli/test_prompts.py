"""Prompt files as people save them."""

import io
import sys
from pathlib import Path

import pytest

from kvgauge.cli.prompts import read_prompts

PROMPTS = ["Où est le café?", "[1] two, three"]
TEXT = "Où est le café?\n[1] two, three\n"
LINES = '{"prompt": "Où est le café?", "id": 1}\n"[1] two, three"\n'


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("p.txt", TEXT.encode()),
        ("p.txt", TEXT.rstrip().encode("utf-8-sig")),
        ("p.txt", TEXT.replace("\n", "\r\n").encode("utf-16")),
        ("p.txt", TEXT.replace("\n", "\r").encode()),
        ("p.txt", ("\n" + TEXT.replace("\n", " \t\n\n\ufeff") + "\x1a").encode()),
        ("p.jsonl", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("p.txt", LINES.encode()),
        ("P.JSON", '[\n  "Où est le café?",\n  {"prompt": "[1] two, three"}\n]'.encode("utf-16")),
    ],
)
def test_every_spelling_gives_the_same_prompts(name, data, tmp_path, monkeypatch):
    (tmp_path / name).write_bytes(data)
    assert read_prompts(tmp_path / name) == PROMPTS
    if name.endswith(".txt"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        assert read_prompts(Path("-")) == PROMPTS


def test_json_keeps_a_prompt_exactly(tmp_path):
    (tmp_path / "p.jsonl").write_text('" a\\n\\nb\u2028 "\n', encoding="utf-8")
    assert read_prompts(tmp_path / "p.jsonl") == [" a\n\nb\u2028 "]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.txt", b" \n\n", "p.txt has no prompts"),
        ("p.txt", TEXT.encode("cp1252"), "line 1 is not UTF-8"),
        ("p.txt", b"one\n\0\0\0\0", "line 2, is not text"),
        ("p.csv", b"id,prompt\n1,hello\n", "is a table"),
        ("p.jsonl", b'"one"\n{"prompt": "tw', "line 2, is not JSON"),
        ("p.jsonl", b'"one"\n\n{"text": "two"}', 'line 3: a prompt must be a string, or an object .* "prompt"'),
        ("p.jsonl", b'""', "line 1: .* not empty"),
        ("p.jsonl", b'"\\ud800"', "line 1: a prompt must be"),
        ("p.json", b"[" * 10**5, "line 1: a prompt must be"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_line(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / name)
