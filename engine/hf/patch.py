"""The engine's temporary patches to a model. Each is undone as soon as no request needs it."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any, Protocol

import torch
from transformers import AttentionInterface, AttentionMaskInterface, Cache
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

CACHE_ARGUMENTS = ("cache", "past_key_values")  # The keyword since transformers 5.27, and the earlier one.


def cache_keyword(model: Any) -> str:
    """The keyword under which a model takes its cache; empty if it takes none."""
    arguments = inspect.signature(model.forward).parameters
    return next((name for name in CACHE_ARGUMENTS if name in arguments), "")


@dataclass(frozen=True)
class PlainMask:
    """A stand-in for a mask tensor, which would grow with the context. ``causal`` is false for any other pattern."""

    window: int | None
    causal: bool

    def __getitem__(self, index: Any) -> "PlainMask":
        """Gemma 4 keeps the rows of the last queries for the layers that borrow KV. Any other cut is a new pattern."""
        everything = slice(None)
        if index != (everything, everything, slice(index[2].start, None), everything):
            raise TypeError("a plain mask can only be cut to its last queries")
        return self


class Attend(Protocol):
    """A replacement for a model's attention function."""

    def __call__(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, /, **options: Any
    ) -> torch.Tensor: ...


class InterceptingCache(Cache):
    """A cache that takes over each forward call that it is passed to."""

    def rope_deltas(self) -> torch.Tensor | None:
        """The position offset that this request's own images have left, if it has any."""
        raise NotImplementedError

    def run(self, model: Any, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        raise NotImplementedError

    def reset(self) -> None:
        raise NotImplementedError


_attend: ContextVar[Attend | None] = ContextVar("kvgauge_attend", default=None)
_Route = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_routes: list[tuple[Any, _Route]] = []
_lock = threading.RLock()
_active: dict[tuple[str, int], tuple[int, Callable[[], None]]] = {}


@contextmanager
def _applied(kind: str, target: object, apply: Callable[[Any], Callable[[], None]]) -> Iterator[None]:
    """Apply a change for its first user and undo it after its last, whichever engines and threads they are in."""
    key = kind, id(target)
    with _lock:
        users, undo = _active.get(key) or (0, apply(target))
        _active[key] = users + 1, undo
    try:
        yield
    finally:
        with _lock:
            users, undo = _active.pop(key)
            if users > 1:
                _active[key] = users - 1, undo
            else:
                undo()


@contextmanager
def intercept_forward(model: Any) -> Iterator[None]:
    """Hand the model's forward calls to the ``InterceptingCache`` among their arguments. Other calls pass through."""
    with _applied("forward", model, _wrap_forward):
        yield


def _wrap_forward(model: Any) -> Callable[[], None]:
    names = list(inspect.signature(model.forward).parameters)

    def forward(self: Any, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, InterceptingCache):
                return value.run(self, inner, dict(zip(names, args, strict=False)) | kwargs)
        return inner(*args, **kwargs)

    undo = _wrap(model, "forward", forward)
    # A compiled wrapper that the engine was not given must not trace it either.
    reason = "kvgauge's cache cannot be compiled: give the engine the compiled model, or drop fullgraph=True"
    model.forward = MethodType(torch.compiler.disable(model.forward.__func__, reason=reason), model)  # type: ignore[no-untyped-call]
    return undo


@contextmanager
def reroute_generate(model: Any, route: _Route) -> Iterator[None]:
    """Hand the model's calls of ``generate`` to ``route``. If there are several routes, the latest one gets them."""
    entry = model, route
    with _applied("generate", model, lambda model: _wrap(model, "generate", _generate)):
        _routes.append(entry)
        try:
            yield
        finally:
            _routes.remove(entry)


def _generate(model: Any, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
    route = next((route for routed, route in _routes[::-1] if routed is model), None)
    return route(inner, args, kwargs) if route else inner(*args, **kwargs)


@contextmanager
def uncompiled(wrapped: Any, if_compiled: Callable[[], None] = lambda: None) -> Iterator[None]:
    """If any part of the model is compiled, turn ``torch.compile`` off. A graph cannot hold the engine's bookkeeping.

    Enter this before ``intercept_forward``, whose wrapper hides a compiled ``forward``.
    """

    def for_model(wrapped: Any) -> Callable[[], None]:
        stack = ExitStack()
        if any(map(_is_compiled, wrapped.modules())):
            if_compiled()
            stack.enter_context(_applied("compiler", torch.compiler, force_eager))
        return stack.close

    def force_eager(_: Any) -> Callable[[], None]:
        stack = ExitStack()
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        return stack.close

    with _applied("compiled", wrapped, for_model):
        yield


def _is_compiled(module: Any) -> bool:
    forward = vars(module).get("forward")
    compiled = hasattr(forward, "_torchdynamo_orig_callable") and not getattr(forward, "_torchdynamo_disable", False)
    return compiled or module._compiled_call_impl is not None


@contextmanager
def keep_cache(model: Any) -> Iterator[None]:
    """Keep our cache in use where RoPE rescales. Phi-3's ``generate`` would swap it for a stock one; we empty it."""
    with _applied("inputs", model, lambda model: _wrap(model, "prepare_inputs_for_generation", _prepare_inputs)):
        yield


def _prepare_inputs(_: Any, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
    inputs = inner(*args, **kwargs)
    for keyword in CACHE_ARGUMENTS:
        if isinstance(cache := kwargs.get(keyword), InterceptingCache) and inputs.get(keyword) is None:
            cache.reset()
            inputs[keyword] = cache
    return inputs


def rope_delta_holders(model: Any) -> list[Any]:
    """The modules that keep a position offset from one call to the next. See ``positions.py``."""
    return [module for module in model.modules() if "rope_deltas" in vars(module)]


@contextmanager
def renumber_prompts(model: Any) -> Iterator[None]:
    """Make ``generate`` number a prompt with its own request's position offset, not with the last request's."""
    name = "_prepare_position_ids_for_generation"
    with _applied("positions", model, lambda model: _wrap(model, name, _prepare_positions)):
        yield


def _prepare_positions(model: Any, inner: Any, /, inputs: torch.Tensor, arguments: dict[str, Any]) -> Any:
    for cache in arguments.values():
        if isinstance(cache, InterceptingCache):
            for module in rope_delta_holders(model):
                module.rope_deltas = cache.rope_deltas()
    return inner(inputs, arguments)


def _wrap(model: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Send a method's calls to ``around``, with the model and the method before their arguments."""
    replaced = vars(model).get(name)  # accelerate may have put its own wrapper there.

    @functools.wraps(getattr(type(model), name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A copy of a wrapped model gets the wrapper too, and must reach its own method through it.
        inner = replaced if replaced and self is model else MethodType(getattr(type(self), name), self)
        return around(self, inner, *args, **kwargs)

    setattr(model, name, MethodType(method, model))
    return lambda: setattr(model, name, replaced) if replaced else delattr(model, name)


@contextmanager
def replace_attention(config: Any, attend: Attend) -> Iterator[None]:
    """Send this thread's attention to ``attend``. Other threads that use the model meanwhile get their usual one."""
    token = _attend.set(attend)
    try:
        with _applied("attention", config, _switch_attention):
            yield
    finally:
        _attend.reset(token)


def own_attention(config: Any) -> str:
    """The attention implementation that the user chose for the model."""
    return str(config._attn_implementation or "eager").removeprefix("kvgauge_")


def _switch_attention(config: Any) -> Callable[[], None]:
    before = config._attn_implementation
    # The public setter would reach into a vision tower's config too.
    config._attn_implementation_internal = _register(own_attention(config))
    return lambda: setattr(config, "_attn_implementation_internal", before)


@functools.cache
def _register(usual: str) -> str:
    def attention(
        module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **options: Any
    ) -> Any:
        if attend := _attend.get():
            return attend(module, query, key, value, attention_mask, *args, **options), None
        eager = getattr(sys.modules[inspect.unwrap(type(module).forward).__module__], "eager_attention_forward", None)
        return ALL_ATTENTION_FUNCTIONS.get(usual, eager)(module, query, key, value, attention_mask, *args, **options)

    def mask(**options: Any) -> Any:
        if _attend.get():
            return PlainMask(options.get("local_size"), options.get("allow_is_causal_skip", False))
        return ALL_MASK_ATTENTION_FUNCTIONS[usual](**options) if usual in ALL_MASK_ATTENTION_FUNCTIONS else None

    name = f"kvgauge_{usual}"
    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, mask)
    return name
