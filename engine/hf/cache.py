"""The transformers ``Cache`` of one request."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin

from ..attention.softmax import Scoring
from ..attention.step import Step
from ..blocks.keys import root_key
from ..blocks.store import PageStore
from ..errors import CacheError, UnsupportedError
from ..interrupts import interruptible, uninterrupted
from ..requests.admission import Admission, Reservation
from ..requests.batch import Batch
from ..requests.prefix_lookup import LookupPrompt, PrefixLookup
from .call import ForwardCall
from .fingerprint import Fingerprinter
from .hooks import HookWatcher
from .patch import (
    InterceptingCache,
    PlainMask,
    attending,
    keeping_cache,
    numbering_afresh,
    own_attention,
    watching_forward,
)
from .positions import RequestPositions
from .probe import ModelFacts


@dataclass(frozen=True)
class EngineContext:
    """What all requests of an engine have in common."""

    facts: ModelFacts
    store: PageStore
    admission: Admission
    fingerprinter: Fingerprinter
    lookup: PrefixLookup | None  # None: no reuse
    chunk_tokens: int | None  # None: no chunked prefill
    caches: set["TieredCache"] = field(default_factory=set)


class _Layer(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """A layer's view of the cache, which is how transformers asks for lengths and windows."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, cache: "TieredCache", layer: int, window: int | None) -> None:
        self._cache, self._layer, self.sliding_window = cache, layer, window
        self.is_sliding, self.is_initialized, self.record_past = window is not None, True, False

    def __getattr__(self, name: str) -> Any:
        if name in ("keys", "values"):
            raise UnsupportedError(f"the engine's cache has no {name} tensor: its KV is in blocks, across the tiers")
        raise AttributeError(name)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        pass

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._cache.update(key_states, value_states, self._layer)

    def get_seq_length(self) -> int:
        return self._cache.get_seq_length(self._layer)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.get_seq_length()
        first = max(0, length - self.sliding_window + 1) if self.sliding_window else 0
        return length - first + query_length, first

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True


class TieredCache(InterceptingCache):
    """Sees each forward call's token ids, cuts it into chunks, and keeps its KV in the store."""

    def __init__(self, shared: EngineContext, salt: str, new_tokens: int = 0) -> None:
        """``new_tokens`` is how far the request is expected to grow past its prompt."""
        shared.store.check_open()
        if not isinstance(salt, str):
            raise TypeError(f"salt must be a string, not {type(salt).__name__}")
        self._views = [_Layer(self, layer, window) for layer, window in enumerate(shared.facts.layout.windows)]
        super().__init__(layers=[*self._views])
        self._shared, self._store, self._new_tokens = shared, shared.store, new_tokens
        self.fingerprint = shared.fingerprinter.fingerprint()
        self._root = root_key(self.fingerprint.parts, salt) if shared.lookup else None
        self.batch: Batch | None = None
        self._reservation: Reservation | None = None
        self._step: Step | None = None
        self._step_start, self._gathering = 0, False
        self._looked_up = self._ran = self._closed = False
        self._exit = ExitStack()
        self._hooks = HookWatcher(shared.facts.model)
        self._exit.enter_context(watching_forward(shared.facts.model))
        if shared.facts.rope_limit is not None:
            self._exit.enter_context(keeping_cache(shared.facts.model))
        self._positions = RequestPositions(shared.facts.model) if shared.facts.keeps_rope_deltas else None
        self._prompt_ids: torch.Tensor | None = None
        if self._positions:
            self._exit.enter_context(numbering_afresh(shared.facts.model))
        shared.caches.add(self)

    @property
    def has_images(self) -> bool:
        return self._positions is not None and self._positions.images_before(self.get_seq_length())

    def __deepcopy__(self, memo: Any) -> Any:
        raise UnsupportedError("the engine's cache cannot be copied: open another with cache_for, which shares blocks")

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._store.locked():
            self._check_open()
            yield

    def _check_open(self) -> None:
        self._store.check_open()
        if self._closed:
            raise CacheError("this cache is closed: use it inside its `with engine.cache_for(...)` block")

    def look_up(self, call: ForwardCall, most: int) -> None:
        """Begin with the longest known prefix of the call's tokens, of ``most`` columns at most."""
        self._looked_up, self._prompt_ids = True, call.ids
        batch = self._begin(call)
        if (
            self._shared.lookup
            and call.ids is not None
            and not (call.needs_own_attention or self._must_run_whole(call))
        ):
            padding = call.padding()
            rows = zip(call.ids.tolist(), padding, call.shareable_until(padding), strict=True)
            prompts = [LookupPrompt(pad, tuple(ids[pad:until])) for ids, pad, until in rows]
            with self.locked():
                try:
                    self._shared.lookup.attach(batch, prompts, most)
                except BaseException:
                    batch.truncate(0)
                    raise

    @uninterrupted()
    def _begin(self, call: ForwardCall) -> Batch:
        if self._reservation is None:
            self._reservation = self._shared.admission.enter(call.rows, call.width + self._new_tokens)
        self._shared.admission.resize(self._reservation, call.rows)
        self.batch = Batch(self._store, call.rows, self._root, self._reservation.recent)
        return self.batch

    def _must_run_whole(self, call: ForwardCall) -> bool:
        """Whether this call's KV is its own: neither made from a shared prefix, nor chunked, nor shared afterwards."""
        limit = self._shared.facts.rope_limit
        return self.fingerprint.is_unrepeatable() or (limit is not None and call.last_position() >= limit)

    @torch.no_grad()
    def run(self, model: Any, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        facts = self._shared.facts
        self._check_open()
        if model is not facts.model:
            raise UnsupportedError("this cache belongs to another model's engine")
        if torch.amp.is_autocast_available(facts.device.type) and torch.is_autocast_enabled(facts.device.type):
            raise UnsupportedError("autocast is not supported: load the model in the dtype that you want")
        call = ForwardCall(arguments, self.get_seq_length(), facts.config)
        whole, changed = self._must_run_whole(call), not self.fingerprint.current()
        if not (self._looked_up or changed):
            self.look_up(call, call.skippable())
        batch = self.batch
        if batch is None or (not batch.columns and len(batch.rows) != call.rows):
            batch = self._begin(call)
        padding = self._padding(batch, call)
        until = [0] * call.rows if whole or changed else call.shareable_until(padding)
        if not self._ran and call.start:
            self._check_prefix_fits(batch, call, until, whole or changed)

        if self._positions:
            reused = self._prompt_ids if call.start and not self._ran else None
            self._positions.fill_in(call, None if reused is None else reused[:, : call.start])

        phase = "decode" if self._ran and call.width == 1 else "prefill"
        self._gathering = bool(facts.gather_reason) or call.needs_own_attention or self.fingerprint.is_unrepeatable()
        visible = call.mask.to(facts.device) if call.mask is not None and call.holes(padding) else None
        chunk_tokens = self._shared.chunk_tokens if call.divisible and not whole else None
        outputs = []
        while (start := batch.columns) < call.stop:
            with self.locked():
                stop = min(call.stop, start + min(chunk_tokens, batch.room())) if chunk_tokens else call.stop
                lengths = [row.length for row in batch.rows]
                with self._stepping(batch, stop - start, padding, visible) as step:
                    with self._hooks.watching() if self._root else nullcontext(), interruptible():
                        output = forward(**call.chunk(start, stop))
                    if self._hooks.changed_activations and not self._ran and any(lengths):
                        raise UnsupportedError(
                            "a hook changes this model's activations, and the reused prefix was computed without "
                            "that: give calls with such a hook a salt of their own"
                        )
                step.count(phase)
                ids = (
                    [[]] * call.rows
                    if call.ids is None or self._hooks.changed_activations
                    else call.ids[:, start - call.start : stop - call.start].tolist()
                )
                cuts = zip(ids, padding, until, strict=True)
                batch.commit(lengths, [row[max(0, pad - start) : max(0, end - start)] for row, pad, end in cuts])
                if facts.layout.sliding and not self._recording():
                    batch.slide()
                self._store.placement.work_ahead(self._store.chunk_pages)
            self._ran = True
            if call.wants_output_of(stop):
                outputs.append(output)
        return call.join(outputs)

    def _recording(self) -> bool:
        return any(view.record_past for view in self._views)

    def _padding(self, batch: Batch, call: ForwardCall) -> list[int]:
        if len(batch.rows) != call.rows:
            raise UnsupportedError(
                f"the cache holds {len(batch.rows)} sequences and the call has {call.rows}: "
                "repeat them with batch_repeat_interleave, or use engine.generate"
            )
        if call.needs_own_attention:
            return [row.padding for row in batch.rows]
        masked = call.padding()
        if any(pad < row.padding for pad, row in zip(masked, batch.rows, strict=True)):
            raise UnsupportedError("attention_mask shows tokens that were padding before: pass the same mask, extended")
        return [row.padding if row.length else pad for pad, row in zip(masked, batch.rows, strict=True)]

    @staticmethod
    def _check_prefix_fits(batch: Batch, call: ForwardCall, until: list[int], other_model: bool) -> None:
        """The first call after ``cache_for`` must be one that would have computed the same prefix."""
        reused = [(row, end) for row, end in zip(batch.rows, until, strict=True) if row.length]
        if reused and other_model:
            raise UnsupportedError(
                "the reused prefix does not fit this call: since cache_for, the weights or adapters have changed, or "
                "the input has grown past the length at which RoPE rescales. Call cache_for again, with the whole input"
            )
        plain_call = not call.needs_own_attention and call.ids is not None
        if plain_call and any(end < call.start or (row.padding and not call.has_positions) for row, end in reused):
            raise UnsupportedError(
                "the reused prefix does not fit this call: give cache_for the same attention_mask, and give the model "
                "position_ids that count from each row's first real token, as generate does"
            )

    @contextmanager
    def _stepping(self, batch: Batch, width: int, padding: list[int], visible: torch.Tensor | None) -> Iterator[Step]:
        """Around one forward pass. If that fails, the cache is as it was before."""
        self._step_start, lengths = batch.columns, [row.length for row in batch.rows]
        try:
            batch.extend(width, padding)
            batch.promote()
            self._step = step = Step(batch, lengths, width, visible)
            try:
                with nullcontext() if self._gathering else attending(self._shared.facts.config, self._attend):
                    yield step
            finally:
                self._step = None
                step.close()
            if step.layers_done != len(self._views):
                raise UnsupportedError(f"only {step.layers_done} of {len(self._views)} layers stored their KV")
        except BaseException:
            batch.truncate(self._step_start)
            raise

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if self._step is None:
            self._check_open()
            raise UnsupportedError("pass this cache to the model that the engine was given, not to a part of it")
        self._step.store(layer_idx, key_states, value_states)
        return self._step.gather(key_states, value_states) if self._gathering else (key_states, value_states)

    def _attend(self, module: Any, query: Any, key: Any, value: Any, mask: Any, /, **options: Any) -> torch.Tensor:
        facts = self._shared.facts
        if not (self._step and isinstance(mask, PlainMask) and mask.causal):
            raise UnsupportedError("the model made a mask for this call that is not plainly causal")
        scale, softcap = options.get("scaling"), options.get("softcap")
        if softcap and own_attention(facts.config) == "sdpa":
            softcap = None  # as the releases of transformers that allow this pairing do
        scoring = Scoring(query.shape[-1] ** -0.5 if scale is None else scale, softcap, options.get("s_aux"))
        return self._step.attend(
            query, key, value, scoring, getattr(type(module), "expand_kv", None) and module.expand_kv
        )

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self._check_open()
        if self._step and layer_idx >= self._step.layers_done:
            return self._step_start
        return self.batch.columns if self.batch else 0

    @property
    def batch_size(self) -> int:
        return len(self.batch.rows) if self.batch else -1

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last ``-tokens_to_remove`` tokens."""
        if tokens_to_remove > 0:
            raise UnsupportedError(f"crop takes the number of tokens to remove, negated: not {tokens_to_remove}")
        with self.locked():
            if self.batch:
                self.batch.truncate(max(0, self.batch.columns + int(tokens_to_remove)))
                self.batch.slide()

    def reset(self) -> None:
        with self.locked():
            self._empty()
            self._ran = False

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select([row for row in range(self.batch_size) for _ in range(repeats)])

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.batch:
            self._select(torch.arange(self.batch_size)[torch.as_tensor(indices, device="cpu")].tolist())

    def _select(self, rows: Sequence[int]) -> None:
        with self.locked():
            if self.batch and self._reservation:
                if not rows:
                    raise UnsupportedError("a cache cannot be left with no sequences: use reset")
                self.batch.select(rows)
                self._shared.admission.resize(self._reservation, len(rows))

    def _empty(self) -> None:
        if self.batch:
            if self._shared.lookup and self._shared.lookup.forecast:
                for row in self.batch.rows:
                    self._shared.lookup.forecast.used(row.keys)
            self.batch.truncate(0)

    def close(self) -> None:
        """Give up the pages. Those that a later prompt can use stay in the store."""
        with self._store.locked(), self._exit:
            if reservation := self._reservation:
                self._exit.callback(self._shared.admission.leave, reservation)
            self._reservation, self._closed = None, True
            if self in self._shared.caches:
                self._shared.caches.remove(self)
                self._empty()
                self._store.placement.work_ahead(self._store.chunk_pages)
                # No thread watches for the end of a copy, as one does for a write.
                self._store.transfers.finish_all("host")
