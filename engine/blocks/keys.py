"""Keys and checksums. They are stored, so they are the same in every process and must never change."""

import hashlib
import json
import struct
from collections.abc import Mapping, Sequence

import torch
import xxhash

KEY_BYTES = 20
CHECKSUM_BYTES = 16
# A part of the fingerprint of models that keep a position offset between calls, such as Qwen-VL. What was stored for
# them without this part may have been computed with another request's offset, and must never be served.
POSITIONS_PART = "positions"


def _hash(data: bytes) -> bytes:
    # Cryptographic, since whoever could make two prompts collide would be served another user's KV.
    return hashlib.blake2b(data, digest_size=KEY_BYTES).digest()


def root_key(fingerprint: Mapping[str, str], salt: str = "") -> bytes:
    """The key that every chain of this model and salt starts from."""
    return _hash(json.dumps([fingerprint, salt], sort_keys=True).encode())


def chain(parent: bytes, tokens: Sequence[int], block_tokens: int) -> list[bytes]:
    """The keys of the full blocks of ``tokens``, which follow the block ``parent``."""
    keys = []
    for stop in range(block_tokens, len(tokens) + 1, block_tokens):
        parent = _hash(parent + struct.pack(f"<{block_tokens}q", *tokens[stop - block_tokens : stop]))
        keys.append(parent)
    return keys


def raw(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, shared with it."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def checksum(label: str, data: memoryview) -> bytes:
    """Binds bytes to what they are meant to be, so that another block's sound bytes fail too."""
    state = xxhash.xxh3_128(label.encode())
    state.update(data)
    return state.digest()
