"""Running a model's ``generate`` on the engine's cache, and sending the model's own calls of it there."""

from collections.abc import Callable
from contextlib import closing
from contextvars import ContextVar
from typing import Any

import torch

from ..errors import UnsupportedError
from ..requests.runner import EngineContext
from .cache import TieredCache
from .call import ForwardCall
from .forward import autocast_is_on
from .patch import CACHE_ARGUMENTS
from .probe import ModelFacts

# generate must not chunk the prompt: the engine does that itself, after it has looked all of it up.
_SETTINGS = {"use_cache": True, "cache_implementation": None, "prefill_chunk_size": None}
_running: ContextVar[Any] = ContextVar("kvgauge_generating", default=None)  # The model whose generate is running.


class GenerateCalls:
    """One engine's calls of ``generate``. ``new_cache`` takes a salt and how many tokens a request may add."""

    def __init__(self, facts: ModelFacts, context: EngineContext, new_cache: Callable[[str, int], TieredCache]) -> None:
        self._facts, self._context, self._new_cache = facts, context, new_cache

    def run(self, generate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], salt: str) -> Any:
        if clash := _clashing_argument(kwargs):
            raise UnsupportedError(f"the engine brings its own cache: drop {clash}")
        settings = _given_settings(args, kwargs) or self._facts.model.generation_config
        limits = (kwargs.get("max_new_tokens"), kwargs.get("max_length"), settings.max_new_tokens, settings.max_length)
        kwargs = {name: value for name, value in kwargs.items() if name not in CACHE_ARGUMENTS} | {
            name: value
            for name, value in _SETTINGS.items()
            if name in kwargs or getattr(settings, name) not in (None, value)
        }
        token = _running.set(self._facts.model)
        try:
            with closing(self._new_cache(salt, next(filter(None, limits), 0))) as cache:
                # Without logits_to_keep, generate asks for the logits of the whole prompt, and uses the last.
                ids = _prompt_ids(args, kwargs)
                if ids is not None and not kwargs.get("custom_generate") and "logits_to_keep" not in kwargs:
                    cache.handler.outputs_from = ids.shape[-1] - 1
                output = generate(*args, **kwargs, **{self._facts.cache_argument: cache})
        finally:
            _running.reset(token)
        if cache.handler.only_token_ids and isinstance(sequences := getattr(output, "sequences", None), torch.Tensor):
            cache.conversation = sequences[:, :-1]
        if not cache.handler.looked_up:
            self._count_bypass(args, kwargs, "this way of generating did not use the cache that it was given")
        return output

    def route(self, generate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], salt: str) -> Any:
        """A call of an attached model. One that the engine would refuse runs as it always did, and is counted."""
        ours = {name: cache for name, cache in kwargs.items() if isinstance(cache, TieredCache)}
        if _running.get() is self._facts.model or not all(cache.runner.closed for cache in ours.values()):
            return generate(*args, **kwargs)
        for cache in ours.values():
            _check_continues(cache, _prompt_ids(args, kwargs))
        kwargs = {name: value for name, value in kwargs.items() if name not in ours}
        if clash := _clashing_argument(kwargs):
            self._count_bypass(args, kwargs, f"the call sets {clash} itself")
        elif getattr(_given_settings(args, kwargs), "is_assistant", False):
            self._count_bypass(args, kwargs, "the model is another's assistant, which keeps its cache between calls")
        elif autocast_is_on(self._facts.device):
            self._count_bypass(args, kwargs, "autocast is on")
        else:
            return self.run(generate, args, kwargs, salt)
        return generate(*args, **kwargs)

    def _count_bypass(self, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> None:
        prompt = {name: kwargs.get(name) for name in ("inputs_embeds", "attention_mask")}
        prompt["input_ids"] = _prompt_ids(args, kwargs)
        if self._context.lookup and not (prompt["input_ids"] is prompt["inputs_embeds"] is None):
            with self._context.store.locked():
                self._context.lookup.bypass(ForwardCall(prompt, 0, self._facts).prompt_tokens(), reason)


def _check_continues(closed: TieredCache, ids: torch.Tensor | None) -> None:
    """The cache in an earlier result is closed. A lookup can take its place only if the call has all that it held."""
    held = closed.conversation
    if held is None or ids is None or not torch.equal(ids[:, : held.shape[1]].to(held), held):
        raise UnsupportedError(
            "the cache in an earlier result is closed, and this call does not repeat all that it held: pass the whole "
            "conversation, with its images, and no cache. The engine finds what it can reuse"
        )


def _given_settings(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("generation_config")


def _prompt_ids(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    ids = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
    return ids if isinstance(ids, torch.Tensor) else None


def _clashing_argument(kwargs: dict[str, Any]) -> str | None:
    """The argument with which a caller has chosen another cache, or none at all."""
    clashes = {name: kwargs.get(name) is not None for name in CACHE_ARGUMENTS} | {
        "cache_implementation": kwargs.get("cache_implementation") not in (None, "dynamic"),
        "use_cache": kwargs.get("use_cache") is False,
    }
    return next((name for name, clash in clashes.items() if clash), None)
