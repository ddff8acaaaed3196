"""The row that Mooncake's, Bailian's and AIPerf's traces share: a length, and an id for each block."""

from collections.abc import Hashable, Sequence

from msgspec import Struct

from .context import Blocks, TraceContext
from .records import BlockSize, Record, TokenCount

_EXAMPLE = '{"input_length": 700, "hash_ids": [0, 1]}'


class _IdRow(Struct):
    """One request. Few traces state their ``block_size``."""

    input_length: TokenCount
    hash_ids: list[int | str]
    block_size: BlockSize | None = None


def read_ids(record: Record, context: TraceContext, default_block_tokens: int) -> tuple[Sequence[Hashable], int]:
    """A row's ids and length. A wrong block size is refused, as it would make every figure in tokens wrong."""
    fields = record.fields
    if "input_length" not in fields and "input_tokens" in fields:  # Dynamo's replay accepts this name too.
        fields = fields | {"input_length": fields["input_tokens"]}
    row = record.parse(_IdRow, _EXAMPLE, fields)
    if row.block_size:
        context.require_block_size(row.block_size, record)
    length, blocks, size = row.input_length, len(row.hash_ids), context.block_size(default_block_tokens)
    if not ids_fit(length, blocks, size):
        fitting = [2**power for power in range(16) if ids_fit(length, blocks, 2**power)]
        hint = f" ({fitting[0]} would fit this row)" if len(fitting) == 1 else ""
        raise record.error(
            f"{length} tokens do not make {blocks} blocks of {size}; give the trace's own with --block-tokens{hint}"
        )
    return row.hash_ids, length


def whole_prompt(record: Record, context: TraceContext, default_block_tokens: int) -> Blocks:
    """The request of a row whose ids cover all of its prompt."""
    ids, length = read_ids(record, context, default_block_tokens)
    return context.tree.keys(ids), length


def ids_fit(length: int, blocks: int, size: int) -> bool:
    """The last, partial block may have an id or not."""
    return length // size <= blocks <= -(-length // size)
