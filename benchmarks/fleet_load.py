"""Hundreds of vLLM replicas in one process, each with its own page and its own event socket on loopback."""

import asyncio
import contextlib
import random
import re
import socket
import time
from collections import deque

import msgspec
import zmq
from aiohttp import web

from tests.support.fleet import event_sources, port_of
from tests.support.tools import data

BLOCK_TOKENS = 16
PROMPT_BLOCKS = 250
# Of the prompts that a replica computes, this share is one that it has evicted, and this share another replica's.
EVICTED_SHARE, OTHERS_SHARE = 0.25, 0.25
_HASH, _TOKEN = 9, 3  # Their sizes in MessagePack.
_FIELDS = {"medium": "GPU", "group_idx": 0}
_STORE_FIELDS = {"block_size": BLOCK_TOKENS, "lora_id": None, "lora_name": None, "kv_cache_spec_kind": "full_attention"}
_chance = random.Random(0)


def _random_integers(count, size, marker):
    packed = bytearray(_chance.randbytes(size * count))
    packed[::size] = marker * count
    return bytes(packed)


def _array(packed, size):
    return msgspec.Raw(b"\xdd" + (len(packed) // size).to_bytes(4) + packed)


def _pieces(packed, blocks):
    return [packed[at : at + blocks * _HASH] for at in range(0, len(packed), blocks * _HASH)]


def page_template(blocks):
    """A captured vLLM's whole page, with this cache size, and with %(name)d for the counters that must move."""
    page = (data("captures") / "vllm-0.32.0/metrics-5-after-pressure.txt").read_text().replace("%", "%%")
    sizes = {"block_size": BLOCK_TOKENS, "num_gpu_blocks": blocks + 1, "size_tokens": BLOCK_TOKENS * (blocks + 1)}
    for label, size in sizes.items():
        page = re.sub(rf'{label}="\d+"', f'{label}="{size}"', page)
    counters = {
        "queries": "prefix_cache_queries_total|prompt_tokens_total",
        "hits": 'prefix_cache_hits_total|prompt_tokens_cached_total|[^ ]*source="(?:device|local_cache_hit)"',
        "computed": '[^ ]*source="local_compute"',
        "zero": "num_preemptions_total|generation_tokens_total|request_success_total",
    }
    for name, series in counters.items():
        page = re.sub(rf"(?m)^(vllm:(?:{series})\S*) .*", rf"\1 %({name})d", page)
    return page.encode()


class LoadedReplica:
    """A cache that evicts its oldest prompt. Half of the tokens that it looks up are hits."""

    def __init__(self, context, blocks, neighbours):
        self.socket = context.socket(zmq.PUB)
        self.socket.sndhwm = 0
        self.socket.bind("tcp://127.0.0.1:*")
        self.sent = self.computed = 0
        self._free = blocks
        self._neighbours = neighbours
        self._prompts, self._evicted = deque(), deque(maxlen=3 * blocks // PROMPT_BLOCKS)
        self._to_store, self._to_remove, self._parent = b"", b"", None
        self.borrowable = None

    def compute(self, blocks, per_store, per_removal, tokens=True):
        """Publish one batch, in which that many blocks are computed."""
        removals, stores = [], []
        self.computed += BLOCK_TOKENS * blocks
        evicting, self._free = max(blocks - self._free, 0), max(self._free - blocks, 0)
        while evicting:
            if not self._to_remove:
                self._to_remove = self._prompts.popleft()
                self._evicted.append(self._to_remove)
            gone, self._to_remove = self._to_remove[-evicting * _HASH :], self._to_remove[: -evicting * _HASH]
            evicting -= len(gone) // _HASH
            for piece in reversed(_pieces(gone, per_removal)):
                removals.append({"type": "BlockRemoved", "block_hashes": _array(piece, _HASH), **_FIELDS})
        while blocks:
            if not self._to_store:
                self._to_store, self._parent = self._next_prompt(), None
                self._prompts.append(self._to_store)
            new, self._to_store = self._to_store[: blocks * _HASH], self._to_store[blocks * _HASH :]
            blocks -= len(new) // _HASH
            stores += [self._stored(piece, tokens) for piece in _pieces(new, per_store)]
        payload = msgspec.msgpack.encode([time.time(), removals + stores, 0])
        for frame, more in ((b"", zmq.SNDMORE), (self.sent.to_bytes(8), zmq.SNDMORE), (payload, 0)):
            self.socket.send(frame, more)
        self.sent += 1

    def _next_prompt(self):
        kind, other = _chance.random(), _chance.choice(self._neighbours)
        # The newest of the evicted prompts may not have left whole yet.
        if kind < EVICTED_SHARE and len(self._evicted) > 1:
            prompt = self._evicted[_chance.randrange(len(self._evicted) - 1)]
            self._evicted.remove(prompt)
        elif kind > 1 - OTHERS_SHARE and other is not self and other.borrowable:
            prompt, other.borrowable = other.borrowable, None
        else:
            prompt = self.borrowable = _random_integers(PROMPT_BLOCKS, _HASH, b"\xcf")
        return prompt

    def _stored(self, hashes, tokens):
        blocks, parent, self._parent = len(hashes) // _HASH, self._parent, msgspec.Raw(hashes[-_HASH:])
        event = {"type": "BlockStored", "block_hashes": _array(hashes, _HASH), "parent_block_hash": parent}
        event["token_ids"] = _array(_random_integers(BLOCK_TOKENS * blocks * tokens, _TOKEN, b"\xcd"), _TOKEN)
        return event | {"extra_keys": [None] * blocks * tokens, **_STORE_FIELDS, **_FIELDS}


class LoadedFleet(contextlib.AsyncExitStack):
    """``groups`` lists its replicas for a discovery file."""

    def __init__(self, size, blocks):
        super().__init__()
        context = zmq.Context()
        context.set(zmq.MAX_SOCKETS, size + 10)
        self.callback(context.destroy, linger=0)
        self._template = page_template(blocks)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.replicas = []
        self.replicas += [LoadedReplica(context, blocks, self.replicas) for _ in range(size)]
        self.endpoints = [replica.socket.last_endpoint.decode() for replica in self.replicas]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        labels = ({"source": f"vllm/replica-{at}", "__metrics_path__": f"/{at}/metrics"} for at in range(size))
        self.groups = [{"targets": [self.address], "labels": each} for each in labels]

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/{number}/metrics", self._page)
        app.router.add_get("/{number}/kv_event_sources", self._event_sources)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        self.push_async_callback(runner.cleanup)
        await web.SockSite(runner, self._listener, backlog=4096).start()
        return self

    @property
    def sent(self):
        return sum(replica.sent for replica in self.replicas)

    async def run(self, seconds, tokens_a_second, batches_a_second, per_store):
        """Keep every replica computing at that rate, each at its own moments. As in vLLM, a removal is one block."""
        began, size = time.monotonic(), len(self.replicas)
        blocks = tokens_a_second / BLOCK_TOKENS / batches_a_second
        for number in range(seconds * batches_a_second * size):
            step, replica = divmod(number, size)
            early = began + number / size / batches_a_second - time.monotonic()
            if early > 0 or number % 16 == 0:
                await asyncio.sleep(early)
            self.replicas[replica].compute(int((step + 1) * blocks) - int(step * blocks), per_store, per_removal=1)

    async def _page(self, request):
        computed = self.replicas[int(request.match_info["number"])].computed
        counters = {b"queries": 2 * computed, b"hits": computed, b"computed": computed, b"zero": 0}
        return web.Response(body=self._template % counters, content_type="text/plain")

    async def _event_sources(self, request):
        port = port_of(self.endpoints[int(request.match_info["number"])])
        return web.Response(text=event_sources(f"tcp://*:{port}"), content_type="application/json")
