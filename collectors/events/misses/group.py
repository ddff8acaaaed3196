"""The replicas that are compared with each other, and which of them have shown that their hashes match."""

import random
from collections.abc import Hashable
from typing import TYPE_CHECKING, Literal, NamedTuple

from ....forecast.recent import RecentKeys, RecentMap
from .index import BlockIndex

if TYPE_CHECKING:
    from .member import Member

# How well a replica's blocks are known. While "awaited", its events may yet come in full. Some are "lost" for good.
Knowledge = Literal["known", "awaited", "lost"]

# A group goes on counting while this share of its replicas is unknown. In a large one, some nearly always are.
TOLERATED_SHARE = 0.05


class GroupKey(NamedTuple):
    """What replicas must have in common for a prefix to have the same hash on each."""

    model: str | None
    backend: str
    block_tokens: int | None
    hash_algorithm: str | None


class HashFamily:
    """Runs of replicas that have announced a hash in common, directly or through others.

    No page shows the seed of a replica's hashes, so this is the only proof that two replicas can be compared.
    """

    def __init__(self) -> None:
        self.members: set[Member] = set()
        self.has_stored = False
        self.scope = random.getrandbits(60)  # Tokens are compared only within a family.
        self.merged_into: HashFamily | None = None

    @property
    def current(self) -> "HashFamily":
        family = self
        while family.merged_into:
            family = family.merged_into
        return family


class ReplicaGroup:
    """The running replicas of one ``key``, with the index of their blocks."""

    def __init__(self, key: GroupKey, losses: RecentKeys) -> None:
        self.key = key
        self.index = BlockIndex(losses)
        self.sampled_stores = 0
        self.members: set[Member] = set()
        self.families: set[HashFamily] = set()
        self._unknown: dict[Knowledge, set[Member]] = {"awaited": set(), "lost": set()}
        # The blocks at which prompts lately began or went on, with the family that said so. Unlike the index, this
        # is no sample, and it has the prefixes that stay in use and so are never stored again.
        self._landmarks: RecentMap[Hashable, HashFamily] = RecentMap(2**13)

    @property
    def unknown(self) -> set["Member"]:
        return self._unknown["awaited"] | self._unknown["lost"]

    @property
    def knowledge(self) -> Knowledge:
        tolerated, lost = TOLERATED_SHARE * len(self.members), len(self._unknown["lost"])
        return (
            "lost" if lost > tolerated else "awaited" if lost + len(self._unknown["awaited"]) > tolerated else "known"
        )

    def add(self, member: "Member") -> None:
        """Add a member in a family of its own."""
        self.members.add(member)
        member.family = HashFamily()
        member.family.members.add(member)
        self.families.add(member.family)

    def remove(self, member: "Member") -> None:
        self.set_knowledge(member, "known")
        self.members.remove(member)
        member.family.members.remove(member)
        if not member.family.members:
            self.families.remove(member.family)

    def set_knowledge(self, member: "Member", knowledge: Knowledge) -> None:
        for kind, members in self._unknown.items():
            (members.add if kind == knowledge else members.discard)(member)

    def strangers_to(self, member: "Member") -> list[HashFamily]:
        """The families that have stored blocks, and never one in common with ``member``, which has stored too."""
        own = member.family
        return [family for family in self.families if family is not own and family.has_stored and own.has_stored]

    def note_landmarks(self, member: "Member", hashes: list[Hashable]) -> None:
        for block in hashes:
            if (family := self._landmarks.get(block)) and family is not member.family:
                self._merge(member.family, family.current)
        self._landmarks.update((block, member.family) for block in hashes)

    def note_holders(self, member: "Member", bits: int) -> None:
        """``member`` has stored blocks that the holders with these ``bits`` hold too."""
        if len(self.families) > 1 and bits & ~member.bits:
            for family in self.strangers_to(member):
                if any(bits & other.bits for other in family.members):
                    self._merge(member.family, family)

    def _merge(self, one: HashFamily, other: HashFamily) -> None:
        if one is other:
            return
        # The other family is the older where sizes are equal or it has no member left, and has more fingerprints.
        kept, merged = (one, other) if len(one.members) > max(len(other.members), 1) else (other, one)
        for member in merged.members:
            member.family = kept
        kept.members |= merged.members
        merged.members, merged.merged_into = set(), kept
        self.families = self.families - {merged} | {kept}
