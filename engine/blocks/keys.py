"""Block keys. A key covers the model, the salt and every token up to the block's end.

Keys are stored in users' files, so they are the same in every process and must never change.
"""

import struct
from collections.abc import Mapping, Sequence

from ..hashing import description_digest, digest

# A part of the fingerprint of models that keep a position offset between calls, such as Qwen-VL. What was stored for
# them without this part may have been computed with another request's offset, and must never be served.
POSITIONS_PART = "positions"


def root_key(fingerprint: Mapping[str, str], salt: str = "") -> bytes:
    """The key that every chain of this model and salt starts from."""
    return description_digest(fingerprint, salt)


def chain(parent: bytes, tokens: Sequence[int], block_tokens: int) -> list[bytes]:
    """The keys of the full blocks of ``tokens``, which follow the block ``parent``."""
    keys = []
    for stop in range(block_tokens, len(tokens) + 1, block_tokens):
        parent = digest(parent + struct.pack(f"<{block_tokens}q", *tokens[stop - block_tokens : stop]))
        keys.append(parent)
    return keys
