"""A replica that is fed batches and pages by hand, with no socket between."""

from kvgauge.collectors.events.fleet import Fleet
from kvgauge.collectors.events.wire import decode_message
from kvgauge.collectors.upstream import PageHistory
from tests.collectors.support import scrape
from tests.support.events import batch, vllm_page

BLOCKS, STORED = "kvcache_tier_blocks", "kvcache_tier_stored_blocks_total"
FORECAST, FORECAST_QUERIES = "kvcache_forecast_hit_tokens_total", "kvcache_forecast_query_tokens_total"
TIER_FORECAST, ACTUAL = "kvcache_forecast_tier_hit_tokens_total", "kvcache_forecast_actual_hit_tokens_total"


class Follower:
    """A sidecar's view of one rank. It begins by reading ``first_page``, if there is one."""

    def __init__(self, first_page=None, max_blocks=1_000_000, fleet=None, name="main"):
        self.fleet = fleet or Fleet(max_blocks)
        self.replica, self._history = self.fleet.add(name), PageHistory(name)
        self.replica.connected = True
        if first_page:
            self.read(first_page)

    def take(self, *messages, replayed=False):
        self.replica.run.catching_up = replayed
        for frames in messages:
            list(self.replica.run.apply(decode_message(frames)))
        self.replica.run.catching_up = False

    def read(self, page, **extras):
        return scrape(page, self._history, self.replica.join, **extras)


class ScriptedEngine(Follower):
    """The same for made-up events, beside a vLLM page that has whatever figures a test gives it."""

    def __init__(self, blocks=100, more_lines=""):
        self._blocks, self._more_lines, self.sequence = blocks, more_lines, 0
        super().__init__(vllm_page(blocks, queries=0) + more_lines)

    def send(self, *events, time=None):
        self.take(batch(self.sequence, *events, time=time))
        self.sequence += 1

    def scrape(self, queries=1000, **figures):
        return self.read(vllm_page(self._blocks, queries, **figures) + self._more_lines)

    def blocks(self):
        return self.scrape().by("tier", BLOCKS)


def forecast_of(page):
    """A page's forecast counters, under the names that a simulated engine's ``truth`` has."""
    found = {"queries": page.value(FORECAST_QUERIES), "hits": page.value(ACTUAL)}
    found |= {("device", int(scale)): hits for scale, hits in page.by("scale", FORECAST).items()}
    found |= {("host", int(scale)): hits for scale, hits in page.by("scale", TIER_FORECAST, tier="host").items()}
    return {name: count for name, count in found.items() if count is not None}
