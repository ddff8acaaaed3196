"""Random histories: no budget is exceeded, the accounts match a recount, logits stay right, and nothing leaks."""

import errno
import functools
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvgauge.engine import BudgetError, CacheEngine, StorageError, UnsupportedError
from kvgauge.engine.blocks.catalog import Catalog
from kvgauge.engine.blocks.page import KVPage
from tests.engine.faults import FaultyDisk, block_files, failing_reads, flip, slow_copier
from tests.engine.support import assert_same, config_for, probe_each_model_once, stock_logits, tiny, tokens, with_cache

PICK = st.integers(0, 1000)
STORIES = [torch.cat([tokens(8), tokens(200, seed)], 1) for seed in (1, 2, 3)]
has_requests = precondition(lambda self: self.requests)


@dataclass
class OpenRequest:
    stack: ExitStack
    cache: object
    ids: torch.Tensor  # what the cache should hold


@functools.cache
def expected_logits(model, rows):
    return stock_logits(model, torch.tensor(rows))


def forbid_changes_outside_the_catalog(patch):
    changing, inside = Catalog.changing, []

    @contextmanager
    def noted(catalog, page):
        with changing(catalog, page):
            inside.append(page)
            try:
                yield
            finally:
                inside.remove(page)

    def guarded(page, name, value):
        assert page in inside or not hasattr(page, name), f"{name} was set outside Catalog.changing"
        object.__setattr__(page, name, value)

    patch.setattr(Catalog, "changing", noted)
    patch.setattr(KVPage, "__setattr__", guarded)


class EngineMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patch, self.folder = pytest.MonkeyPatch(), Path(tempfile.mkdtemp())
        self.disk = FaultyDisk(self.patch)
        forbid_changes_outside_the_catalog(self.patch)
        probe_each_model_once(self.patch)
        self.engine, self.requests, self.saved = None, [], []
        self.faulted = self.restarted = False

    @initialize(
        family=st.sampled_from(["llama", "gemma3", "lfm2", "falcon_h1", "mistral", "gemma4_text", "llama4_text"]),
        device=st.sampled_from([4, 2, 9]),
        host=st.sampled_from([3, 0, 9]),
        disk=st.sampled_from([30, 4, 0]),
        slow=st.booleans(),
        reuse=st.sampled_from([True, True, True, False]),
    )
    def start(self, family, device, host, disk, slow, reuse):
        if slow:
            slow_copier(self.patch, chance=0.3)
        self.model, self.reuse = tiny(family), reuse
        if self.model.config.model_type == "falcon_h1":  # Its checkpoint takes several pages.
            host, disk = 3 * host, 5 * disk
        options = {"disk_queue_capacity": 1, "prefill_chunk_tokens": 12, "disable_radix_cache": not reuse}
        self.config = config_for(self.model, device, host, disk, self.folder, **options)
        self.engine, self.counters = CacheEngine(self.model, self.config), {}

    def attempt(self, action):
        """Running out of room is allowed, and so is a storage error once a fault has been injected."""
        try:
            return action()
        except BudgetError:
            return None
        except StorageError:
            assert self.faulted
            return None

    @precondition(lambda self: len(self.requests) < 2)
    @rule(story=st.sampled_from(STORIES), length=st.sampled_from([21, 32, 9, 1]))
    def open_and_prefill(self, story, length):
        stack = ExitStack()
        cache = self.attempt(lambda: stack.enter_context(self.engine.cache_for(story[:, :length])))
        if cache is not None:
            self.requests.append(request := OpenRequest(stack, cache, story[:, : cache.get_seq_length()]))
            self.extend(request, story[:, cache.get_seq_length() : length])

    @has_requests
    @rule(pick=PICK, count=st.sampled_from([1, 3, 11]), story=st.integers(0, 2))
    def append(self, pick, count, story):
        request = self.requests[pick % len(self.requests)]
        rows, length = request.ids.shape
        self.extend(request, torch.cat([STORIES[(story + row) % 3][:, length : length + count] for row in range(rows)]))

    def extend(self, request, new):
        output = self.attempt(lambda: self.model(new, **with_cache(self.model, request.cache)))
        ids = torch.cat([request.ids, new], 1)
        if output is not None:
            assert request.cache.get_seq_length() == ids.shape[1]
            assert_same(output.logits, expected_logits(self.model, tuple(map(tuple, ids.tolist())))[:, -new.shape[1] :])
        request.ids = ids[:, : request.cache.get_seq_length()]

    @has_requests
    @rule(pick=PICK, count=st.sampled_from([1, 2, 7, 100]))
    def crop(self, pick, count):
        request = self.requests[pick % len(self.requests)]
        try:
            request.cache.crop(-count)
            request.ids = request.ids[:, :-count]
        except UnsupportedError:
            assert self.engine._store.layout.sliding or self.engine._store.layout.states
        assert request.cache.get_seq_length() == request.ids.shape[1]

    @has_requests
    @rule(pick=PICK, order=st.lists(PICK, min_size=1, max_size=3))
    def reorder(self, pick, order):
        request = self.requests[pick % len(self.requests)]
        rows = torch.tensor(order) % len(request.ids)
        request.cache.reorder_cache(rows)
        request.ids = request.ids[rows]

    @has_requests
    @rule(pick=PICK)
    def reset(self, pick):
        request = self.requests[pick % len(self.requests)]
        request.cache.reset()
        request.ids = request.ids[:, :0]

    @has_requests
    @rule(pick=PICK)
    def close(self, pick):
        self.requests.pop(pick % len(self.requests)).stack.close()

    @precondition(lambda self: self.reuse)
    @rule(story=st.sampled_from(STORIES))
    def save(self, story):
        path = self.folder / f"prompt-{len(self.saved)}"
        if self.attempt(lambda: self.engine.save_prompt_cache(path, story[:, :18])):
            self.saved.append(path)
        assert sorted(self.folder.glob("*prompt-*")) == sorted(self.saved)

    @precondition(lambda self: self.saved)
    @rule(pick=PICK)
    def load(self, pick):
        assert self.engine.load_prompt_cache(self.saved[pick % len(self.saved)]).shape == (1, 16)

    @rule(full=st.booleans())
    def fill_or_free_the_disk(self, full):
        self.disk.full, self.faulted = full, self.faulted or full

    @precondition(lambda self: len(self.requests) < 2)
    @rule(story=st.sampled_from(STORIES))
    def prefill_while_reads_fail(self, story):
        self.faulted = True
        with failing_reads(errno.EIO):
            self.open_and_prefill(story, 21)

    @rule(pick=PICK)
    def damage_a_file(self, pick):
        self.engine.flush()
        if files := block_files(self.folder) + sorted(self.folder.glob("prompt-*/shard-*")):
            flip(files[pick % len(files)], -20)
            self.faulted = True

    @precondition(lambda self: self.config.disk_budget)
    @rule()
    def persist(self):
        self.attempt(self.engine.persist)

    @precondition(lambda self: self.config.disk_budget)
    @rule()
    def idle(self):
        persistence = self.engine._context.persistence
        self.attempt(lambda: persistence._use_spare_space(persistence._idle_at))

    @rule()
    def restart(self):
        self.restarted = True
        self.stop()
        self.engine, self.counters = CacheEngine(self.model, self.config), {}

    @invariant()
    def the_accounts_match_a_recount(self):
        store = self.engine._store
        layout = store.layout
        with store.locked():  # so that no finished write is applied halfway through
            pages, report = store.catalog.pages, self.engine.report()
            residency, recount = report.residency, Counter()
            for page in pages:
                size, blocks = layout.content_bytes(page.group, page.tokens), len(layout.groups[page.group].layers)
                for tier in ("device", "host", "disk"):
                    recount[f"{tier}_blocks"] += blocks * (tier in page.addresses)
                recount["current_device_bytes"] += size * page.on_device
                recount["current_disk_bytes"] += size * ("disk" in page.addresses)
                recount["mutable_tail_bytes"] += size * (not page.sealed)
                recount["key_value_blocks"] += blocks * (
                    page.sealed and not (page.dropped or page.group in layout.pieces)
                )
                recount["in_flight_write_blocks"] += blocks * (page.moving_to == "disk")
                recount["in_flight_host_demotion_blocks"] += blocks * (page.moving_to == "host")
                assert page.addresses
            assert all(getattr(residency, name) == count for name, count in recount.items())

            ref_count = Counter(page for r in self.requests for row in r.cache.runner.batch.rows for page in row.held())
            assert ref_count == {page: page.ref_count for page in pages if page.ref_count}
            assert all(page.ref_count or page.key or page.moving_to for page in pages)
            for tier, backend in store.tiers.backends.items():
                addresses = [page.addresses[tier] for page in pages if tier in page.addresses]
                arriving = sum(page.moving_to == tier == "disk" for page in pages)
                assert len(addresses) == len(set(addresses))
                if tier == "disk":
                    there = [page for page in pages if "disk" in (page.stored_in, page.moving_to)]
                    assert backend._used_bytes == sum(backend._formats[page.group].file_bytes for page in there)
                else:
                    assert len(addresses) == backend.slots - backend.free
                assert backend.free >= 0
                if tier == "disk" and not arriving:
                    assert {path.name for path in block_files(self.folder)} <= set(addresses)
        for tier in ("device", "host", "disk"):
            assert getattr(residency, f"peak_{tier}_bytes") <= (getattr(self.config, f"{tier}_budget") or 0)
        assert residency.demand_misses == residency.host_promotions + residency.disk_promotions
        assert report.schedule.active_seqs == sum(len(request.ids) for request in self.requests)
        for name in ("evictions", "failures", "transfer_bytes", "transfer_wait", "cancellations", "block_seals"):
            assert getattr(residency, name) >= self.counters.get(name, 0)
            self.counters[name] = getattr(residency, name)

    @invariant()
    def the_causes_add_up_to_the_misses_and_never_fall(self):
        report = self.engine.report()
        if not self.reuse:
            assert report.misses is None
            return
        missed, cache = report.misses.tokens, report.prefix_cache
        assert report.misses.query_tokens == cache.query_tokens == sum([*missed.values(), *cache.hit_tokens.values()])
        assert all(tokens >= self.counters.get(cause, 0) for cause, tokens in missed.items())
        self.counters |= missed
        assert not missed["cleared"] or self.faulted or self.restarted

    def stop(self):
        while self.requests:
            self.requests.pop().stack.close()
        self.engine.flush()
        self.the_accounts_match_a_recount()
        report = self.engine.report()
        assert (report.schedule.cache_usage, report.residency.protected_recent_blocks) == (0, 0)
        self.engine.close()

    def teardown(self):
        try:
            if self.engine:
                self.stop()
        finally:
            self.patch.undo()
            shutil.rmtree(self.folder)


TestEngineMachine = EngineMachine.TestCase
TestEngineMachine.settings = settings(max_examples=200, stateful_step_count=40)
