"""An engine's side of KV events: real ZeroMQ sockets on loopback."""

import base64
import gzip
import json
import threading

import msgspec
import zmq

from tests.support.tools import ROOT
from tests.support.upstream import CAPTURES

RECORDINGS = ROOT / "tests/fixtures/recordings"


def recorded(folder):
    lines = (CAPTURES / folder / "kv-events.jsonl").read_text().splitlines()
    return [[base64.b64decode(frame) for frame in json.loads(line)["frames"]] for line in lines]


def recording(name):
    """A recording's pages and batches, in the order in which they arrived. A page is text, and a batch is frames."""
    with gzip.open(RECORDINGS / f"{name}.jsonl.gz") as lines:
        entries = [json.loads(line) for line in lines]
    return [
        entry.get("page")
        or batch(entry["sequence"], *entry["events"], time=entry.get("time"), rank=entry.get("rank", 0))
        for entry in entries
    ]


def stored(*hashes, medium="GPU", parent=None, size=16, **more):
    fields = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": [], "block_size": size}
    return {"type": "BlockStored", **fields, "lora_id": None, "medium": medium, **more}


def removed(*hashes, medium="GPU", **more):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium, **more}


CLEARED = {"type": "AllBlocksCleared"}


def batch(sequence, *events, time=None, rank=0):
    payload = [1000.0 + sequence if time is None else time, events, rank]
    return [b"kv-events", sequence.to_bytes(8), msgspec.msgpack.encode(payload)]


class Publisher:
    """``history`` is what the replay socket can send. Old releases leave the topic out of its replies."""

    def __init__(self, endpoint="tcp://127.0.0.1:*", connect=False, replay_topic=True):
        self._context = zmq.Context()
        # An XPUB is a PUB that can tell when its subscriber is there.
        self._live = self._context.socket(zmq.XPUB)
        self._live.sndhwm = 0
        self._live.xpub_verbose = 1
        self._live.ipv6 = "[" in endpoint
        (self._live.connect if connect else self._live.bind)(endpoint)
        self.endpoint = self._live.last_endpoint.decode()
        self._router = self._context.socket(zmq.ROUTER)
        self._router.bind("tcp://127.0.0.1:*")
        self.replay = self._router.last_endpoint.decode()
        self.history = []
        self.answers = True
        self.most_replies = None  # Past this many, replies to one request are dropped, as at a high-water mark.
        self._topic = replay_topic
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve_replays)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._thread.join()
        self._context.destroy(linger=0)

    def wait_for_subscriber(self, leaving=False):
        while True:
            assert self._live.poll(30_000), "no subscriber came or left"
            if self._live.recv().startswith(b"\0" if leaving else b"\1"):
                return

    def send(self, *messages):
        for frames in messages:
            self.history.append(frames)
            self._live.send_multipart(frames)

    def _serve_replays(self):
        while not self._closing.is_set():
            if not self._router.poll(20):
                continue
            client, _, start = self._router.recv_multipart()
            kept = [frames for frames in list(self.history) if len(frames) == 3 and frames[1] >= start]
            for topic, *rest in [*kept, [b"", b"\xff" * 8, b""]][: self.most_replies] if self.answers else []:
                self._router.send_multipart([client, b"", *[topic] * self._topic, *rest])


def vllm_page(blocks=100, queries=1000, hits=0, external=0, preemptions=0, ranks=1):
    """An idle vLLM whose every rank has that many usable blocks of 16 tokens."""
    config = f'block_size="16",num_gpu_blocks="{blocks + 1}",kv_cache_size_tokens="{16 * (blocks + 1)}"'
    figures = {
        "kv_cache_usage_perc": 0,
        "num_requests_waiting": 0,
        "num_preemptions_total": preemptions,
        "prefix_cache_queries_total": queries,
        "prefix_cache_hits_total": hits,
        "external_prefix_cache_hits_total": external,
    }
    lines = [f'vllm:{name}{{engine="{rank}"}} {value}\n' for name, value in figures.items() for rank in range(ranks)]
    return "".join(lines + [f'vllm:cache_config_info{{{config},engine="{rank}"}} 1\n' for rank in range(ranks)])
