"""The request loop: one request from admission, through its prefix lookup and its steps, to the release of its pages.

Nothing here knows transformers. The caller supplies a function that runs the model on a range of columns.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch

from ..attention.step import Step
from ..blocks.store import PageStore
from ..errors import CacheError, UnsupportedError
from ..interrupts import uninterrupted
from ..telemetry.timing import PromptTimer
from .admission import Admission, Reservation
from .batch import Batch
from .prefix_lookup import LookupPrompt, PrefixLookup

# Runs the model on the columns from start to stop, and returns each row's new tokens whose KV may be shared.
RunChunk = Callable[[int, int], Sequence[Sequence[int]]]


@dataclass(frozen=True)
class EngineContext:
    """What all requests of one engine have in common."""

    store: PageStore
    admission: Admission
    lookup: PrefixLookup | None  # None if prefixes are not reused.
    chunk_tokens: int | None  # None if prefill is not chunked.
    open_requests: set["RequestRunner"] = field(default_factory=set)


@dataclass(frozen=True, kw_only=True)
class Extension:
    """The columns that one call of the model adds to a request."""

    start: int
    stop: int
    padding: list[int]  # Each row's leading padding.
    visible: torch.Tensor | None  # [row, column], if the mask hides more than that padding.
    divisible: bool  # Whether the columns may be run in several chunks.
    keep_past: bool  # Whether to keep blocks that leave a sliding window, because the caller may crop.


class RequestRunner:
    """One request's batch, its reservation, and the step that is running.

    ``root`` starts the keys of its blocks; without one, they are private. ``new_tokens`` is how far the request is
    expected to grow past its prompt. What is entered on ``cleanup`` is left when the request closes.
    """

    def __init__(self, context: EngineContext, root: bytes | None, new_tokens: int) -> None:
        self._context, self._store = context, context.store
        self.root, self._new_tokens = root, new_tokens
        self.batch: Batch | None = None
        self.step: Step | None = None
        self.has_run = False  # Whether the model has added columns, beyond those of the lookup.
        self.cleanup = ExitStack()
        self._reservation: Reservation | None = None
        self._timer = PromptTimer(self._store.counters)
        self._step_start = 0
        self._closed = False
        context.open_requests.add(self)

    def check_open(self) -> None:
        self._store.check_open()
        if self._closed:
            raise CacheError("this cache is closed: use it inside its `with engine.cache_for(...)` block")

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._store.locked():
            self.check_open()
            yield

    def columns(self, layer: int = 0) -> int:
        """How many columns a layer holds. During a step, the layers that have not run yet are behind."""
        self.check_open()
        if self.step and layer >= self.step.layers_done:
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

    def reuse_prefix(self, prompts: Sequence[LookupPrompt], max_columns: int) -> None:
        """Fill the empty batch with the longest cached prefix of ``prompts``."""
        assert self.batch and self._context.lookup
        with self._timer.prefilling(), self.locked():
            try:
                self._context.lookup.attach(self.batch, prompts, max_columns)
            except BaseException:
                self.batch.truncate(0)
                raise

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
        chunk_tokens = self._context.chunk_tokens if extension.divisible else None
        while (start := batch.columns) < extension.stop:
            with self.locked():
                stop = extension.stop
                if chunk_tokens:
                    stop = min(stop, start + chunk_tokens, start + batch.room())
                lengths = [row.length for row in batch.rows]
                with self._stepping(batch, lengths, stop - start, extension) as step:
                    shareable = run_chunk(start, stop)
                step.count(phase)
                batch.commit(lengths, shareable)
                if store.layout.sliding and not extension.keep_past:
                    batch.slide()
                store.placement.work_ahead(store.chunk_pages)
            self.has_run = True

    @contextmanager
    def _stepping(self, batch: Batch, lengths: list[int], width: int, extension: Extension) -> Iterator[Step]:
        """Wraps one forward pass. If the pass fails, the batch is left as it was before."""
        self._step_start, layers = batch.columns, len(self._store.layout.windows)
        try:
            batch.extend(width, extension.padding)
            batch.promote()
            self.step = step = Step(self._store, batch.rows, lengths, width, extension.visible)
            try:
                yield step
            finally:
                self.step = None
                step.close()
            if step.layers_done != layers:
                raise UnsupportedError(f"only {step.layers_done} of {layers} layers stored their KV")
        except BaseException:
            batch.truncate(self._step_start)
            raise

    def crop(self, columns: int) -> None:
        """Remove the last ``columns`` columns."""
        with self.locked():
            if self.batch:
                self.batch.truncate(max(0, self.batch.columns - columns))
                self.batch.slide()

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows, in this order."""
        with self.locked():
            if self.batch and self._reservation:
                if not rows:
                    raise UnsupportedError("a cache cannot be left with no sequences: use reset")
                self.batch.select(rows)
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
        self.batch.truncate(0)

    def close(self) -> None:
        """Release the pages. Those that a later prompt can use stay in the store."""
        with self._store.locked(), self.cleanup:
            if self._reservation:
                self.cleanup.callback(self._context.admission.leave, self._reservation)
            self._reservation, self._closed = None, True
            if self in self._context.open_requests:
                self._context.open_requests.remove(self)
                self._release_pages()
                self._store.placement.work_ahead(self._store.chunk_pages)
                # A write reports its own end, but nothing would notice the end of a copy to the host.
                self._store.transfers.finish_all("host")
