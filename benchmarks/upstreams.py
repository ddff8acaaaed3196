"""Benchmarks of reading upstreams: their pages, their KV events, and the hit curve of a trace.

python -m benchmarks.upstreams [pages] [events] [memory] [curve]

``pages`` and ``curve`` read the whole captures and the conversation trace from KVGAUGE_TEST_DATA.
"""

import itertools
import json
import math
import random
import statistics
import subprocess
import sys
import time
import timeit
from collections import defaultdict

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.support import main, table
from kvgauge.collectors.events.wire import decode_message
from kvgauge.collectors.upstream import PageHistory, parse
from kvgauge.forecast.curve import hit_curve
from kvgauge.forecast.traces.mooncake import read_trace
from tests.support.events import Publisher, batch, removed, stored, vllm_page
from tests.support.sidecar import SidecarProcess
from tests.support.tools import KVGAUGE, TEST_DATA
from tests.support.upstream import CAPTURES, FakeUpstream


def median_seconds(function, times=5):
    return statistics.median(timeit.repeat(function, number=1, repeat=times))


def pages():
    rows = []
    for name in ("vllm-0.32.0", "sglang-1.0.1"):
        folder = TEST_DATA / "captures" if (TEST_DATA / "captures").is_dir() else CAPTURES
        text = (folder / name / "metrics-5-after-pressure.txt").read_text()
        ours = median_seconds(lambda text=text: PageHistory("main").sources(parse(text), {}, None), 51)
        theirs = median_seconds(lambda text=text: list(text_string_to_metric_families(text)), 51)
        rows.append([f"{name}, {len(text) // 1024} KiB", f"{1000 * ours:.1f} ms", f"{1000 * theirs:.1f} ms"])
    table(["Page", "kvgauge, page to reports", "prometheus-client, parsing alone"], rows)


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


def follow(messages, capacity):
    """A real sidecar's CPU seconds and memory over these messages, and its page after them."""
    with FakeUpstream(vllm_page(capacity, queries=0)) as engine, Publisher() as publisher:
        with SidecarProcess(f"--upstream=main={engine.url}", f"--events=main={publisher.endpoint}") as sidecar:
            publisher.wait_for_subscriber()
            sidecar.scrape()
            seconds, memory = sidecar.cpu_seconds(), sidecar.memory()
            publisher.send(*messages)
            while (page := sidecar.scrape()).value("kvgauge_event_batches_total") < len(messages):
                time.sleep(0.5)
            assert page.value("kvgauge_event_gaps_total") == 0
            return sidecar.cpu_seconds() - seconds, sidecar.memory("VmHWM") - memory, page


def events():
    rows = []
    for capacity, *shape in ((10**4, 16, 16), (10**5, 16, 16), (10**4, 16, 1), (10**4, 1, 1)):
        messages = list(churn(capacity, 20 * capacity, *shape))
        count = sum(len(event.block_hashes) for frames in messages for event in decode_message(frames).events())
        seconds, _, _ = follow(messages, capacity)
        decoding = median_seconds(lambda messages=messages: all(msgspec.msgpack.decode(m[2]) for m in messages), 1)
        rows.append(
            [
                f"{capacity:,}",
                "{}; {}".format(*shape),
                f"{count:,}",
                f"{count / seconds:,.0f}",
                f"{count / decoding:,.0f}",
            ]
        )
    table(
        ["Cache, in blocks", "Blocks a store; a removal", "Block events", "A CPU second", "Decoding them whole, alone"],
        rows,
    )


def memory():
    _, grown, page = follow(list(churn(125_000, 2_600_000, 16, 16)), 125_000)
    tracked = page.value("kvgauge_event_tracked_blocks")
    print(f"{tracked:,.0f} blocks tracked: a peak {grown / 2**20:.0f} MiB higher, {grown / tracked:.0f} bytes a block")


def curve():
    trace = TEST_DATA / "traces/conversation_trace.jsonl"
    simulator = [sys.executable, "-m", "kvcache_sim", "run", "--trace", trace, "--block-size=512", "--policies=lru"]
    simulator += ["--model=glm-5.2", "--format=json"]
    commands = {
        "kvgauge size, every size": [KVGAUGE, "size", trace, "--json"],
        "kvcache-simulator, 15 sizes, C++": simulator,
        "kvcache-simulator, 15 sizes, Python": [*simulator, "--backend=python"],
    }
    rows = [
        [name, f"{median_seconds(lambda command=command: json.loads(subprocess.check_output(command)), 3):.2f} s"]
        for name, command in commands.items()
    ]
    table(["Whole command", "Time"], rows)

    once = list(read_trace(trace, 512))
    ids = defaultdict(itertools.count().__next__)  # In the order of their first use, as in the trace.
    tenfold = [([ids[block, copy] for block in chain], length) for chain, length in once for copy in range(10)]
    small, large = (median_seconds(lambda each=each: hit_curve(each, 512), 3) for each in (once, tenfold))
    blocks = sum(len(chain) for chain, _ in once)
    bound = 10 * math.log(10 * blocks) / math.log(blocks)
    print(
        f"\nTen interleaved copies: {large:.2f} s against {small:.2f} s, {large / small:.1f}x; n log n is {bound:.1f}x"
    )


if __name__ == "__main__":
    main(pages, events, memory, curve)
