"""Simulated vLLM replicas that take prompts of tokens, and know the true cause of every miss."""

import hashlib
import itertools
from collections import Counter

from tests.support.events import CLEARED, batch, removed, stored, vllm_page
from tests.support.simulated_engine import BLOCK_TOKENS, LruCache


class SimulatedFleet:
    """``truth`` has the tokens of all replicas by outcome. A change of prefix counts there as ``first_seen``."""

    def __init__(self):
        self.replicas, self.lost, self.clock = [], {}, itertools.count(1000.0)
        self.truth = Counter()

    def add(self, blocks, host_blocks=0, seed=b"", model="m"):
        self.replicas.append(SimulatedReplica(self, blocks, host_blocks, seed, model))
        return self.replicas[-1]

    def duplicates(self, replica):
        others = [each.device for each in self.replicas if each is not replica]
        return sum(any(block in device for device in others) for block in replica.device)

    def is_held(self, block):
        return any(block in each.device or block in each.host for each in self.replicas)

    def lose(self, blocks, cause):
        self.lost |= {block: cause for block in blocks if not self.is_held(block)}


class SimulatedReplica:
    def __init__(self, fleet, blocks, host_blocks, seed, model):
        self.fleet, self._seed, self._model = fleet, seed, model
        self.device, self.host = LruCache(blocks), LruCache(host_blocks)
        self._begin()

    def _begin(self):
        self.counts, self.sequence, self._started = Counter(), 0, 10 * next(self.fleet.clock)

    def hashes(self, tokens):
        digest, chain = hashlib.blake2b(self._seed, digest_size=8), []
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            digest.update(str(tokens[end - BLOCK_TOKENS : end]).encode())
            chain.append(int.from_bytes(digest.digest()))
        return chain

    def serve(self, prompt, reply=(), chunk_blocks=128):
        """The frames of a request's batches: one for each chunk of its prompt, and one for each block of its reply."""
        tokens, fleet = [*prompt, *reply[:-1]], self.fleet
        chain, in_prompt = self.hashes(tokens), len(prompt) // BLOCK_TOKENS
        on_device = self.device.leading(chain[:in_prompt])
        hits = max(on_device, self.host.leading(chain[:in_prompt]))
        for block in chain[hits:in_prompt]:
            cause = "other_replica" if fleet.is_held(block) else fleet.lost.get(block, "first_seen")
            fleet.truth[cause] += BLOCK_TOKENS
        fleet.truth.update(queries=len(prompt), hits=hits * BLOCK_TOKENS, first_seen=len(prompt) % BLOCK_TOKENS)
        self.counts.update(queries=len(prompt), hits=on_device * BLOCK_TOKENS, generated=len(reply), finished=1)
        self.counts["external"] += (hits - on_device) * BLOCK_TOKENS

        start = self.device.leading(chain)
        _, gone = self.device.use(chain)
        offloaded, dropped = self.host.use(chain) if self.host.capacity else ([], [])
        fleet.lose(gone + dropped, "evicted")
        cuts = [*range(start, in_prompt, chunk_blocks), *range(max(start, in_prompt), len(chain) + 1)]
        events = [
            [stored(*chain[first:end], parent=chain[first - 1] if first else None, token_ids=_part(tokens, first, end))]
            for first, end in itertools.pairwise(cuts)
        ]
        if events:
            events[0] = [*map(removed, gone), *events[0]]
        if offloaded:
            events.append([removed(*dropped, medium="CPU"), stored(*offloaded, medium="CPU")])
        return [self._batch(*each) for each in events]

    def clear(self):
        """Empty the device, and return the frames of that batch."""
        self._lose_all(self.device)
        return self._batch(CLEARED)

    def restart(self):
        self._lose_all(self.device, self.host)
        self._begin()

    def leave(self):
        self._lose_all(self.device, self.host)
        self.fleet.replicas.remove(self)

    def page(self):
        counts = self.counts
        page = vllm_page(self.device.capacity, counts["queries"], counts["hits"], counts["external"])
        page += f'vllm:generation_tokens_total{{engine="0"}} {counts["generated"]}\n'
        page += f'vllm:request_success_total{{engine="0"}} {counts["finished"]}\n'
        if tokens := BLOCK_TOKENS * self.host.capacity:
            page += f'vllm:kv_offload_config_info{{engine="0",cpu_kv_cache_size_tokens="{tokens}"}} 1\n'
        page = page.replace('engine="0"', f'engine="0",model_name="{self._model}"')
        return page + f"process_start_time_seconds {self._started}\n"

    def _lose_all(self, *caches):
        blocks = [block for cache in caches for block in cache]
        for cache in caches:
            cache.clear()
        self.fleet.lose(blocks, "cleared")

    def _batch(self, *events):
        self.sequence += 1
        return batch(self.sequence - 1, *events, time=next(self.fleet.clock))


def _part(tokens, first_block, end_block):
    return tokens[first_block * BLOCK_TOKENS : end_block * BLOCK_TOKENS]


def conversations(chance, open_chats=30, system_prompt=100, turn=(30, 120), reply=(10, 60), longest=700):
    """Endless turns of chats in made-up tokens: the chat's number, its prompt and the reply."""

    def text(tokens):
        return [chance.getrandbits(17) for _ in range(tokens)]

    beginning, histories = text(system_prompt), [[] for _ in range(open_chats)]
    while True:
        history = histories[chat := chance.randrange(open_chats)]
        if len(history) > longest:
            history.clear()
        prompt, answer = beginning + history + text(chance.randint(*turn)), text(chance.randint(*reply))
        history[:] = prompt[system_prompt:] + answer
        yield chat, prompt, answer
