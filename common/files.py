"""Reading users' text files and request bodies."""

import io
import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    import gzip


def open_text(
    stream: "io.BufferedReader[Any] | gzip.GzipFile", errors: str = "strict", newline: str | None = None
) -> TextIO:
    """A stream of UTF-8, UTF-16 or UTF-32 as text, without its byte order mark. All of kvgauge decodes text here."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors, newline)


def decode_text(data: bytes, newline: str | None = "") -> str:
    """``data`` as text. Raises ``ValueError``, with the line and the fix, if it is not Unicode."""
    try:
        return open_text(io.BufferedReader(io.BytesIO(data)), newline=newline).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 text: save it as UTF-8") from None


def to_utf8(data: bytes) -> bytes:
    """``data`` as plain UTF-8, converted in pieces to save memory. Invalid bytes are left for the parser to judge."""
    if json.detect_encoding(data) == "utf-8":  # Copying it would take as long as parsing it.
        return data
    converted = io.BytesIO()
    output = io.TextIOWrapper(converted, "utf-8", "surrogateescape", newline="", write_through=True)
    shutil.copyfileobj(open_text(io.BufferedReader(io.BytesIO(data)), "surrogateescape", newline=""), output)
    return converted.getvalue()


def read_text(path: Path) -> str:
    """A user's file, with ``\\n`` line ends. Raises ``ValueError``, naming the file, if it cannot be read."""
    try:
        return decode_text(path.read_bytes(), newline=None)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def read_token(path: Path) -> str:
    """The bearer token in a file. No error repeats the file's contents."""
    token = read_text(path).strip()
    if not token or not token.isascii() or not token.isprintable():
        raise ValueError(f"{path} must hold a token: one line of printable ASCII")
    return token
