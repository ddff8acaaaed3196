"""What all the replicas of a process share in order to be compared."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ....forecast.changed_prefix import ChangeFinder
from ....forecast.recent import ENTRY_BYTES, RecentKeys
from .group import GroupKey, ReplicaGroup

if TYPE_CHECKING:
    from .member import Member

# For each block that may be tracked, the table of losses has this many entries. The fingerprints take as much memory.
_ENTRIES_A_BLOCK = 4
_FEWEST_ENTRIES = 2**18


class Comparison:
    """The groups of replicas, the history of lost blocks, and with ``inspect_tokens`` the fingerprints of text."""

    def __init__(self, max_blocks: int, inspect_tokens: bool) -> None:
        entries = max(_ENTRIES_A_BLOCK * max_blocks, _FEWEST_ENTRIES)
        self.change_finder = ChangeFinder(ENTRY_BYTES * entries) if inspect_tokens else None
        self.outdated: set[Member] = set()  # Those whose blocks the indexes have yet to take or to give up.
        self._losses = RecentKeys(entries)
        self._groups: dict[GroupKey, ReplicaGroup] = {}

    def group(self, key: GroupKey) -> ReplicaGroup:
        if key not in self._groups:
            self._groups[key] = ReplicaGroup(key, self._losses)
        return self._groups[key]

    def others_of_model(self, group: ReplicaGroup) -> list[ReplicaGroup]:
        """The groups that serve the same model, but whose hashes cannot be this one's."""
        groups = self._groups.values()
        return [each for each in groups if each is not group and each.members and each.key.model == group.key.model]

    def keep_only(self, groups: set[ReplicaGroup | None]) -> None:
        """Forget the other groups, except the latest few: a model's next replicas may be on their way."""
        unused = [key for key, group in self._groups.items() if group not in groups]
        for key in unused[:-16]:
            del self._groups[key]

    def update_indexes(self) -> Iterator[None]:
        while self.outdated:
            yield from next(iter(self.outdated)).update_index()
