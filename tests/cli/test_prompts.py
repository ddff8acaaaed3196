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


def piped(monkeypatch, text, encoding="utf-8"):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode(encoding))))
    return read_prompts(Path("-"))


@pytest.mark.parametrize(
    "text",
    [
        '["a", "b"]',
        '\n[\r\n  "a",\r\n  "b"\r\n]\r\n',
        '[\n  {\n    "prompt": "a"\n  },\n  "b"\n]',
        '{\n  "prompt": "a"\n}\n{\n  "prompt": "b"\n}',
        '{ "prompt": "a" }\n{ "prompt": "b" }',
        '["a"]["b"]',
        '"a"\n\n"b"\n',
        '"a"\n{"prompt": "b"}',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_known_by_its_content(text, encoding, tmp_path, monkeypatch):
    for name in ("p.json", "prompts"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        assert read_prompts(tmp_path / name) == ["a", "b"]
    assert piped(monkeypatch, text, encoding) == ["a", "b"]


@pytest.mark.parametrize(
    "text",
    [
        "[INST] hello [/INST]\n[INST] again [/INST]",
        "[1, 2, 3]\n42",
        '["b", "a"] sorted is what?',
        "[ ] buy milk",
        "// starts a comment in which languages?\nAnd #?",
        "{name} is a placeholder",
        '"To be" is from which play?\n"Or not"',
        '"To be"\nWho said that?',
        '"To be"\n"Or not", he said',
        '"An open quote',
    ],
)
def test_text_that_only_begins_like_json_stays_text(text, monkeypatch):
    assert piped(monkeypatch, text) == text.split("\n")


def test_a_txt_file_keeps_its_quotes_but_not_a_list(tmp_path):
    for text, prompts in (('"a"\n"b"', ['"a"', '"b"']), ('[\n"a",\n"b"\n]', ["a", "b"])):
        (tmp_path / "p.txt").write_text(text)
        assert read_prompts(tmp_path / "p.txt") == prompts


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n "a",\n "b', ", line 3, is not JSON"),
        ('["a", "b",]', ", line 1, is not JSON"),
        ('"a"\n"b', ", line 2, is not JSON"),
        ("[\n 1,\n 2\n]", ", line 1: a prompt must be"),
        ('[[{"role": "user"}]]', ", line 1: a prompt must be"),
        ('```json\n"a"\n"b"\n```', ", line 1, is not JSON"),
        ('// exported today\n[\n"a"\n]', ", line 1, is not JSON"),
        ("[]", " has no prompts"),
    ],
)
def test_broken_json_in_a_pipe_is_not_run_line_by_line(text, message, monkeypatch):
    with pytest.raises(ValueError, match=f"^standard input{message}"):
        piped(monkeypatch, text)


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
