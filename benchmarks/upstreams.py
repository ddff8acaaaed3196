"""Benchmarks of reading upstreams: their pages, and the hit curve of a trace.

python -m benchmarks.upstreams [pages] [router] [curve] [formats]

They read the whole captures and the conversation trace from KVGAUGE_TEST_DATA.
"""

import itertools
import json
import math
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections import defaultdict
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.support import Prober, main, table
from kvgauge.collectors.upstream import PageHistory, detect, parse
from kvgauge.forecast.curve import hit_curve
from kvgauge.forecast.traces.mooncake import read_trace
from tests.support.sidecar import SidecarProcess
from tests.support.tools import KVGAUGE, TEST_DATA
from tests.support.upstream import CAPTURES, FakeUpstream


def median_seconds(function, times=5):
    return statistics.median(timeit.repeat(function, number=1, repeat=times))


def captured_page(name):
    folder = TEST_DATA / "captures" if (TEST_DATA / "captures").is_dir() else CAPTURES
    return (folder / name / "metrics-5-after-pressure.txt").read_text()


def router_page(workers):
    lines = [line for line in captured_page("sglang-1.0.1").splitlines(True) if "{" in line and "_bucket" not in line]
    return "".join(line.replace("{", f'{{worker_addr="w{number}",', 1) for line in lines for number in range(workers))


def pages():
    rows = []
    texts = {name: captured_page(name) for name in ("vllm-0.32.0", "sglang-1.0.1")}
    texts |= {f"A router's {count} SGLang workers, without buckets": router_page(count) for count in (64, 256)}
    for name, text in texts.items():
        times = 51 if len(text) < 2**18 else 3
        ours = median_seconds(lambda text=text: PageHistory("main").sources(detect(parse(text)), {}, None), times)
        theirs = median_seconds(lambda text=text: list(text_string_to_metric_families(text)), times)
        rows.append([f"{name}, {len(text) // 1024} KiB", f"{1000 * ours:.1f} ms", f"{1000 * theirs:.1f} ms"])
    table(["Page", "kvgauge, page to reports", "prometheus-client, parsing alone"], rows)


def router(scrapes=10):
    """A real sidecar that reads one page of many engines."""
    rows = []
    for workers in (256, 600):
        with FakeUpstream(page := router_page(workers)) as upstream:
            with SidecarProcess(f"--upstream=main={upstream.url}") as sidecar, Prober(sidecar) as prober:
                for _ in range(scrapes):
                    assert f"w{workers - 1}" in sidecar.get("/metrics").text, "a worker is missing from the scrape"
                peak = f"{sidecar.memory('VmHWM') / 2**20:.0f} MiB"
                rows.append([str(workers), f"{len(page) / 2**20:.1f} MiB", peak, prober.slowest])
    table(["Workers", "Page", "Peak memory", "Slowest probe"], rows)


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


def formats():
    """The conversation trace's requests in each format. As text, each id is a short phrase."""
    requests = list(read_trace(TEST_DATA / "traces/conversation_trace.jsonl", 512))

    def event(time, ids, length):
        replay = {"trace_block_size": 512, "input_length": length, "input_sequence_hashes": ids}
        return {"event_type": "request_end", "request": {"request_received_ms": time, "replay": replay}}

    def chat(ids):
        return {"messages": [{"role": "user", "content": "".join(f"Block {each} {'and so on ' * 5}" for each in ids)}]}

    steps = [{"t": time, "in": length, "hash_ids": ids} for time, (ids, length) in enumerate(requests)]
    traces = {
        "mooncake": [{"input_length": length, "hash_ids": ids} for ids, length in requests],
        "dynamo": [event(time, *request) for time, request in enumerate(requests)],
        "weka": [{"block_size": 512, "hash_id_scope": "local", "requests": steps}],
        "openai": [chat(ids) for ids, _ in requests],
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, records in traces.items():
            path = Path(folder, name)
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
            command = [KVGAUGE, "size", path, "--json", "--tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct"]
            found = json.loads(subprocess.check_output(command))
            seconds = median_seconds(lambda command=command: subprocess.run(command, capture_output=True), 3)
            rows.append([name, f"{found['block_references']:,}", f"{found['prompt_tokens']:,}", f"{seconds:.2f} s"])
    table(["Format", "Blocks looked up", "Prompt tokens", "Time"], rows)


if __name__ == "__main__":
    main(pages, router, curve, formats)
