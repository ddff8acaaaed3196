"""Handling a model's forward calls for one request: checking each, and running it through the request loop."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from ..attention.softmax import Scoring
from ..errors import UnsupportedError
from ..interrupts import interruptible
from ..requests.batch import Batch
from ..requests.prefix_lookup import LookupPrompt
from ..requests.runner import Extension, RequestRunner
from .call import ForwardCall
from .fingerprint import Fingerprint
from .hooks import HookWatcher
from .patch import PlainMask, intercept_forward, keep_cache, own_attention, renumber_prompts, replace_attention
from .positions import RequestPositions
from .probe import ModelFacts


class ForwardHandler:
    """Decides which of a call's KV may be reused, chunked and shared, and calls the model once for each chunk."""

    def __init__(self, facts: ModelFacts, fingerprint: Fingerprint, runner: RequestRunner) -> None:
        self._facts, self._fingerprint, self._runner = facts, fingerprint, runner
        self._hooks = HookWatcher(facts.model)
        self.positions = RequestPositions(facts.model) if facts.keeps_rope_deltas else None
        self._looked_up = self._has_held_tokens = False
        self._prompts: list[LookupPrompt] = []  # Those that were looked up, while their blocks are being shared.
        # Whether the model's own attention runs in this call, and so needs each layer's KV as whole tensors.
        self.gathers = False
        runner.cleanup.enter_context(intercept_forward(facts.model))
        if facts.rope_limit is not None:
            runner.cleanup.enter_context(keep_cache(facts.model))
        if self.positions:
            runner.cleanup.enter_context(renumber_prompts(facts.model))

    def look_up(self, call: ForwardCall, max_columns: int, *, model_changed: bool = False) -> None:
        """Begin the request with the longest cached prefix of the call's tokens, up to ``max_columns``."""
        self._looked_up = True
        batch = self._runner.begin(call.rows, call.width)
        if not self._runner.root:
            return
        if obstacle := self._obstacle(call, model_changed):
            self._runner.bypass(call.prompt_tokens(), obstacle)
            return
        assert call.ids is not None
        padding = call.padding()
        ends = call.shareable_until(padding)
        rows = zip(call.ids.tolist(), padding, ends, call.tokens_from(ends), strict=True)
        self._prompts = [LookupPrompt(pad, tuple(ids[pad:end]), rest) for ids, pad, end, rest in rows]
        self._runner.reuse_prefix(self._prompts, max_columns)
        self._has_held_tokens = batch.columns > 0

    def _obstacle(self, call: ForwardCall, model_changed: bool) -> str | None:
        """Why none of the call's tokens can be looked up, if that is so."""
        if model_changed:
            return "the weights or adapters changed after the request began"
        if call.ids is None:
            return "the call has embeddings instead of token ids"
        if call.needs_own_attention:
            return "the call has arguments that its KV may depend on, such as images, token types or a 4-D mask"
        if self._fingerprint.is_unrepeatable():
            return "the model has dropout on, or its adapters are chosen row by row"
        if self._is_private(call):
            return "it is past the length at which the model's RoPE rescales"
        return None

    def _is_private(self, call: ForwardCall) -> bool:
        """Whether the call's KV depends on more than its tokens so far, and so cannot be reused, chunked or shared."""
        limit = self._facts.rope_limit
        return self._fingerprint.is_unrepeatable() or (limit is not None and call.last_position() >= limit)

    @torch.no_grad()
    def handle(self, model: Any, forward: Callable[..., Any], arguments: dict[str, Any], keep_past: bool) -> Any:
        """The result of ``forward(**arguments)``, computed with the engine's cache."""
        facts, runner = self._facts, self._runner
        self._check_model(model)
        call = ForwardCall(arguments, runner.columns(), facts.config)
        private, model_changed = self._is_private(call), not self._fingerprint.is_current()
        if not self._looked_up:
            self.look_up(call, call.skippable(), model_changed=model_changed)
        elif runner.root and self._has_held_tokens and not call.start:
            self._has_held_tokens, self._prompts = False, []
            runner.bypass(call.prompt_tokens(), "it went into a cache that was emptied: open another with cache_for")
        batch = runner.batch
        if batch is None or (not batch.columns and len(batch.rows) != call.rows):
            batch = runner.begin(call.rows, call.width)
        padding = _padding(batch, call)
        shareable_until = [0] * call.rows if private or model_changed else call.shareable_until(padding)
        if call.start and not runner.has_run:
            _check_prefix_fits(batch, call, shareable_until, private or model_changed)
        self.gathers = bool(facts.gather_reason) or call.needs_own_attention or self._fingerprint.is_unrepeatable()

        outputs = []

        def run_chunk(start: int, stop: int) -> list[list[int]]:
            output = self._call_model(forward, call.chunk(start, stop))
            if call.wants_output_of(stop):
                outputs.append(output)
            if not self._hooks.changed_activations:
                return call.shareable_tokens(start, stop, padding, shareable_until)
            if not runner.has_run and start > min(padding):
                raise UnsupportedError(
                    "a hook changes this model's activations, and the reused prefix was computed without "
                    "that: give calls with such a hook a salt of their own"
                )
            if self._prompts:
                runner.withhold(self._prompts, "a forward hook changes the model's activations")
                self._prompts = []
            return [[]] * call.rows

        extension = Extension(
            start=call.start,
            stop=call.stop,
            padding=padding,
            visible=call.mask.to(facts.device) if call.mask is not None and call.has_holes(padding) else None,
            divisible=call.divisible and not private,
            keep_past=keep_past,
        )
        with self.positions.numbering(call) if self.positions else nullcontext():
            runner.extend(extension, run_chunk)
        self._has_held_tokens = True
        return call.join(outputs)

    def _check_model(self, model: Any) -> None:
        self._runner.check_open()
        if model is not self._facts.model:
            raise UnsupportedError("this cache belongs to another model's engine")
        device = self._facts.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            raise UnsupportedError("autocast is not supported: load the model in the dtype that you want")

    def _call_model(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        attention = nullcontext() if self.gathers else replace_attention(self._facts.config, self._attend)
        hooks = self._hooks.watching() if self._runner.root else nullcontext()
        with attention, hooks, interruptible():
            return forward(**arguments)

    def _attend(self, module: Any, query: Any, key: Any, value: Any, mask: Any, /, **options: Any) -> torch.Tensor:
        step = self._runner.step
        if not (step and isinstance(mask, PlainMask) and mask.causal):
            raise UnsupportedError("the model made a mask for this call that is not plainly causal")
        scale, softcap = options.get("scaling"), options.get("softcap")
        if softcap and own_attention(self._facts.config) == "sdpa":
            softcap = None  # transformers' own SDPA attention ignores the cap, and we must give the same answer.
        scoring = Scoring(query.shape[-1] ** -0.5 if scale is None else scale, softcap, options.get("s_aux"))
        expand = module.expand_kv if hasattr(type(module), "expand_kv") else None
        return step.attend(query, key, value, scoring, expand)


def _padding(batch: Batch, call: ForwardCall) -> list[int]:
    """Each row's leading padding. Once a row has tokens, its padding is fixed."""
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


def _check_prefix_fits(batch: Batch, call: ForwardCall, shareable_until: list[int], kv_differs: bool) -> None:
    """The first call after ``cache_for`` must be one that would have computed the same prefix itself."""
    reused = [(row, end) for row, end in zip(batch.rows, shareable_until, strict=True) if row.length]
    if reused and kv_differs:
        raise UnsupportedError(
            "the reused prefix does not fit this call: since cache_for, the weights or adapters have changed, or "
            "the input has grown past the length at which RoPE rescales. Call cache_for again, with the whole input"
        )
    if call.needs_own_attention or call.ids is None:
        return
    mask_differs = any(end < call.start for _, end in reused)
    positions_count_padding = not call.has_positions and any(row.padding for row, _ in reused)
    if mask_differs or positions_count_padding:
        raise UnsupportedError(
            "the reused prefix does not fit this call: give cache_for the same attention_mask, and give the model "
            "position_ids that count from each row's first real token, as generate does"
        )
