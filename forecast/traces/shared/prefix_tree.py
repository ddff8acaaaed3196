"""Giving each block a key that stands for its whole prefix."""

from collections.abc import Hashable, Sequence


class PrefixTree:
    """Turns ids into keys, so that one id after two different parents is two blocks.

    An id is its own key after the first parent that it is seen with. So a trace whose ids include their prefix already
    costs one lookup a block, and no new keys.
    """

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self._other_keys: dict[tuple[Hashable, Hashable], Hashable] = {}

    def keys(self, ids: Sequence[Hashable], parent: Hashable = None) -> Sequence[Hashable]:
        """The keys of consecutive blocks. ``parent`` is the key before them, or an object that stands for a scope."""
        claim, others = self._parents.setdefault, self._other_keys
        parents = [parent, *ids[:-1]]
        if list(map(claim, ids, parents)) == parents:
            return ids
        keys = []
        for key in ids:
            if claim(key, parent) != parent:
                edge = parent, key
                if (key := others.get(edge)) is None:
                    key = others[edge] = object()
                    claim(key, parent)
            keys.append(parent := key)
        return keys

    def ending_in(self, last: Hashable, count: int) -> list[Hashable]:
        """The ``count`` keys that lead up to ``last``. With this, a request that must wait its turn keeps one key."""
        keys = []
        for _ in range(count):
            keys.append(last)
            last = self._parents[last]
        return keys[::-1]
