"""Text as editors and shells really save it."""

import codecs
from pathlib import Path

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(start: bytes) -> str:
    """The codec that reads text beginning with ``start``, and drops its byte order mark."""
    return next((codec for mark, codec in _MARKS if start.startswith(mark)), "utf-8-sig")


def decode_text(data: bytes) -> str:
    """``data`` as text. Raises ``ValueError``, saying what to do, if it is in no Unicode encoding."""
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 text: save it as UTF-8") from None


def read_text(path: Path) -> str:
    """A user's file, with ``\\n`` line ends. Raises ``ValueError``, naming the file, if it cannot be read."""
    try:
        return decode_text(path.read_bytes()).replace("\r\n", "\n").replace("\r", "\n")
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
