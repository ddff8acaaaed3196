"""Finding out whether and how the engine can run a model, from its config and from forward passes of a few tokens."""

import inspect
import logging
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from ...errors import UnsupportedError
from ...layout.groups import Layout
from ..patch import cache_keyword, rope_delta_holders, uncompiled
from .attention import ATTENTION_KINDS, probe_attention
from .limits import Limits, limits_of
from .passes import ignores_zero_token_types
from .recurrent import STATE_KINDS, StateFacts, probe_state

logger = logging.getLogger(__name__)

OLDEST_TRANSFORMERS, NEWEST_TRANSFORMERS = (5, 20), (5, 27)
_NO_CACHE = {"dummy", "mlp", "moe"}
_SPARSE = {"indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention"}


@dataclass(frozen=True)
class ModelFacts:
    """What the probe found. ``model`` is the transformers model, without any wrapper from peft or torch.compile."""

    model: Any
    wrapped: Any  # The model as the user gave it.
    config: Any  # The config of its text decoder.
    layout: Layout
    device: torch.device
    cache_argument: str
    arguments: frozenset[str]
    gather_reason: str | None  # Why its attention cannot be replaced, if it cannot.
    limits: Limits
    state: StateFacts | None
    keeps_rope_deltas: bool  # Whether it keeps a position offset between calls.
    zero_types_are_text: bool  # Whether token_type_ids of 0 are the same as none.


def probe_model(wrapped: Any, block_tokens: int) -> ModelFacts:
    """Raises ``UnsupportedError``, naming the model and the reason, if the engine cannot hold its cache."""
    _check_transformers()
    model = unwrap(wrapped)
    try:
        with uncompiled(wrapped):
            return _probe_model(wrapped, model, block_tokens)
    except UnsupportedError as reason:
        raise UnsupportedError(f"{type(model).__name__} is not supported: {reason}") from None


def _check_transformers() -> None:
    found = tuple(map(int, transformers.__version__.split(".")[:2]))
    oldest, newest = (".".join(map(str, version)) for version in (OLDEST_TRANSFORMERS, NEWEST_TRANSFORMERS))
    problem = f"the engine supports transformers {oldest} to {newest}, and {transformers.__version__} is installed"
    if found < OLDEST_TRANSFORMERS:
        raise UnsupportedError(f"{problem}: run pip install 'transformers=={newest}.*'")
    if found > NEWEST_TRANSFORMERS:
        logger.warning("%s. Check your model with kvgauge verify", problem)


def unwrap(wrapped: Any) -> Any:
    """The transformers model inside any wrapper from peft or torch.compile."""
    for module in wrapped.modules() if isinstance(wrapped, torch.nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise UnsupportedError(f"{type(wrapped).__name__} is not supported: the engine needs a transformers model")


def _probe_model(wrapped: Any, model: Any, block_tokens: int) -> ModelFacts:
    config = model.config.get_text_config(decoder=True)
    _check_model(wrapped, model, config)
    kinds, options = get_layer_types_and_kwargs(config)
    _check_kinds(model, kinds)
    attention = probe_attention(model, config, kinds, [layer.get("sliding_window") for layer in options])
    state = probe_state(model, attention.device) if STATE_KINDS.intersection(kinds) else None
    specs = state.specs if state else {}
    layers = tuple(spec._replace(state=specs.get(layer)) for layer, spec in enumerate(attention.layers))
    if not any(spec.attention or spec.state for spec in layers):
        raise UnsupportedError("it stores nothing in the cache that it is given")
    arguments = frozenset(inspect.signature(model.forward).parameters)
    return ModelFacts(
        model=model,
        wrapped=wrapped,
        config=config,
        layout=Layout(layers, attention.dtype, block_tokens),
        device=attention.device,
        cache_argument=cache_keyword(model),
        arguments=arguments,
        gather_reason=attention.gather_reason,
        limits=limits_of(model, config, state),
        state=state,
        keeps_rope_deltas=bool(rope_delta_holders(model)),
        zero_types_are_text="token_type_ids" in arguments and ignores_zero_token_types(model),
    )


def _check_model(wrapped: Any, model: Any, config: Any) -> None:
    adapters = getattr(wrapped, "peft_config", {}).values()
    refusals = {
        "it is an encoder-decoder model": model.config.is_encoder_decoder or getattr(config, "add_cross_attention", 0),
        "it is not a causal language model with a KV cache": not (cache_keyword(model) and model.can_generate()),
        "its attention is not causal": not getattr(config, "is_causal", True),
        "its adapter adds virtual tokens (prompt learning)": any(adapter.is_prompt_learning for adapter in adapters),
        # In RoBERTa and similar models, a plain call and generate give the same tokens different KV.
        "it numbers positions from its padding id": any(
            hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()
        ),
        "it groups its input into patches, which depend on where a call begins": model.config.model_type == "blt",
        "it has quantization observers, which every call changes: convert it, or disable them": any(
            map(_is_observed, model.modules())
        ),
        "its weights are offloaded or sharded": any(p.is_meta or hasattr(p, "placements") for p in model.parameters()),
    }
    if reason := next((reason for reason, applies in refusals.items() if applies), None):
        raise UnsupportedError(reason)


def _is_observed(module: Any) -> bool:
    """Whether a module has an observer from torch.ao.quantization that records what passes through."""
    if hasattr(module, "observer_enabled"):  # This is itself a switch around an observer, and its owner is asked.
        return False
    observer = module._modules.get("activation_post_process")
    return observer is not None and bool(getattr(observer, "observer_enabled", True))


def _check_kinds(model: Any, kinds: list[str]) -> None:
    if sparse := sorted(_SPARSE.intersection(kinds)):
        raise UnsupportedError(
            f"it has {' and '.join(sparse)} layers, which keep an index or summaries beside their KV"
        )
    if other := sorted(set(kinds) - ATTENTION_KINDS.keys() - STATE_KINDS - _NO_CACHE):
        raise UnsupportedError(f"it has {' and '.join(other)} layers")
    if getattr(model, "_is_stateful", False) and STATE_KINDS.isdisjoint(kinds):
        raise UnsupportedError("it keeps recurrent state outside transformers' cache")
