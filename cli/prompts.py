"""Prompt files: a prompt a line, or JSON for prompts that have lines of their own."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from ..common.files import decode_text, read_text

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xls", ".xlsx")
_SHAPE = 'a string, or an object with a string under "prompt"'
# An object with a key, or a list that is empty, begins with a string or an object, or goes on in the next line.
_JSON_START = re.compile(r'\{\s*"|\[[\s\[]*["{]|\[\s*\]|\[[ \t]*\n')
# Comments or a Markdown fence before JSON make it broken JSON, not text.
_PREAMBLE = re.compile(r"\A(?:(?://|```).*\n\s*)+")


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
    if path.suffix.lower() in _JSON_SUFFIXES or _is_json(text.strip(), named_text=path.suffix.lower() == ".txt"):
        prompts = _from_json(text, name)
    else:
        prompts = [line.strip() for line in lines if line.strip()]
    if not prompts:
        raise ValueError(f"{name} has no prompts")
    return prompts


def _is_json(text: str, named_text: bool) -> bool:
    """Whether this is meant as JSON. Broken JSON counts, so that it gets an error and is not run line by line."""
    if text.startswith('{"'):
        return True
    if not named_text:
        text = _PREAMBLE.sub("", text).removesuffix("```")
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if _JSON_START.match(text):
        return not _after_value(lines[0])
    # Quoted lines can also be prose. They are if the file's name says so, or if any line is plainly not JSON.
    if named_text or not text.startswith('"') or _after_value(lines[0]) != "":
        return False
    return all(line.startswith(('"', "{")) and not _after_value(line) for line in lines)


def _after_value(line: str) -> str | None:
    """The words that follow the JSON value at the start of a line, or ``None`` if there is no whole value."""
    try:
        rest = line[json.JSONDecoder().raw_decode(line)[1] :].lstrip(", \t")
    except (ValueError, RecursionError):
        return None
    return "" if rest.startswith(('"', "[", "{")) else rest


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
