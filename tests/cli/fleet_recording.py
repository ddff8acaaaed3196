"""Cuts the recording of ``kvgauge demo --fleet`` from the capture of three live vLLM 0.32 replicas.

    python -m tests.cli.fleet_recording CAPTURE_FOLDER

The batches of KV events are kept byte for byte, and merged by their timestamps. Their token ids were made up by the
workload. The first and last metrics pages keep the families that kvgauge reads. No page was captured in between, so
those are rebuilt from the log of requests, and have only the counters that the log gives.
"""

import base64
import json
import lzma
import re
import sys
from collections import Counter
from pathlib import Path

import msgspec

from kvgauge.cli.demo.recording import FILE, RecordedStep
from kvgauge.collectors.adapters.vllm import FAMILIES
from tests.support.tools import ROOT

REPLICAS = range(3)


def cut_down(page):
    # The rebuilt pages have no hits by source, and a counter that vanishes would be taken for a restart.
    lines = [line for line in page.splitlines(keepends=True) if "cached_by_source" not in line]
    return "".join(line for line in lines if re.split("[{ ]", line)[0].replace(":", "_") in FAMILIES)


def pages_between(first_page, requests):
    """A page, with its time, for each moment at which a request arrived or ended."""
    [config] = [line for line in first_page.splitlines(keepends=True) if line.startswith("vllm:cache_config_info")]
    changes = []
    for request in requests:
        prompt, cached = len(request["prompt"]), request["cached_tokens"]
        arrival = {"prefix_cache_queries_total": prompt, "prefix_cache_hits_total": cached, "num_requests_running": 1}
        end = {"generation_tokens_total": request["max_tokens"], "request_success_total": 1, "num_requests_running": -1}
        changes += [(request["sent"], arrival), (request["done"], end)]
    totals = Counter(num_preemptions_total=0, generation_tokens_total=0, request_success_total=0)
    for time, change in sorted(changes, key=lambda each: each[0]):
        totals.update(change)
        lines = [f'vllm:{name}{{engine="0",model_name="tiny"}} {value}\n' for name, value in totals.items()]
        yield time, "".join(lines) + config


def cut(folder):
    def lines(name):
        return [json.loads(line) for line in (folder / name).read_text().splitlines()]

    first, last = (
        [
            RecordedStep(replica, cut_down((folder / f"metrics-{when}-{replica}.txt").read_text()))
            for replica in REPLICAS
        ]
        for when in ("fresh", "end")
    )
    timed = []
    for replica in REPLICAS:
        for line in lines(f"kv-events-{replica}.jsonl"):
            frames = [base64.b64decode(frame) for frame in line["frames"]]
            timed.append((msgspec.msgpack.decode(frames[2])[0], RecordedStep(replica, frames)))
        requests = [request for request in lines("requests.jsonl") if request["replica"] == replica]
        timed += [(time, RecordedStep(replica, page)) for time, page in pages_between(first[replica].content, requests)]
    return [*first, *(step for _, step in sorted(timed, key=lambda each: each[0])), *last]


if __name__ == "__main__":
    (ROOT / "cli/demo" / FILE).write_bytes(lzma.compress(msgspec.msgpack.encode(cut(Path(sys.argv[1])))))
