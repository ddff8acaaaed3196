"""Prompt files: a prompt a line, or JSON for prompts that have lines of their own."""

import json
import sys
from pathlib import Path
from typing import Any

from ..common.files import decode_text, read_text

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xls", ".xlsx")
_SHAPE = 'a string, or an object with a string under "prompt"'


def read_prompts(path: Path) -> list[str]:
    """The prompts in a file, or in standard input for ``-``. Raises ``ValueError`` with a message for the user."""
    name = "standard input" if str(path) == "-" else str(path)
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise ValueError(f"{name} is a table: save the prompts as text, one a line, or as JSON Lines")
    text = decode_text(sys.stdin.buffer.read(), newline=None) if str(path) == "-" else read_text(path)
    # Files joined with cat keep each one's byte order mark, and Windows' copy command ends them with Ctrl-Z.
    lines = [line.strip("\ufeff") for line in text.rstrip("\x1a").split("\n")]
    if number := next((number for number, line in enumerate(lines, 1) if "\0" in line), None):
        raise ValueError(f"{name}, line {number}, is not text: save it as UTF-8")
    text = "\n".join(lines)
    if path.suffix.lower() in _JSON_SUFFIXES or text.lstrip().startswith('{"'):
        prompts = _from_json(text, name)
    else:
        prompts = [line.strip() for line in lines if line.strip()]
    if not prompts:
        raise ValueError(f"{name} has no prompts")
    return prompts


def _from_json(text: str, name: str) -> list[str]:
    """Any number of JSON values one after another, each a prompt or a list of prompts."""
    decoder, at = json.JSONDecoder(), 0
    prompts: list[str] = []
    while (at := _skip_space(text, at)) < len(text):
        try:
            value, end = decoder.raw_decode(text, at)
            prompts += map(_prompt, value if isinstance(value, list) else [value])
        except json.JSONDecodeError as error:
            raise ValueError(f"{name}, line {error.lineno}, is not JSON: {error.msg}") from None
        except (ValueError, RecursionError):
            line = text.count("\n", 0, at) + 1
            raise ValueError(f"{name}, line {line}: a prompt must be {_SHAPE}, and not empty") from None
        at = end
    return prompts


def _skip_space(text: str, at: int) -> int:
    while at < len(text) and text[at].isspace():
        at += 1
    return at


def _prompt(value: Any) -> str:
    prompt = value.get("prompt") if isinstance(value, dict) else value
    if not isinstance(prompt, str) or not prompt.encode():
        raise ValueError
    return prompt
