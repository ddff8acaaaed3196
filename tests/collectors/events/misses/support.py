"""A sidecar's view of a simulated fleet, with no socket between."""

import random
from collections import Counter

from kvgauge.collectors.events.fleet import Fleet
from tests.collectors.events.support import Follower
from tests.support.simulated_fleet import SimulatedFleet

MISSES, MISS_QUERIES = "kvcache_miss_tokens_total", "kvcache_miss_query_tokens_total"
DUPLICATES, POSITIONS = "kvcache_duplicate_blocks", "kvcache_changed_prefix_position_tokens"


def at_random(seed):
    """A router that sends each request anywhere."""
    chance = random.Random(seed)
    return lambda chat: chance.randrange(1000)


def causes_of(*pages):
    """The pages' counters added up, under the names that a simulated fleet's ``truth`` has."""
    found = Counter()
    for page in pages:
        for sample in page.samples:
            if sample.name in (MISSES, MISS_QUERIES):
                found[sample.labels.get("cause", "queries")] += round(sample.value)
    found["hits"] = 2 * found["queries"] - found.total()
    return found


class FollowedFleet:
    def __init__(self, replicas, blocks=200, max_blocks=1_000_000, inspect_tokens=False, **options):
        self.engines, self.fleet, self.followers = SimulatedFleet(), Fleet(max_blocks, inspect_tokens), {}
        self._names = (f"r{number}" for number in range(1000))
        for _ in range(replicas):
            self.add(blocks, **options)

    @property
    def replicas(self):
        return self.engines.replicas

    def add(self, blocks=200, **options):
        return self.follow(self.engines.add(blocks, **options))

    def follow(self, replica):
        self.followers[replica] = Follower(replica.page(), fleet=self.fleet, name=next(self._names))
        list(self.fleet.upkeep())
        return replica

    def serve(self, replica, prompt, reply=(), **options):
        self.followers[replica].take(*replica.serve(prompt, reply, **options))

    def play(self, turns, count, route):
        """Serve so many turns, each on the replica that ``route`` gives for its chat."""
        for _, (chat, prompt, reply) in zip(range(count), turns, strict=False):
            self.serve(self.replicas[route(chat) % len(self.replicas)], prompt, reply)

    def read(self, replica):
        list(self.fleet.upkeep())
        return self.followers[replica].read(replica.page())

    def pages(self):
        return [self.read(replica) for replica in self.replicas]

    def causes(self):
        return causes_of(*self.pages())
