"""Finding how many blocks make one of vLLM's offloaded chunks, where neither its events nor its page say so."""

import math

from ..wire import Hash, Stored

_REMEMBERED = 4096
_ENOUGH = 8


class ChunkLength:
    """A chunk is announced under the hash of its last block. So along one prompt, announced blocks lie a whole number
    of chunks apart, and the length of a chunk is the greatest common divisor of those distances.
    """

    def __init__(self) -> None:
        self.blocks: int | None = None
        self.wants_stores = False  # Few upstreams have chunks, and a fleet's places would take much memory.
        # For blocks that the device stored lately: the block from which their chain is counted, and the distance.
        self._places: dict[Hash | None, tuple[Hash | None, int]] = {}
        # For each such chain, the distance of one chunk's end. A prompt's own start counts as one.
        self._first_ends: dict[Hash | None, int] = {None: 0}
        self._divisor = 0
        self._distances = 0
        self._unplaced = 0

    def device_stored(self, events: list[Stored]) -> None:
        for event in events:
            origin, distance = self._places.get(event.parent_block_hash, (event.parent_block_hash, 0))
            for offset, block in enumerate(event.block_hashes, 1):
                self._places[block] = origin, distance + offset
        self.wants_stores = len(self._places) < _REMEMBERED

    def chunks_stored(self, hashes: list[Hash]) -> None:
        for block in hashes:
            if place := self._places.get(block):
                origin, distance = place
                if apart := distance - self._first_ends.setdefault(origin, distance):
                    self._divisor, self._distances = math.gcd(self._divisor, apart), self._distances + 1
            else:
                self._unplaced += 1
        if self._divisor == 1 or self._distances >= _ENOUGH:
            self.blocks, self.wants_stores, self._places = self._divisor, False, {}
        elif not self.wants_stores and (self._unplaced >= _ENOUGH or not self._places):
            # Nothing is remembered yet, or it is too old to match.
            self.wants_stores, self._places, self._first_ends, self._unplaced = True, {}, {None: 0}, 0
