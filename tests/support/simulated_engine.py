"""A simulated vLLM: an LRU prefix cache with its events and its page, beside real LRU caches of the larger sizes."""

from collections import Counter, OrderedDict

from tests.support.events import CLEARED, batch, removed, stored, vllm_page

BLOCK_TOKENS, SCALES = 16, (2, 4, 8)


class LruCache(OrderedDict):
    def __init__(self, capacity):
        super().__init__()
        self.capacity = capacity

    def leading(self, chain):
        return next((position for position, block in enumerate(chain) if block not in self), len(chain))

    def use(self, chain):
        """Cache a chain so that its parents outlive their children. Returns the new blocks and the evicted ones."""
        new = [block for block in chain if block not in self]
        for block in reversed(chain):
            self[block] = self.pop(block, None)
        return new, [self.popitem(last=False)[0] for _ in range(len(self) - self.capacity)]


class SimulatedEngine:
    """One run of an engine. ``truth`` has its token counts, and those that it would have with a larger tier."""

    def __init__(self, blocks, host_blocks=0, clock=1000.0):
        self.device, self.host = LruCache(blocks), LruCache(host_blocks)
        self._larger = {("device", scale): LruCache(scale * blocks) for scale in SCALES}
        self._larger |= {("host", scale): LruCache(scale * host_blocks) for scale in SCALES if host_blocks}
        self.truth = Counter()
        self.sequence, self.clock, self._started = 0, clock, clock

    def serve(self, chain):
        """Serve a prompt of whole blocks, and return the frames of its batch."""
        on_device, on_host = self.device.leading(chain), self.host.leading(chain)
        hits = max(on_device, on_host)
        blocks = {"queries": len(chain), "hits": hits, "reloaded": hits - on_device}
        for series, cache in self._larger.items():
            blocks[series] = max(hits, cache.leading(chain))
            cache.use(chain)
        self.truth.update({name: BLOCK_TOKENS * count for name, count in blocks.items()})

        new, gone = self.device.use(chain)
        self.truth.update(stored_blocks=len(new), removed_blocks=len(gone))
        events = [removed(*gone), stored(*new, parent=chain[on_device - 1] if on_device else None)]
        if self.host.capacity:
            new, gone = self.host.use(chain)
            events += [removed(*gone, medium="CPU"), stored(*new, medium="CPU")]
        return self._batch(*(event for event in events if event["block_hashes"]))

    def clear(self):
        """Empty the device, and return the frames of that batch."""
        for cache in (self.device, *(self._larger["device", scale] for scale in SCALES)):
            cache.clear()
        return self._batch(CLEARED)

    def page(self):
        truth = self.truth
        on_device = truth["hits"] - truth["reloaded"]
        page = vllm_page(self.device.capacity, truth["queries"], on_device, external=truth["reloaded"])
        if tokens := BLOCK_TOKENS * self.host.capacity:
            page += f'vllm:kv_offload_config_info{{engine="0",cpu_kv_cache_size_tokens="{tokens}"}} 1\n'
        return page + f"process_start_time_seconds {self._started}\n"

    def _batch(self, *events):
        self.sequence, self.clock = self.sequence + 1, self.clock + 1
        return batch(self.sequence - 1, *events, time=self.clock)


def chats(chance, open_chats, longest, system_prompt=0):
    """Endless prompts, from chats of up to ``longest`` blocks after one system prompt. Few chats are the busiest."""
    beginning = [chance.getrandbits(64) for _ in range(system_prompt)]
    histories = [[] for _ in range(open_chats)]
    while True:
        history = histories[int(open_chats * chance.random() ** 2)]
        if len(history) >= longest:
            history.clear()
        history += [chance.getrandbits(64) for _ in range(chance.randint(1, max(longest // 4, 1)))]
        yield beginning + history
