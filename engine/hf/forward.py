"""Handling a model's forward calls for one request: checking each, and running it through the request loop."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from ..attention.softmax import Scoring
from ..errors import UnsupportedError
from ..interrupts import interruptible
from ..requests.handle import check_not_cancelled, count_reused
from ..requests.prefix_lookup import LookupPrompt
from ..requests.runner import Extension, RequestRunner
from . import sharing
from .call import ForwardCall
from .fingerprint import Fingerprint
from .hooks import HookWatcher
from .patch import (
    PlainMask,
    intercept_forward,
    keep_cache,
    own_attention,
    renumber_prompts,
    replace_attention,
    uncompiled,
)
from .positions import RequestPositions
from .probe import ModelFacts

logger = logging.getLogger(__name__)


class ForwardHandler:
    """Decides which of a call's KV may be reused, chunked and shared, and calls the model once for each chunk."""

    def __init__(self, facts: ModelFacts, fingerprint: Fingerprint, runner: RequestRunner) -> None:
        self._facts, self._fingerprint, self._runner = facts, fingerprint, runner
        self._hooks = HookWatcher(facts.model)
        self.positions = RequestPositions(facts.model) if facts.keeps_rope_deltas else None
        self.looked_up = self._has_held_tokens = False
        self._prompts: list[LookupPrompt] = []  # Those that were looked up, while their blocks are being shared.
        # Whether the model's own attention runs in this pass, and so needs each layer's KV as whole tensors.
        self.gathers = False
        self.only_token_ids = True  # Whether its calls' ids, masks and positions were all that its KV came from.
        self.outputs_from = 0  # The first column whose logits the caller uses, where that is known from outside.
        warning = "the model is compiled, and the engine's requests run it uncompiled"
        runner.cleanup.enter_context(uncompiled(facts.wrapped, partial(runner.warn_once, logger, warning)))
        runner.cleanup.enter_context(intercept_forward(facts.model))
        if facts.limits.rope_position is not None:
            runner.cleanup.enter_context(keep_cache(facts.model))
        if self.positions:
            runner.cleanup.enter_context(renumber_prompts(facts.model))

    def look_up(self, call: ForwardCall, max_columns: int) -> None:
        """Begin the request with the longest cached prefix of the call's tokens, up to ``max_columns``."""
        self._begin(call)
        self._reuse_prefix(call, max_columns)

    def _begin(self, call: ForwardCall) -> None:
        self.looked_up = True
        self._runner.begin(call.rows, call.width)

    def _reuse_prefix(self, call: ForwardCall, max_columns: int) -> None:
        if not self._runner.root:
            return
        if obstacle := self._obstacle(call):
            self._runner.bypass(call.prompt_tokens(), obstacle)
            count_reused(0)
            return
        assert call.ids is not None
        padding = call.padding()
        ends = sharing.shareable_until(call, padding, self._facts)
        rows = zip(call.ids.tolist(), padding, ends, call.tokens_from(ends), strict=True)
        self._prompts = [LookupPrompt(min(pad, end), tuple(ids[pad:end]), rest) for ids, pad, end, rest in rows]
        self._runner.reuse_prefix(self._prompts, max_columns, sharing.why_sharing_ends(call, ends, self._facts))
        self._has_held_tokens = self._runner.columns() > 0
        assert self._runner.batch
        count_reused(sum(row.length for row in self._runner.batch.rows))

    def _obstacle(self, call: ForwardCall) -> str | None:
        """Why none of the call's tokens can be looked up, if that is so."""
        if not self._fingerprint.is_current():
            return "the weights or adapters changed after the request began"
        if call.ids is None:
            return "the call has embeddings instead of token ids"
        if call.plain_until == call.start:
            return f"the call has {call.unusual}"
        return self.why_private(call)

    def why_private(self, call: ForwardCall) -> str | None:
        """Why the call's KV depends on more than its tokens so far, and so cannot be reused, chunked or shared."""
        return self._fingerprint.why_unrepeatable() or sharing.length_obstacle(call, self._facts)

    @torch.no_grad()
    def handle(self, model: Any, forward: Callable[..., Any], arguments: dict[str, Any], keep_past: bool) -> Any:
        """The result of ``forward(**arguments)``, computed with the engine's cache."""
        runner = self._runner
        self._check_model(model)
        call = ForwardCall(arguments, runner.columns(), self._facts, self.outputs_from)
        self.only_token_ids &= call.ids is not None and not call.unusual
        if not runner.has_run:
            runner.check_fits(call.sequences())
        run = partial(self._run, forward, keep_past)
        if not self.looked_up:
            self._begin(call)
            return self._run_prompts(call, run)
        if runner.root and self._has_held_tokens and not call.start:
            self._has_held_tokens, self._prompts = False, []
            runner.bypass(call.prompt_tokens(), "it went into a cache that was emptied: open another with cache_for")
        if runner.batch is None or (not call.start and len(runner.batch.rows) != call.rows):
            runner.begin(call.rows, call.width)
        return call.join(run(call))

    def _run_prompts(self, call: ForwardCall, run: Callable[[ForwardCall], list[Any]]) -> Any:
        """A request's first call. Rows with the same prompt, such as beams and samples, are computed once."""
        runner = self._runner
        # A hook may treat each row differently, or count on seeing them all.
        if call.rows == 1 or not call.skippable() or call.unusual or self._obstacle(call) or self._hooks.any_hooks():
            self._reuse_prefix(call, call.skippable())
            return call.join(run(call))
        firsts, rows = call.distinct_rows()
        distinct, columns = call.of_rows(firsts), call.skippable()
        runner.select(firsts, keep_room=True)
        padding, layout = distinct.padding(), self._facts.layout
        if runner.root and layout.states and len(set(padding)) > 1 and columns > layout.block_tokens:

            def prefill(row: int) -> None:
                alone = distinct.of_rows([row])
                self._reuse_prefix(alone, columns)
                runner.has_run = False
                run(alone.before(columns))

            runner.prefill_apart(distinct.rows, prefill)
        else:
            self._reuse_prefix(distinct, columns)
        try:
            return call.join(run(distinct), rows)
        finally:
            runner.select(rows)

    def _run(self, forward: Callable[..., Any], keep_past: bool, call: ForwardCall) -> list[Any]:
        """Compute the call's columns that the batch does not have yet. Returns the outputs that the caller wants."""
        facts, runner, batch = self._facts, self._runner, self._runner.batch
        assert batch
        private = bool(self.why_private(call))
        kv_differs = private or not self._fingerprint.is_current()
        padding = sharing.row_padding(batch, call, facts.layout)
        shareable_until = [0] * call.rows if kv_differs else sharing.shareable_until(call, padding, facts)
        if call.start and not runner.has_run:
            sharing.check_prefix_fits(batch, call, shareable_until, kv_differs)
        always_gathers = bool(facts.gather_reason or self._fingerprint.why_unrepeatable())
        outputs = []

        def run_chunk(start: int, stop: int) -> list[list[int]]:
            check_not_cancelled()
            self.gathers = always_gathers or stop > call.plain_until
            output = self._call_model(forward, call.chunk(start, stop))
            if call.wants_output_of(stop):
                outputs.append(output)
            if not self._hooks.changed_activations:
                return sharing.shareable_tokens(call, range(start, stop), padding, shareable_until)
            if not runner.has_run and start > min(padding):
                raise UnsupportedError(
                    "a hook changes this model's activations, and the reused prefix was computed without "
                    "that: give calls with such a hook a salt of their own"
                )
            if self._prompts:
                runner.withhold(self._prompts, "a forward hook changes the model's activations")
                self._prompts = []
            return [[]] * call.rows

        # Recurrent layers ignore the mask in a pass of one column, so no cut may leave a hole in a pass of its own.
        has_holes = call.has_holes(padding)
        whole = private or (has_holes and facts.state)
        extension = Extension(
            start=call.start,
            stop=call.stop,
            padding=padding,
            visible=call.mask.to(facts.device) if call.mask is not None and has_holes else None,
            divisible_until=call.start if whole else call.divisible_until,
            shareable_until=shareable_until,
            keep_past=keep_past,
        )
        with self.positions.numbering(call) if self.positions else nullcontext():
            runner.extend(extension, run_chunk)
        self._has_held_tokens = True
        return outputs

    def _check_model(self, model: Any) -> None:
        self._runner.check_open()
        if model is not self._facts.model:
            raise UnsupportedError("this cache belongs to another model's engine")
        if autocast_is_on(self._facts.device):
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


def autocast_is_on(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
