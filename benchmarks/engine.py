"""The engine beside transformers' DynamicCache, taking turns in one run.

python -m benchmarks.engine [decode] [prefill] [restart] [report] [memory] [--tokens 4096] [--repeats 3]
"""

import argparse
import contextlib
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import msgspec
import torch
import transformers

from benchmarks.caches import BLOCK_TOKENS, CacheBench
from tests.support.valkey import Valkey

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32
MIB = 1 << 20


class Bench(CacheBench):
    """The model that the options name, and the size of its context."""

    def __init__(self, options):
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        super().__init__(model.to("cuda" if torch.cuda.is_available() else "cpu"))
        self.options, self.blocks = options, options.tokens // BLOCK_TOKENS

    def child(self, *arguments):
        given = ["--model", self.options.model, "--tokens", str(self.options.tokens), "--child", *arguments]
        return json.loads(subprocess.check_output([sys.executable, "-m", __spec__.name, *given]))


def show(case, figure, detail):
    print(f"{case:<44} {figure:>8}   {detail}", flush=True)


def decode(bench):
    quarter = bench.blocks // 4 + 1  # and one block for the tail
    with tempfile.TemporaryDirectory() as folder:
        engines = {
            "everything fits": bench.engine(2 * bench.blocks),
            "three quarters on the host": bench.engine(quarter, host=bench.blocks),
            "three quarters on disk": bench.engine(quarter, disk=2 * bench.blocks, path=folder),
        }
        _compare_decoding(bench, bench.ids(bench.options.tokens), engines)
    _compare_decoding(bench, bench.ids(64), {"64 tokens of context": bench.engine(4)})


def _compare_decoding(bench, ids, engines):
    with contextlib.ExitStack() as stack:
        caches = {"stock": bench.stock()}
        for name, engine in engines.items():
            caches[name] = stack.enter_context(stack.enter_context(engine).cache_for(ids))
        for cache in caches.values():
            bench.timed(ids, cache)
        seconds = bench.decode_seconds(caches, 20 * bench.options.repeats)
    stock = seconds.pop("stock")
    for name, ours in seconds.items():
        show(f"Decode, {name}", f"{stock / ours:.2f}x", f"{ours * 1e3:.1f} ms a token; stock {stock * 1e3:.1f} ms")


def prefill(bench):
    ids, quarter, pairs = bench.ids(bench.options.tokens), bench.blocks // 4, []
    for _ in range(bench.options.repeats):
        stock = bench.timed(ids, bench.stock())
        with (
            tempfile.TemporaryDirectory() as folder,
            bench.engine(quarter, quarter, 2 * bench.blocks, folder) as engine,
        ):
            began = time.perf_counter()
            engine.generate(ids, max_new_tokens=1, do_sample=False)
            pairs.append((stock, time.perf_counter() - began))
    stock, ours = map(statistics.median, zip(*pairs, strict=True))
    show("Cold prefill, all tiers on (time)", f"{ours / stock:.2f}x", f"{ours:.2f} s; stock {stock:.2f} s")


def restart(bench):
    with tempfile.TemporaryDirectory() as folder, Valkey() as valkey:
        with bench.engine(2 * bench.blocks, disk=2 * bench.blocks, path=folder, remote_url=valkey.url) as engine:
            engine.generate(bench.ids(bench.options.tokens), max_new_tokens=1, do_sample=False)
        runs = []
        for _ in range(bench.options.repeats):
            stock, warm = bench.child("first_token"), bench.child("first_token", "disk", folder)
            _drop_from_page_cache(folder)
            cold, remote = bench.child("first_token", "disk", folder), bench.child("first_token", "remote", valkey.url)
            runs.append((stock, warm, cold, remote, bench.child("on_a_running_replica", valkey.url)))
    stock, *others = map(statistics.median, zip(*runs, strict=True))
    cases = "files in the page cache", "cold disk", "Valkey on loopback", "Valkey, on a running replica"
    for case, ours in zip(cases, others, strict=True):
        show(f"First token, {case}", f"{stock / ours:.1f}x", f"{ours:.3f} s; recomputing {stock:.2f} s")


def _drop_from_page_cache(folder):
    for path in Path(folder).rglob("*.kv"):
        with path.open() as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token(bench, tier=None, place=None):
    """In a new process: seconds from the loaded model to the first token, engine start-up included."""
    ids = bench.ids(bench.options.tokens + NEW_TOKENS)
    began = time.perf_counter()
    if tier is None:
        bench.model.generate(ids, max_new_tokens=1, do_sample=False)
        return time.perf_counter() - began
    options = {"disk": 2 * bench.blocks, "path": place} if tier == "disk" else {"remote_url": place}
    with bench.engine(2 * bench.blocks, **options) as engine:
        engine.generate(ids, max_new_tokens=1, do_sample=False)
        seconds = time.perf_counter() - began
        assert engine.report().prefix_cache.hit_tokens[tier] == bench.options.tokens
        return seconds


def on_a_running_replica(bench, url):
    """In a new process: seconds to the first token, on an engine that has answered one short prompt."""
    with bench.engine(2 * bench.blocks, remote_url=url) as engine:
        engine.generate(bench.ids(NEW_TOKENS, seed=1), max_new_tokens=1, do_sample=False)
        began = time.perf_counter()
        engine.generate(bench.ids(bench.options.tokens + NEW_TOKENS), max_new_tokens=1, do_sample=False)
        seconds = time.perf_counter() - began
        assert engine.report().prefix_cache.hit_tokens["remote"] == bench.options.tokens
        return seconds


def report(bench):
    """The reporting thread's own CPU time bounds what it can take from decoding, which is too little to time."""
    ids, costs, stop = bench.ids(bench.options.tokens), [], threading.Event()

    def keep_reporting():
        while not stop.wait(1):
            began = time.thread_time()
            msgspec.msgpack.encode(engine.report())
            costs.append(time.thread_time() - began)

    with bench.engine(2 * bench.blocks) as engine, engine.cache_for(ids) as cache:
        bench.timed(ids, cache)
        reporter = threading.Thread(target=keep_reporting)
        reporter.start()
        while len(costs) < 2 * bench.options.repeats:
            bench.timed(ids[:, :1], cache)
        stop.set()
        reporter.join()
    cost = statistics.median(costs)
    show("Reporting once a second", f"{cost:.2%}", f"{cost * 1e3:.2f} ms to make and encode a report")


def memory(bench):
    for tokens, grown in bench.child("growth"):
        kv = tokens * bench.block_bytes / BLOCK_TOKENS
        detail = f"KV {kv / MIB:.0f} MiB; memory budgets {3 * bench.block_bytes / MIB:.0f} MiB"
        show(f"Peak memory over the model, {tokens} tokens", f"{grown / MIB:.0f} MiB", detail)


def growth(bench):
    """In a new process: the rise in peak resident memory as one context grows to ten times the memory budgets."""
    ids, rises = bench.ids(2 * bench.options.tokens), []
    bench.timed(ids[:, :1], bench.stock())
    with tempfile.TemporaryDirectory() as folder, bench.engine(2, 1, 4 * bench.blocks, folder) as engine:
        with engine.cache_for(ids) as cache:
            Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading, which would hide a rise
            before = _peak_memory()
            for part in ids.chunk(4, 1):
                bench.timed(part, cache)
                rises.append((cache.get_seq_length(), _peak_memory() - before))
        return rises


def _peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main():
    cases = {case.__name__: case for case in (decode, prefill, restart, report, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(cases)}; all if none is given")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"no such case: {', '.join(unknown)}")
    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()
    bench = Bench(options)
    if options.child:
        name, *arguments = options.child
        children = {child.__name__: child for child in (first_token, on_a_running_replica, growth)}
        print(json.dumps(children[name](bench, *arguments)))
        return
    print(
        f"{options.model}, float32, {options.tokens} tokens, on {bench.model.device} ({platform.machine()}, "
        f"{torch.get_num_threads()} threads), torch {torch.__version__}, transformers {transformers.__version__}"
    )
    for name in options.cases or cases:
        cases[name](bench)


if __name__ == "__main__":
    main()
