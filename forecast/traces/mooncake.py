"""Reading a request trace in Mooncake's format."""

import contextlib
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

import msgspec
from msgspec import Meta, Struct

from ...common.files import open_text

MAX_LINE = 64 * 2**20


class _Request(Struct):
    """One line of a trace. Each hash id stands for one block of the prompt."""

    input_length: Annotated[int, Meta(ge=0, le=2**53)]
    hash_ids: list[int | str]


def read_trace(path: Path, block_tokens: int) -> Iterator[tuple[list[int | str], int]]:
    """Each request's blocks and prompt length, in the file's order. Raises ``ValueError``, naming any bad line."""
    decode = msgspec.json.Decoder(_Request, strict=False).decode  # pandas writes 700 as 700.0.
    number = 0
    try:
        with _open(path) as file:
            while line := file.readline(MAX_LINE):
                number += 1
                # Joining two files leaves a byte order mark in the middle.
                if line := line.strip().lstrip("\ufeff"):
                    request = decode(line)
                    _check(request, block_tokens)
                    yield request.hash_ids, request.input_length
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ValueError(f"{path}: the gzip data is damaged or cut short after line {number}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        fault = error if isinstance(error, msgspec.DecodeError) else "this is not JSON text"
        raise ValueError(
            f"{path}, line {number or 1}: {fault}. "
            'Each line must be one request, like {"input_length": 700, "hash_ids": [0, 1]}'
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}, line {number}: {error}") from None


@contextlib.contextmanager
def _open(path: Path) -> Iterator[IO[str]]:
    with io.BufferedReader(io.FileIO(sys.stdin.fileno() if str(path) == "-" else path)) as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        # Invalid bytes are let through here, so that the error names the line that they are on.
        yield open_text(file, errors="surrogateescape")


def _check(request: _Request, block_tokens: int) -> None:
    """Refuse a wrong block size, which would silently make every figure in tokens wrong."""
    blocks, length = len(request.hash_ids), request.input_length
    if not length // block_tokens <= blocks <= -(-length // block_tokens):
        raise ValueError(
            f"{length} tokens do not make {blocks} blocks of {block_tokens}; give the trace's own with --block-tokens"
        )
