"""The hash functions behind keys and checksums. Their results are stored in users' files, so they must never change."""

import hashlib
import json
from collections.abc import Mapping

import torch
import xxhash

KEY_BYTES = 20
CHECKSUM_BYTES = 16


def digest(data: bytes) -> bytes:
    # Cryptographic, because whoever could make two prompts collide would be served another user's KV.
    return hashlib.blake2b(data, digest_size=KEY_BYTES).digest()


def description_digest(description: Mapping[str, str], salt: str = "") -> bytes:
    """A digest of named values, whatever their order."""
    return digest(json.dumps([description, salt], sort_keys=True).encode())


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, without a copy."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def checksum(label: str, data: memoryview) -> bytes:
    """A checksum of ``data`` and of a label that says which block it is, so that another block's bytes fail too."""
    state = xxhash.xxh3_128(label.encode())
    state.update(data)
    return state.digest()
