"""The request loop: one request from admission, through its prefix lookup and its steps, to the release of its pages.

Nothing here knows transformers. The caller supplies a function that runs the model on a range of columns.
"""

import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import takewhile

import torch

from ..attention.step import Step
from ..blocks.persistence import Persistence
from ..blocks.store import PageStore
from ..errors import CacheError, UnsupportedError
from ..interrupts import uninterrupted
from ..telemetry.timing import PromptTimer
from .admission import Admission, Reservation
from .batch import Batch
from .checkpoints import LiveState, next_checkpoint, take_checkpoints
from .prefix_lookup import LookupPrompt, PrefixLookup
from .remote_prefix import RemotePrefixes

# Runs the model on the columns from start to stop, and returns each row's new tokens whose KV may be shared.
RunChunk = Callable[[int, int], Sequence[Sequence[int]]]


@dataclass(frozen=True)
class EngineContext:
    """What all requests of one engine have in common."""

    store: PageStore
    admission: Admission
    persistence: Persistence
    lookup: PrefixLookup | None  # None if prefixes are not reused.
    chunk_tokens: int | None  # None if prefill is not chunked.
    remote: RemotePrefixes | None  # None without a remote tier.
    open_requests: set["RequestRunner"] = field(default_factory=set)


@dataclass(frozen=True, kw_only=True)
class Extension:
    """The columns that one call of the model adds to a request."""

    start: int
    stop: int
    padding: list[int]  # Each row's leading padding.
    visible: torch.Tensor | None  # [row, column], if the mask hides more than that padding.
    divisible_until: int  # The columns before this one may be run in several chunks. The rest are run together.
    shareable_until: list[int]  # For each row, the first column whose KV depends on more than token ids.
    keep_past: bool  # Whether to keep blocks that leave a sliding window, because the caller may crop.


class RequestRunner:
    """One request's batch, its reservation, and the step that is running.

    ``root`` starts the keys of its blocks; without one, they are private. ``new_tokens`` is how far the request is
    expected to grow past its prompt. ``state`` is its recurrent state, if the model has any. What is entered on
    ``cleanup`` is left when the request closes.
    """

    def __init__(self, context: EngineContext, root: bytes | None, new_tokens: int, state: LiveState | None) -> None:
        self._context, self._store = context, context.store
        self.root, self._new_tokens, self._state = root, new_tokens, state
        self.batch: Batch | None = None
        self.step: Step | None = None
        self.has_run = False  # Whether the model has added columns, beyond those of the lookup.
        self.cleanup = ExitStack()
        self._reservation: Reservation | None = None
        self._timer = PromptTimer(self._store.counters)
        self._step_start = 0
        self.closed = False
        context.open_requests.add(self)

    def warn_once(self, log: logging.Logger, message: str) -> None:
        self._store.warn_once(log, message)

    def check_open(self) -> None:
        self._store.check_open()
        if self.closed:
            raise CacheError(
                "this cache is closed: one from generate ends with that call, and one from cache_for with its block"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._store.locked():
            self.check_open()
            yield

    def columns(self, layer: int = 0) -> int:
        """How many columns a layer holds. During a step, the layers that have not run yet are behind."""
        self.check_open()
        if self.step and self.step.is_behind(layer):
            return self._step_start
        return self.batch.columns if self.batch else 0

    @uninterrupted()
    def begin(self, rows: int, width: int) -> Batch:
        """Start with an empty batch. The first time, this waits until the request is admitted."""
        admission = self._context.admission
        self._timer.begin(rows, width)
        if self._reservation is None:
            with self._timer.waiting():
                self._reservation = admission.enter(rows, width + self._new_tokens)
        admission.resize(self._reservation, rows)
        self.batch = Batch(self._store, rows, self.root, self._reservation.recent)
        return self.batch

    def reuse_prefix(self, prompts: Sequence[LookupPrompt], max_columns: int, why_rest: str) -> None:
        """Fill the empty batch with the longest cached prefix of ``prompts``. ``why_rest`` explains their ``rest``."""
        lookup, remote = self._context.lookup, self._context.remote
        assert self.batch and self.root and lookup
        chains = lookup.chains(self.root, prompts)
        fetching = remote.fetching(chains, max_columns) if remote else nullcontext(())
        with self._timer.prefilling(), fetching as fetched, self.locked():
            try:
                lookup.attach(self.batch, prompts, chains, max_columns, self._state, fetched)
            except BaseException:
                self._empty(self.batch)
                raise
            if any(prompt.rest for prompt in prompts):
                lookup.explain_bypass(why_rest)

    def _empty(self, batch: Batch) -> None:
        batch.truncate(0)
        if self._state:
            self._state.reset()

    def check_fits(self, rows: Sequence[tuple[int, ...]]) -> None:
        """Raise at once if all tiers together cannot hold sequences of these tokens."""
        layout, pages = self._store.layout, 0
        ordered = sorted(rows)
        for before, tokens in zip([(), *ordered], ordered, strict=False):
            shared = sum(takewhile(bool, map(operator.eq, before, tokens))) // layout.block_tokens
            for group in range(len(layout.paged)):
                needed = layout.needed(group, len(tokens))
                pages += len(range(max(shared, needed.start), needed.stop))
        self._store.check_room(pages)

    def bypass(self, tokens: int, reason: str) -> None:
        """Count prompt tokens that cannot be looked up. ``reason`` is for the log."""
        assert self._context.lookup
        with self.locked():
            self._context.lookup.bypass(tokens, reason)

    def withhold(self, prompts: Sequence[LookupPrompt], reason: str) -> None:
        """During a step, note that the blocks of these prompts will not be shared after all."""
        assert self.root and self._context.lookup
        self._context.lookup.withhold(self.root, prompts, reason)

    def extend(self, extension: Extension, run_chunk: RunChunk) -> None:
        """Run the columns that the batch does not have yet, in chunks that fit. Other requests run between chunks."""
        batch = self.batch
        assert batch
        known = sum(row.length for row in batch.rows)
        with self._timer.prefilling():
            self._run_chunks(batch, extension, run_chunk)
        self._timer.computed(sum(row.length for row in batch.rows) - known, batch.columns)

    def _run_chunks(self, batch: Batch, extension: Extension, run_chunk: RunChunk) -> None:
        store = self._store
        phase = "decode" if self.has_run and extension.stop - extension.start == 1 else "prefill"
        while (start := batch.columns) < extension.stop:
            with self.locked():
                stop = self._chunk_end(batch, extension)
                lengths = [row.length for row in batch.rows]
                with self._stepping(batch, lengths, stop - start, extension) as step:
                    shareable = run_chunk(start, stop)
                step.count(phase)
                batch.commit(lengths, shareable)
                if store.layout.sliding and not extension.keep_past:
                    batch.slide()
                if self._state:
                    take_checkpoints(batch, self._state)
                if remote := self._context.remote:
                    for row, length in zip(batch.rows, lengths, strict=True):
                        remote.offer(row, length // store.layout.block_tokens)
                store.placement.work_ahead(store.chunk_pages)
                self._context.persistence.postpone()
            self.has_run = True

    def _chunk_end(self, batch: Batch, extension: Extension) -> int:
        start, stop = batch.columns, extension.divisible_until
        if start >= stop:
            return extension.stop
        if chunk_tokens := self._context.chunk_tokens:
            stop = min(stop, start + chunk_tokens, start + batch.room())
        if not self._state:
            return stop
        stop = min(stop, next_checkpoint(batch, extension.padding, extension.shareable_until) or stop)
        # Recurrent layers take a pass of one column for decoding, and then let padding into their state.
        if stop == start + 1 and start < max(extension.padding):
            stop += 1
        if stop == extension.stop - 1 and stop < max(extension.padding):
            stop += 1
        return min(stop, extension.stop)

    @contextmanager
    def _stepping(self, batch: Batch, lengths: list[int], width: int, extension: Extension) -> Iterator[Step]:
        """Wraps one forward pass. If the pass fails, the batch is left as it was before."""
        self._step_start = batch.columns
        try:
            batch.extend(width, extension.padding)
            batch.promote()
            self.step = step = Step(self._store, batch.rows, lengths, width, extension.visible)
            with self._store.tiers.copier.selected(), self._state.stepping(width) if self._state else nullcontext():
                try:
                    yield step
                finally:
                    self.step = None
                    step.close()
                if step.unstored:
                    raise UnsupportedError(f"layer {step.unstored[0]} and those after it did not store their KV")
        except BaseException:
            batch.truncate(self._step_start)
            raise

    def prefill_apart(self, rows: int, prefill: Callable[[int], None]) -> None:
        """Fill the empty batch with ``rows`` rows. ``prefill`` brings each, in a batch of its own, to the same column.

        Recurrent state resumes only at a row's own checkpoints, and those of different rows seldom share a column.
        """
        whole, state = self.batch, self._state
        assert whole and state and self._reservation
        parts, states = [], []
        try:
            for row in range(rows):
                parts.append(Batch(self._store, 1, self.root, self._reservation.recent))
                self.batch = parts[-1]
                prefill(row)
                states.append(state.pack(0))
                state.reset()
            with self.locked():
                whole.join(parts)
                state.unpack(states)
        except BaseException:
            with self._store.locked():
                for part in parts:
                    self._empty(part)
            raise
        finally:
            self.batch = whole

    def crop(self, columns: int) -> None:
        """Remove the last ``columns`` columns."""
        with self.locked():
            if not self.batch:
                return
            if columns >= self.batch.columns:
                self._empty(self.batch)
                return
            if self._state:
                self._state.check_crop(columns)
            self.batch.truncate(self.batch.columns - columns)
            self.batch.slide()
            if self._state:
                self._state.crop(columns)

    def select(self, rows: Sequence[int], *, keep_room: bool = False) -> None:
        """Keep these rows, in this order. ``keep_room`` leaves the reservation as it is, for rows that will return."""
        with self.locked():
            if self.batch and self._reservation:
                if not rows:
                    raise UnsupportedError("a cache cannot be left with no sequences: use reset")
                self.batch.select(rows)
                if self._state:
                    self._state.select(rows)
                if not keep_room:
                    self._context.admission.resize(self._reservation, len(rows))

    def reset(self) -> None:
        with self.locked():
            self._release_pages()
            self.has_run = False

    def _release_pages(self) -> None:
        if self.batch is None:
            return
        if self._context.lookup and (forecast := self._context.lookup.forecast):
            for row in self.batch.rows:
                forecast.used(row.keys)
        if remote := self._context.remote:
            for row in self.batch.rows:
                remote.offer(row, ending=True)
        self._empty(self.batch)

    def close(self) -> None:
        """Release the pages. Those that a later prompt can use stay in the store."""
        with self._store.locked(), self.cleanup:
            if self._reservation:
                self.cleanup.callback(self._context.admission.leave, self._reservation)
            self._reservation, self.closed = None, True
            if self in self._context.open_requests:
                self._context.open_requests.remove(self)
                self._release_pages()
                self._store.placement.work_ahead(self._store.chunk_pages)
                # A write reports its own end, but nothing would notice the end of a copy to the host.
                self._store.transfers.finish_all("host")
                self._context.persistence.postpone()
