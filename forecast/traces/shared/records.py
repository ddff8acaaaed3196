"""The JSON objects in a trace file, however they are laid out: one a line, spread over lines, or in an array."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TextIO, TypeVar

import msgspec

from ....common.files import open_text

_CHUNK = 2**18
_MAX_RECORD = 2**30
# What may stand between two records. Joining files leaves a byte order mark in the middle.
_GAP = re.compile(r"[\s,\[\]\ufeff]*")
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode
_Shape = TypeVar("_Shape")

TokenCount = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
BlockSize = Annotated[int, msgspec.Meta(ge=1, le=2**32)]


class Record(NamedTuple):
    """One JSON object of a trace, and where it begins. ``position`` counts the records on its line, from 1."""

    fields: dict[str, Any]
    path: Path
    line: int
    position: int

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}" + (f", record {self.position}" if self.position > 1 else "")

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.place}: {problem}")

    def parse(self, shape: type[_Shape], example: str, fields: object = None) -> _Shape:
        """The record, or the part of it that ``fields`` is, as a ``shape``. An error shows the ``example``."""
        try:
            # Not strict, since pandas writes 700 as 700.0.
            return msgspec.convert(self.fields if fields is None else fields, shape, strict=False)
        except (msgspec.ValidationError, RecursionError, UnicodeError) as error:
            raise self.error(f"{error}. A record of this format looks like {example}") from None


def read_records(path: Path, on_read: Callable[[int], None]) -> Iterator[Record]:
    """The records of a file, plain or gzip, or of standard input for ``-``. Raises ``ValueError``, naming the line.

    ``on_read`` is given the number of bytes each time that more of the file is read.
    """
    line = 0
    try:
        with io.BufferedReader(_CountedFile(path, on_read)) as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            # Invalid bytes are let through here, so that the error names the line that they are on.
            for record in _split(open_text(file, errors="surrogateescape"), path):
                line = record.line
                yield record
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ValueError(f"{path}: the gzip data is damaged or cut short{f' after line {line}' * bool(line)}") from None
    except UnicodeError:
        raise ValueError(f"{path}: the text is damaged or cut short: save it as UTF-8") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


class _CountedFile(io.FileIO):
    """A file or pipe that reports how many bytes it has given."""

    def __init__(self, path: Path, on_read: Callable[[int], None]) -> None:
        super().__init__(0 if str(path) == "-" else path, closefd=str(path) != "-")
        self._on_read = on_read

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        self._on_read(count)
        return count


def _split(file: TextIO, path: Path) -> Iterator[Record]:
    """Decode one object at a time, so that an array of any size takes no more memory than its largest item."""
    decode = json.JSONDecoder().raw_decode
    text, at, line, position, open_arrays = "", 0, 1, 0, 0
    while True:
        gap = _GAP.match(text, at)[0]  # type: ignore[index]
        at += len(gap)
        open_arrays += gap.count("[") - gap.count("]")
        if "\n" in gap:
            line, position = line + gap.count("\n"), 0
        if at == len(text):
            text, at = _read_on(file, _CHUNK), 0
            if rows := _one_on_each_line(text):
                yield from (Record(fields, path, line + row, 1) for row, fields in enumerate(rows))
                text, line, position = "", line + len(rows), 0
            if text or rows:
                continue
            if open_arrays:
                raise ValueError(f"{path}, line {line}: the brackets do not match, so the file may be cut short")
            return
        if text[at] != "{":
            raise ValueError(
                f"{path}, line {line}: this is not JSON text with an object for each record. "
                "A trace must be JSON Lines or JSON, either plain or compressed with gzip"
            )
        try:
            fields, end = decode(text, at)
        except json.JSONDecodeError as error:
            # No JSON token spans lines, so only a fault on the last line may be where the chunk ended.
            unfinished = text.find("\n", error.pos) < 0 and len(text) - at < _MAX_RECORD
            if unfinished and (more := _read_on(file, max(_CHUNK, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            later = text.count("\n", at, min(error.pos, len(text.rstrip())))
            fault = error.msg.removesuffix(" at").removesuffix(" starting") + f" on line {line + later}" * bool(later)
            raise ValueError(f"{path}, line {line}: JSON is malformed ({fault}). Mend or remove this record") from None
        except (ValueError, RecursionError):
            raise ValueError(f"{path}, line {line}: a number is too long, or the nesting too deep") from None
        position += 1
        yield Record(fields, path, line, position)
        if lines := text.count("\n", at, end):
            line, position = line + lines, 0
        at = end


def _read_on(file: TextIO, count: int) -> str:
    """At least ``count`` characters, and up to the end of their line if that is near."""
    return file.read(count) + file.readline(_CHUNK)


def _one_on_each_line(text: str) -> list[dict[str, Any]]:
    """The objects of plain JSON Lines, which msgspec decodes faster. Any other text gives none."""
    try:
        return list(map(_decode_object, text[:-1].split("\n"))) if text.endswith("\n") else []
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return []
