"""Finding text that is computed again because something before it in the prompt has changed.

A block's hash covers all that precedes it, so such text has new hashes. It is found by fingerprints of short windows
of tokens, taken where the text itself says, so that they stay the same when the text moves. No token id is kept:
each is cut to four bits under a secret key, and the window's bits are hashed.
"""

import os
import re
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .recent import RecentMap, RoughSet

TOKEN_BYTES = 8
_WINDOW = 16
# A window ends at one token in 8. It never does inside a run of one token, such as the placeholders of an image.
_ANCHOR = re.compile(rb"[\x00-\x03][\x04-\x0b]")
_SPACING = 8
# Two known windows that are further apart than this say nothing of the text between them.
_WIDEST_SPACING = 16 * _SPACING
# Known text counts once it is this long, plus _COST times the new text that lies between the change and it. That
# leaves out chat templates, which are short, and boilerplate after a user's own text.
_SHORTEST, _COST = 100, 5
_NEVER = 2**40
# A store of at least this many tokens may be one chunk of a longer prompt.
_SHORTEST_CHUNK = 256

_Hash = int | bytes


class Change(NamedTuple):
    """The ``blocks`` of a store that repeat known text. ``position`` is where the prompt changed, in tokens.

    It is ``None`` if an earlier store has given it already, or if the prompt's beginning was never seen.
    """

    blocks: slice
    position: int | None


class _Scan(NamedTuple):
    """How far the search has come along a prompt, since the point where it left all earlier prompts."""

    needed: int  # The tokens of known text that must follow for it to count.
    position: int | None
    in_known_text: bool = False
    behind: int = 0  # The tokens since the last window's end.
    digests: bytes = b""  # Those of the last tokens, for the windows that end in the next store.


def pack_tokens(tokens: Sequence[int]) -> bytes:
    """Tokens in the form that ``ChangeFinder`` takes. Raises ``struct.error`` if one does not fit."""
    return struct.pack(f"<{len(tokens)}q", *tokens)


class ChangeFinder:
    """Remembers the latest windows in a table of ``table_bytes``, and a bounded number of block hashes."""

    def __init__(self, table_bytes: int) -> None:
        self._key = [bytes(byte % 16 for byte in os.urandom(256)) for _ in range(2)]
        self._windows = RoughSet(table_bytes)
        # For each block that was stored or built on lately, the tokens up to its end.
        self._ends: RecentMap[_Hash | None, int] = RecentMap(2**15)
        # The same for the blocks after which prompts part. They are few, and so are kept far longer.
        self._forks: RecentMap[_Hash | None, int] = RecentMap(2**13)
        # The blocks that nothing has followed yet. Text that follows one adds to a prompt, and does not change it.
        self._tips: RecentMap[_Hash, _Scan] = RecentMap(2**14)

    def inspect(
        self, parent: _Hash | None, hashes: list[_Hash], packed: bytes, old_blocks: int, scope: int
    ) -> Change | None:
        """Take blocks that were stored after ``parent``, the first ``old_blocks`` of which are not new.

        Text is compared only with that of the same ``scope``.
        """
        tokens = len(packed) // TOKEN_BYTES
        size = tokens // len(hashes)
        start = self._note_positions(parent, hashes, size)
        if tips := self._tips.among(hashes):
            old_blocks = max(old_blocks, 1 + max(map(hashes.index, tips)))
        last_old = hashes[old_blocks - 1] if old_blocks else parent
        scan = None if last_old is None else self._tips.pop(last_old)
        carried = scan.digests if scan and not old_blocks else b""
        digests = carried + self._digests(packed)
        ends = list(map(re.Match.end, _ANCHOR.finditer(digests, _WINDOW - 2)))
        # They are added at once, so text that only repeats itself, as a log does, is not known.
        known = self._windows.add([hash(digests[end - _WINDOW : end]) ^ scope for end in ends])

        if old_blocks == len(hashes):
            if scan:
                self._tips.update([(hashes[-1], scan)])
            return None
        first_new = old_blocks * size
        if scan is None:
            # The change is somewhere in the first new block, and no window can be known until well after it.
            position = None if start is None else start + first_new + size // 2
            if start is not None:
                self._forks.update([(last_old, start + first_new)])
            scan = _Scan(_SHORTEST, position, behind=-(size // 2 + _WINDOW))
        elif len(hashes) == 1:
            scan = scan._replace(needed=_NEVER)  # This is generated text, which is no miss.
        windows = zip(map((-len(carried)).__add__, ends), known, strict=True)
        span, after = _advance(scan, windows, first_new, tokens)
        if ends and not after.in_known_text and tokens < _SHORTEST_CHUNK:
            after = after._replace(needed=_NEVER)  # The prompt has ended in new text, and its reply comes next.
        self._tips.update([(hashes[-1], after._replace(digests=digests[1 - _WINDOW :]))])
        if span is None:
            return None
        return Change(slice(max(span[0] // size, old_blocks), round(span[1] / size)), scan.position)

    def _digests(self, packed: bytes) -> bytes:
        """Four bits for each token: the key's entries for its two lowest bytes, combined."""
        low, high = (packed[place::TOKEN_BYTES].translate(table) for place, table in enumerate(self._key))
        return (int.from_bytes(low) ^ int.from_bytes(high)).to_bytes(len(low))

    def _note_positions(self, parent: _Hash | None, hashes: list[_Hash], size: int) -> int | None:
        """Remember where these blocks lie, and return the tokens before them if that is known."""
        start = 0 if parent is None else self._ends.get(parent) or self._forks.get(parent)
        if start is not None:
            self._ends.update(zip([parent, *hashes], range(start, start + size * len(hashes) + 1, size), strict=True))
        return start


def _advance(
    scan: _Scan, windows: Iterable[tuple[int, bool]], start: int, stop: int
) -> tuple[tuple[int, int] | None, _Scan]:
    """Go on over the windows that end after ``start``. Returns the span of tokens that counts, and the new scan."""
    needed, in_known_text, last = scan.needed, scan.in_known_text, start - scan.behind
    first = counted = None
    earlier = 0  # The tokens between the last two windows.
    for end, is_known in windows:
        if end <= start:
            continue
        between = end - last if end > last else 0
        if not is_known or between > _WIDEST_SPACING:
            needed += _COST * between
            if counted == last:
                counted += _halfway(between)
        else:
            if first is None and in_known_text:  # One window alone may seem known by chance.
                first = last - _WINDOW - _halfway(earlier)
            needed -= between if in_known_text else _WINDOW
            if needed <= 0:
                needed, counted = 0, last + between
        in_known_text, last, earlier = is_known, last + between, between
    if first is None or counted is None:
        return None, _Scan(needed, scan.position, in_known_text, stop - last)
    if counted == last:
        counted += _halfway(stop - last)
    return (first, counted), _Scan(needed, None, in_known_text, stop - last)


def _halfway(between: int) -> int:
    """How far known text is taken to reach from a known window, towards the next that is not."""
    return min(between, _WIDEST_SPACING) // 2
