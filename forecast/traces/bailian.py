"""Alibaba's Qwen-Bailian traces: Mooncake's rows with smaller blocks, whose ids do not include their prefix."""

from collections.abc import Iterator
from typing import Any

from .shared.context import Blocks, TraceContext
from .shared.id_rows import whole_prompt
from .shared.records import Record

BLOCK_TOKENS = 16


def matches(fields: dict[str, Any]) -> bool:
    return "hash_ids" in fields and "parent_chat_id" in fields


def read(records: Iterator[Record], context: TraceContext) -> Iterator[Blocks]:
    return (whole_prompt(record, context, BLOCK_TOKENS) for record in records)
