"""Reading the token ids in KV events, for ``--events.inspect-tokens``. No other code decodes them.

They live only while their batch is being applied, and no error from here quotes any of a message.
"""

import struct
from bisect import bisect_left
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from ....forecast.changed_prefix import TOKEN_BYTES, ChangeFinder, pack_tokens
from ....forecast.sampling import HashSample
from ..wire import DECODING_ERRORS, MAX_HASHES, Hash, Message, is_array
from .index import BlockIndex

# The event loop is handed back after about this many tokens.
_SLICE_TOKENS = 8192
_ALL_BLOCKS = HashSample()


class _Tokens(Struct, tag="BlockStored", gc=False):
    """A store with its tokens. SGLang sends them in overlapping pairs when it decodes speculatively."""

    block_hashes: Annotated[list[Hash], Meta(max_length=MAX_HASHES)] = []
    parent_block_hash: Hash | None = None
    token_ids: Annotated[list[int | list[int]], Meta(max_length=2 * MAX_HASHES)] = []
    block_size: int | None = None
    lora_id: int | str | None = None
    medium: str | None = None


class _TokensArray(_Tokens, tag="BlockStored", array_like=True, gc=False):
    """``_Tokens``, as an array."""


class _AnyRemoval(Struct, tag="BlockRemoved", gc=False):
    """A removal, which is stepped over. Most events are removals, and an error for each would be slow."""


class _AnyRemovalArray(Struct, tag="BlockRemoved", array_like=True, gc=False):
    """``_AnyRemoval``, as an array."""


_as_map: Any = msgspec.msgpack.Decoder(_Tokens | _AnyRemoval).decode
_as_array: Any = msgspec.msgpack.Decoder(_TokensArray | _AnyRemovalArray).decode


@dataclass(slots=True)
class ChangedBlocks:
    """The sampled ``keys`` of a run of blocks that repeat known text, and where their prompt changed."""

    keys: set[int]
    blocks: int
    position: int | None


@dataclass(slots=True)
class Inspection:
    """What the tokens of one batch have shown. ``blocks`` is how many of the device's new blocks came with theirs."""

    blocks: int = 0
    changes: list[ChangedBlocks] = field(default_factory=list)


def inspect_batch(
    finder: ChangeFinder, message: Message, index: BlockIndex, scope: int
) -> Generator[None, None, Inspection]:
    """Inspect a batch that the ``index`` has not taken yet. It yields between slices of the work."""
    found = Inspection()
    for store in _chains(message.raw_events):
        yield
        if store is None or (tokens := _packed(store.token_ids)) is None:
            continue
        parent, size = store.parent_block_hash, len(store.token_ids) // len(store.block_hashes)
        step = max(_SLICE_TOKENS // size, 1)
        for start in range(0, len(store.block_hashes), step):
            hashes = store.block_hashes[start : start + step]
            piece = tokens[TOKEN_BYTES * start * size : TOKEN_BYTES * (start + step) * size]
            old_blocks = _old_blocks(index, hashes)
            # One adapter's KV is of no use to another, wherever the text lies.
            if change := finder.inspect(parent, hashes, piece, old_blocks, scope ^ hash(store.lora_id or 0)):
                repeated = hashes[change.blocks]
                found.changes.append(ChangedBlocks(set(index.sample.keys(repeated)), len(repeated), change.position))
            found.blocks += len(hashes)
            parent = hashes[-1]
            yield
    return found


def _packed(token_ids: list[Any]) -> bytes | None:
    try:
        return pack_tokens([first for first, _ in token_ids] if isinstance(token_ids[0], list) else token_ids)
    except (struct.error, TypeError, ValueError):
        return None


def _chains(raw_events: list[Raw]) -> Iterator[_Tokens | None]:
    """The device's stores, with those that continue each other joined. Now and then a ``None`` allows a pause."""
    chain: _Tokens | None = None
    for number, raw in enumerate(raw_events, 1):
        if number % 1024 == 0:
            yield None
        try:
            event = _as_array(raw) if is_array(raw) else _as_map(raw)
        except DECODING_ERRORS:
            continue
        if not isinstance(event, _Tokens) or (event.medium or "gpu").lower() != "gpu":
            continue
        if not event.token_ids or len(event.token_ids) != len(event.block_hashes) * (event.block_size or 0):
            continue
        if chain and (chain.block_hashes[-1], chain.block_size) == (event.parent_block_hash, event.block_size):
            chain.block_hashes += event.block_hashes
            chain.token_ids += event.token_ids
            continue
        if chain:
            yield chain
        chain = event
    if chain:
        yield chain


def _old_blocks(index: BlockIndex, hashes: list[Hash]) -> int:
    """How many leading blocks are known to have been cached before."""
    keys = index.sample.keys(hashes[: index.sample.weight]) or index.sample.keys(hashes)
    if not keys or not index.has_seen(keys[0]):
        return 0
    keys = index.sample.keys(hashes)
    old = bisect_left(keys, True, key=lambda key: not index.has_seen(key))
    return old if index.sample.weight == 1 else _ALL_BLOCKS.keys(hashes).index(keys[old - 1]) + 1
