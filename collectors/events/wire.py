"""Decoding a KV event message.

Events carry prompts as token ids, with salts and session ids. No type here has a field for them: the decoder steps over
their bytes, and no error from here quotes any of a message. Only ``misses/inspection.py`` reads the token ids.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from ...forecast.sampling import SLICE

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_EVENTS = 2**18
MAX_HASHES = 2**20
MAX_RANK = 1023
END_OF_REPLAY = b"\xff" * 8

Hash = int | bytes
_Hashes = Annotated[list[Hash], Meta(max_length=MAX_HASHES)]
_Word = Annotated[str, Meta(max_length=64)]


class MalformedError(ValueError):
    """A message that is not a batch of KV events."""


class Stored(Struct, tag="BlockStored", gc=False):
    """Blocks entered a medium. They follow ``parent_block_hash`` in one prompt."""

    block_hashes: _Hashes = []
    parent_block_hash: Hash | None = None
    block_size: Annotated[int, Meta(ge=0, le=2**20)] | None = None
    medium: _Word | None = None
    group_idx: int | None = None
    locality: _Word | None = None
    ownership: _Word | None = None
    kv_cache_spec_kind: _Word | None = None


class Removed(Struct, tag="BlockRemoved", gc=False):
    """Blocks left a medium."""

    block_hashes: _Hashes = []
    medium: _Word | None = None
    group_idx: int | None = None
    locality: _Word | None = None
    ownership: _Word | None = None


class Cleared(Struct, tag="AllBlocksCleared"):
    """The cache was emptied."""


class Unreadable(Struct):
    """An event that was skipped. If it ``changed_blocks``, what the cache holds is no longer known."""

    changed_blocks: bool


class _StoredArray(Struct, tag="BlockStored", array_like=True, gc=False):
    """``Stored``, from a publisher that sends events as arrays."""

    block_hashes: _Hashes = []
    parent_block_hash: Hash | None = None
    skipped_tokens: Raw = Raw()
    block_size: Annotated[int, Meta(ge=0, le=2**20)] | None = None
    skipped_lora_id: Raw = Raw()
    medium: _Word | None = None
    skipped_lora_name_or_salt: Raw = Raw()
    skipped_extra_keys: Raw = Raw()
    group_idx: int | None = None
    kv_cache_spec_kind: _Word | None = None


class _RemovedArray(Struct, tag="BlockRemoved", array_like=True, gc=False):
    """``Removed``, as an array."""

    block_hashes: _Hashes = []
    medium: _Word | None = None
    group_idx: int | None = None


class _ClearedArray(Struct, tag="AllBlocksCleared", array_like=True):
    """``Cleared``, as an array."""


class _Typed(Struct):
    """Any event, read only for its type."""

    type: str


class _TypedArray(Struct, array_like=True):
    """Any event in array form, read only for its type."""

    type: str


class _WireBatch(Struct, array_like=True):
    """A message's payload, with its events still undecoded."""

    time: float
    events: Annotated[list[Raw], Meta(max_length=MAX_EVENTS)]
    rank: Annotated[int, Meta(ge=0, le=MAX_RANK)] | None = None


Event = Stored | Removed | Cleared | Unreadable

DECODING_ERRORS = (msgspec.DecodeError, ValueError, RecursionError)
_SLICE_BYTES = 64 * 1024
_WITH_BLOCKS = (Stored, Removed)
_ARRAY_MARKS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))
_KNOWN = ("BlockStored", "BlockRemoved", "AllBlocksCleared")
_batch = msgspec.msgpack.Decoder(_WireBatch).decode
_as_map: Callable[[Raw], Event] = msgspec.msgpack.Decoder(Stored | Removed | Cleared).decode
_as_array: Any = msgspec.msgpack.Decoder(_StoredArray | _RemovedArray | _ClearedArray).decode


class Message(NamedTuple):
    """One batch of events, with its sequence number."""

    sequence: int
    time: float
    rank: int | None
    raw_events: list[Raw]

    def event_slices(self) -> Iterator[list[Event]]:
        """The events, decoded a slice at a time. A long one comes in pieces, and one of an unknown type is left out."""
        ends, start, all_hashes = list(accumulate(map(len, self.raw_events))), 0, 0
        while start < len(ends):
            end = bisect_right(ends, ends[start] + _SLICE_BYTES, start)
            # Only the first can be longer than a slice.
            first, others = _events(self.raw_events[start : start + 1]), _events(self.raw_events[start + 1 : end])
            start = end
            if ends[-1] > MAX_HASHES:  # A hash takes at least a byte.
                all_hashes += sum(len(each.block_hashes) for each in first + others if isinstance(each, _WITH_BLOCKS))
            if all_hashes > MAX_HASHES:
                yield [Unreadable(changed_blocks=True)]
                return
            if first and isinstance(first[0], _WITH_BLOCKS) and len(hashes := first[0].block_hashes) > SLICE:
                for offset in range(0, len(hashes), SLICE):
                    yield [msgspec.structs.replace(first[0], block_hashes=hashes[offset : offset + SLICE])]
                first = []
            yield first + others


def decode_message(frames: Sequence[bytes]) -> Message:
    """Decode a live or a replayed message. In both, the last two frames are the sequence number and the batch."""
    if len(frames) < 2 or len(frames[-2]) != 8:
        raise MalformedError("it has no 8-byte sequence number")
    try:
        batch = _batch(frames[-1])
    except DECODING_ERRORS:
        raise MalformedError("its payload is not a MessagePack batch of events") from None
    if not math.isfinite(batch.time):
        raise MalformedError("its timestamp is not a number")
    return Message(int.from_bytes(frames[-2]), batch.time, batch.rank, batch.events)


def _events(raws: list[Raw]) -> list[Event]:
    try:
        return list(map(_as_map, raws))
    except DECODING_ERRORS:  # They are arrays, or one of them is bad.
        return [event for event in map(_event, raws) if event is not None]


def is_array(event: Raw) -> bool:
    return memoryview(event)[0] in _ARRAY_MARKS


def _event(raw: Raw) -> Event | None:
    try:
        if not is_array(raw):
            return _as_map(raw)
        event = _as_array(raw)
    except DECODING_ERRORS:
        try:
            typed: Any = msgspec.msgpack.decode(raw, type=_TypedArray if is_array(raw) else _Typed)
        except DECODING_ERRORS:
            return Unreadable(changed_blocks=False)
        return Unreadable(changed_blocks=True) if typed.type in _KNOWN else None
    match event:
        case _StoredArray():
            fields = event.block_hashes, event.parent_block_hash, event.block_size, event.medium, event.group_idx
            return Stored(*fields, kv_cache_spec_kind=event.kv_cache_spec_kind)
        case _RemovedArray():
            return Removed(event.block_hashes, event.medium, event.group_idx)
    return Cleared()
