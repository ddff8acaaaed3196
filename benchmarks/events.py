"""Benchmarks of following KV events, all but the last on a real sidecar with the default flags.

python -m benchmarks.events [speed] [sizes] [backlog] [inspection]
"""

import contextlib
import functools
import hashlib
import random
import time

import msgspec

from benchmarks.support import Prober, main, table
from kvgauge.collectors.events.fleet import Fleet
from kvgauge.collectors.events.wire import decode_message
from tests.collectors.events.misses.real_text import paragraphs, tokenizer
from tests.collectors.events.support import Follower
from tests.support.events import Publisher, batch, removed, stored, vllm_page
from tests.support.processes import wait_for
from tests.support.sidecar import SidecarProcess
from tests.support.simulated_engine import BLOCK_TOKENS, SCALES, SimulatedEngine, chats
from tests.support.simulated_fleet import SimulatedFleet
from tests.support.upstream import FakeUpstream

MIB = 2**20


class EventsBench(contextlib.ExitStack):
    """A sidecar that follows some ranks, with the figures of its work."""

    def __init__(self, page, ranks=1):
        super().__init__()
        self.upstream = self.enter_context(FakeUpstream(page))
        self.publishers = [self.enter_context(Publisher()) for _ in range(ranks)]
        flags = [f"--events=main={publisher.endpoint}" for publisher in self.publishers]
        self.sidecar = self.enter_context(SidecarProcess(f"--upstream=main={self.upstream.url}", *flags))
        for publisher in self.publishers:
            publisher.wait_for_subscriber()
        self.sidecar.scrape()
        self.sent, self._cpu_at_start = 0, self.sidecar.cpu_seconds()

    def send(self, messages, rank=0):
        self.publishers[rank].send(*messages)
        self.publishers[rank].history.clear()
        self.sent += len(messages)

    def catch_up(self):
        """The page once all that was sent has been taken."""
        wait_for(lambda: self.sidecar.scrape().value("kvgauge_event_batches_total") == self.sent, timeout=300)
        page = self.sidecar.scrape()
        assert page.value("kvgauge_event_gaps_total") == 0
        return page

    @property
    def cpu_seconds(self):
        return self.sidecar.cpu_seconds() - self._cpu_at_start

    @property
    def peak_memory(self):
        return f"{self.sidecar.memory('VmHWM') / MIB:.0f} MiB"


def churn(capacity, blocks, per_store, per_removal):
    """Batches of 256 stores and, once the cache is full, 256 removals. Half of the stores are of evicted blocks.

    SGLang stores and removes chains of blocks. vLLM removes single blocks, and stores single ones while it decodes.
    """
    chance = random.Random(0)
    cached, evicted = [], []
    for number in range(blocks // 256):
        events = []
        for _ in range(256 // per_store):
            if len(cached) * per_store >= capacity:
                evicted.append(take(cached, chance))
                events += [
                    removed(*evicted[-1][::-1][at : at + per_removal]) for at in range(0, per_store, per_removal)
                ]
            returns = len(evicted) > 100 and chance.random() < 0.5
            cached.append(take(evicted, chance) if returns else [chance.getrandbits(64) for _ in range(per_store)])
            events.append(stored(*cached[-1], token_ids=[31_000] * 16 * per_store))
        yield batch(number, *events)


def take(chains, chance):
    position = chance.randrange(len(chains))
    chains[position], chains[-1] = chains[-1], chains[position]
    return chains.pop()


def blocks_in(messages):
    slices = (events for frames in messages for events in decode_message(frames).event_slices())
    return sum(len(event.block_hashes) for events in slices for event in events)


def decoding_seconds(messages):
    """The peer: msgspec decodes the messages whole, and does nothing with them."""
    began = time.thread_time()
    for frames in messages:
        msgspec.msgpack.decode(frames[2])
    return time.thread_time() - began


def speed():
    rows = []
    for capacity, *shape in ((10**5, 16, 16), (10**5, 16, 1), (10**4, 1, 1), (10**5, 1, 1)):
        messages = list(churn(capacity, max(10 * capacity, 500_000), *shape))
        with EventsBench(vllm_page(capacity, queries=0)) as bench:
            bench.send(messages)
            prober = bench.enter_context(Prober(bench.sidecar))
            bench.catch_up()
            seconds = bench.cpu_seconds
        blocks = blocks_in(messages)
        speeds = (f"{blocks / each:,.0f}" for each in (seconds, decoding_seconds(messages)))
        rows.append(["{}; {}".format(*shape), f"{capacity:,}", *speeds, prober.slowest])
    table(["Blocks a store; a removal", "Cache, in blocks", "A CPU second", "Decoding only", "Slowest probe"], rows)


class EnlargedEngine:
    """A simulated engine, each of whose blocks is announced as ``factor`` blocks. It is SGLang if those are tokens."""

    def __init__(self, rank, blocks, host_blocks, block_tokens):
        self.factor, self._rank, self._block_tokens = blocks // 1000, rank, block_tokens
        self.announced = 0
        self.engine = SimulatedEngine(1000, host_blocks // self.factor)
        self._prompts = chats(random.Random(rank), (1000 + self.engine.host.capacity) // 2, longest=8, system_prompt=2)

    def serve(self):
        _, sequence, payload = self.engine.serve(next(self._prompts))
        _, events, _ = msgspec.msgpack.decode(payload)
        for event in events:
            blocks = len(event["block_hashes"]) * self.factor
            self.announced += blocks
            hashes = b"".join([b"\xdd", blocks.to_bytes(4), *map(self._hashes, event["block_hashes"])])
            event["block_hashes"] = msgspec.Raw(hashes)
            if "token_ids" in event:
                event["token_ids"], event["block_size"] = token_ids(blocks * self._block_tokens), self._block_tokens
        return batch(int.from_bytes(sequence), *events, rank=self._rank)

    def _hashes(self, block):
        """One block's share of a MessagePack array of 64-bit integers, which SGLang's has signed."""
        packed = bytearray(hashlib.shake_128(block.to_bytes(8)).digest(9 * self.factor))
        packed[::9] = (b"\xd3" if self._block_tokens == 1 else b"\xcf") * self.factor
        return packed

    def page(self):
        tokens = self.factor * self._block_tokens
        queries, hits, reloaded = (
            self.engine.truth[name] // BLOCK_TOKENS * tokens for name in ("queries", "hits", "reloaded")
        )
        if self._block_tokens == 1:
            figures = {"max_total_num_tokens": 1000 * tokens, "page_size": 1, "prompt_tokens_total": queries}
            return "".join(f"sglang:{name} {n}\n" for name, n in (figures | {"cached_tokens_total": hits}).items())
        page = vllm_page(1000 * self.factor, queries, hits - reloaded, reloaded)
        page += 'vllm:kv_offload_cpu_cache_usage_perc{engine="0"} 0\n' * bool(self.engine.host.capacity)
        return page.replace('engine="0"', f'engine="{self._rank}"')

    def errors(self, page):
        """The worst error of a block count, as a share, and that of a forecast hit ratio, in points."""
        labels = {} if self._block_tokens == 1 else {"dp_rank": str(self._rank)}
        queries, truth = page.value("kvcache_forecast_query_tokens_total", **labels), self.engine.truth
        counts, ratios = [], []
        for tier, cache, name in (("device", self.engine.device, "hit"), ("host", self.engine.host, "tier_hit")):
            if cache.capacity:
                counts.append(page.value("kvcache_tier_blocks", tier=tier, **labels) / self.factor / len(cache) - 1)
                hits = page.by("scale", f"kvcache_forecast_{name}_tokens_total", **labels)
                ratios += [hits[str(scale)] / queries - truth[tier, scale] / truth["queries"] for scale in SCALES]
        return max(map(abs, counts)), 100 * max(map(abs, ratios))


@functools.cache
def token_ids(count):
    return msgspec.Raw(msgspec.msgpack.encode([31_000] * count))


def sizes():
    """Each cache is run until its tracker holds all the evicted blocks that the largest scale needs."""
    rows = []
    for name, ranks, *size in (
        ("vLLM, 120,000 blocks", 1, 120_000, 0, 16),
        ("vLLM, 100,000 blocks and a host tier of a million", 1, 100_000, 10**6, 16),
        ("vLLM, 8 ranks of 100,000 blocks", 8, 100_000, 0, 16),
        ("SGLang, 5 million tokens", 1, 5 * 10**6, 0, 1),
    ):
        engines = [EnlargedEngine(rank, *size) for rank in range(ranks)]
        most_tracked = 0
        with EventsBench("".join(each.page() for each in engines), ranks) as bench:
            prober = bench.enter_context(Prober(bench.sidecar))
            for _ in range((1000 + engines[0].engine.host.capacity) * 7 // 500):
                for rank, engine in enumerate(engines):
                    messages = [engine.serve() for _ in range(500)]
                    bench.send(messages, rank)
                bench.upstream.routes["/metrics"] = "".join(each.page() for each in engines)
                page = bench.catch_up()
                most_tracked = max(most_tracked, page.value("kvgauge_event_tracked_blocks"))
            count, ratio = map(max, zip(*(engine.errors(page) for engine in engines), strict=True))
            row = [name, f"{page.value('kvgauge_event_sample_ratio'):g}", f"{most_tracked:,.0f}", bench.peak_memory]
            speed = sum(engine.announced for engine in engines) / bench.cpu_seconds
            decoding = blocks_in(messages) / decoding_seconds(messages)
            row += [f"{count:.1%}", f"{ratio:.2f}", f"{speed:,.0f}", f"{decoding:,.0f}"]
            rows.append([*row, prober.slowest])
    head = ["Cache", "Sample", "Most tracked", "Peak memory", "Error of a count", "Of the forecast, in points"]
    table([*head, "Blocks a CPU second", "Decoding only", "Slowest probe"], rows)


def backlog():
    """Every rank sends 300 batches of 68 KiB while the sidecar is stopped."""
    rows = []
    for ranks in (32, 64):
        with EventsBench(vllm_page(100_000, ranks=ranks), ranks) as bench:
            with bench.sidecar.frozen():
                for number in range(300):
                    gone = removed(*range(max(number - 1, 0) * 1000, number * 1000))
                    new = stored(*range(number * 1000, (number + 1) * 1000), token_ids=token_ids(20_000))
                    for rank in range(ranks):
                        bench.send([batch(number, gone, new, rank=rank)], rank)
            prober = bench.enter_context(Prober(bench.sidecar))
            down = 0
            while (page := bench.sidecar.scrape()).value("kvgauge_event_batches_total") < bench.sent:
                down += not page.value("kvcache_source_up")
            rows.append([str(ranks), bench.peak_memory, str(down), prober.slowest])
    table(["Ranks", "Peak memory", "Scrapes that read down", "Slowest probe"], rows)


def tracking_seconds(messages, inspect_tokens):
    follower, began = Follower(vllm_page(100_000, queries=0), fleet=Fleet(10**6, inspect_tokens)), time.thread_time()
    follower.take(*messages)
    return time.thread_time() - began


def inspection():
    """Tokens in a CPU second, in this process. Prompts are 4,000 tokens of real text, each behind a new stamp."""
    text = [token for paragraph in paragraphs() for token in tokenizer().encode(paragraph)]
    rows, chance = [], random.Random(0)
    for name, prompts, blocks_a_store in (("4,000 tokens", 1000, 250), ("512 tokens", 1000, 32), ("16 tokens", 100, 1)):
        replica, messages = SimulatedFleet().add(100_000), []
        for _ in range(prompts):
            start = chance.randrange(len(text) - 4000)
            prompt = [chance.getrandbits(16) for _ in range(8)] + text[start : start + 3992]
            messages += replica.serve(prompt, chunk_blocks=blocks_a_store)
        with_flag, without = (min(tracking_seconds(messages, flag) for _ in range(3)) for flag in (True, False))
        seconds = with_flag - without, with_flag, without, decoding_seconds(messages)
        rows.append([name, *(f"{4000 * prompts / each:,.0f}" for each in seconds)])
    table(["Each store holds", "Inspecting alone", "Tracking, with the flag", "Without it", "Decoding only"], rows)


if __name__ == "__main__":
    main(speed, sizes, backlog, inspection)
