"""Mooncake's traces: a row for each request, with its ``input_length`` and the ``hash_ids`` of its blocks."""

from collections.abc import Iterator
from itertools import chain, tee
from pathlib import Path
from typing import Any

from . import aiperf
from .shared.context import Blocks, TraceContext
from .shared.id_rows import whole_prompt
from .shared.records import Record, read_records

BLOCK_TOKENS = 512


def matches(fields: dict[str, Any]) -> bool:
    return "hash_ids" in fields


def read(records: Iterator[Record], context: TraceContext) -> Iterator[Blocks]:
    """The requests in the file's order. AIPerf's turns look the same until a session shows, which may be on any row."""
    for record in records:
        if record.fields.get("session_id") is not None and not context.format_is_named:
            yield from _read_sessions(chain([record], records), context)
            return
        yield whole_prompt(record, context, BLOCK_TOKENS)


def _read_sessions(records: Iterator[Record], context: TraceContext) -> Iterator[Blocks]:
    records, ahead = tee(records)
    holds_turns = aiperf.holds_turns(ahead)
    del ahead  # Otherwise it would keep every record from here on.
    if holds_turns:
        context.format = "aiperf"
        yield from aiperf.read(records, context)
    else:
        context.note("Rows with a session_id are read as whole prompts. If they hold only a turn, give --format aiperf")
        yield from (whole_prompt(record, context, BLOCK_TOKENS) for record in records)


def read_trace(path: Path, block_tokens: int) -> Iterator[Blocks]:
    """Each request's blocks and prompt length, for one file that is known to be Mooncake's. Raises ``ValueError``."""
    return read(read_records(path, lambda count: None), TraceContext("mooncake", block_tokens))
