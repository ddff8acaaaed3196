"""Finding out whether and how the engine can run a model, from its config and from a one-token forward pass."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from ..errors import UnsupportedError
from ..layout.groups import Layout
from .patch import CACHE_ARGUMENTS, PlainMask, replace_attention, rope_delta_holders

# The options that a layer may pass to its attention function. Ours honours each of these, or can safely ignore it.
_UNDERSTOOD = {"scaling", "softcap", "s_aux", "sliding_window", "dropout", "position_ids", "use_cache", "is_causal"}
_KINDS = dict.fromkeys(("linear_attention", "conv", "hybrid", "hybrid_sliding"), " (recurrent state)") | {
    "dummy": " (shared KV, or no attention)"
}


@dataclass(frozen=True)
class ModelFacts:
    """What the probe found. ``model`` is the transformers model, without any wrapper from peft or torch.compile."""

    model: Any
    config: Any  # The config of its text decoder.
    layout: Layout
    device: torch.device
    cache_argument: str
    arguments: frozenset[str]
    gather_reason: str | None  # Why its attention cannot be replaced, if it cannot.
    rope_limit: int | None  # The position from which RoPE depends on the length of the whole input.
    keeps_rope_deltas: bool  # Whether it keeps a position offset between calls.


def probe_model(wrapped: Any, block_tokens: int) -> ModelFacts:
    """Raises ``UnsupportedError``, naming the model and the reason, if the engine cannot hold its cache."""
    model = _unwrap(wrapped)
    try:
        return _probe_model(wrapped, model, block_tokens)
    except UnsupportedError as reason:
        raise UnsupportedError(f"{type(model).__name__} is not supported: {reason}") from None


def cache_argument(wrapped: Any) -> str:
    """The keyword under which a model takes its cache; empty if it takes none."""
    arguments = inspect.signature(_unwrap(wrapped).forward).parameters
    return next((name for name in CACHE_ARGUMENTS if name in arguments), "")


def _unwrap(wrapped: Any) -> Any:
    for module in wrapped.modules() if isinstance(wrapped, torch.nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise UnsupportedError(f"{type(wrapped).__name__} is not supported: the engine needs a transformers model")


def _probe_model(wrapped: Any, model: Any, block_tokens: int) -> ModelFacts:
    config = model.config.get_text_config(decoder=True)
    arguments = frozenset(inspect.signature(model.forward).parameters)
    keyword = cache_argument(model)
    adapters = getattr(wrapped, "peft_config", {}).values()
    refusals = {
        "it is an encoder-decoder model": model.config.is_encoder_decoder or getattr(config, "add_cross_attention", 0),
        "it keeps recurrent state": getattr(model, "_is_stateful", False),
        "it is not a causal language model with a KV cache": not (keyword and model.can_generate()),
        "its attention is not causal": not getattr(config, "is_causal", True),
        "its adapter adds virtual tokens (prompt learning)": any(adapter.is_prompt_learning for adapter in adapters),
        # In RoBERTa and similar models, a plain call and generate give the same tokens different KV.
        "it numbers positions from its padding id": any(
            hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()
        ),
        "its weights are offloaded or sharded": any(p.is_meta or hasattr(p, "placements") for p in model.parameters()),
    }
    if reason := next((reason for reason, applies in refusals.items() if applies), None):
        raise UnsupportedError(reason)
    kinds, options = get_layer_types_and_kwargs(config)
    if other := sorted(set(kinds) - {"full_attention", "sliding_attention"}):
        raise UnsupportedError("it has " + " and ".join(f"{kind} layers{_KINDS.get(kind, '')}" for kind in other))
    if len(kinds) != config.num_hidden_layers:
        raise UnsupportedError("it has shared-KV layers")
    windows = tuple(layer.get("sliding_window") for layer in options)

    probe = _Probe(windows)
    try:
        with replace_attention(config, probe.attend), _ThinLinears():
            _forward(model, [1], probe)
        reason = probe.verdict()
    except UnsupportedError:
        raise
    except Exception:
        reason = "it does not use transformers' attention interface in the usual way"
        probe = _Probe(windows)
        try:
            _forward(model, [1], probe)
        except Exception as error:
            raise UnsupportedError(f"it fails on a plain KV cache ({type(error).__name__}: {error})") from None

    key, value = probe.shapes()
    if reason and _looks_ahead(model):
        raise UnsupportedError("its attention is not causal")
    latent = key.shape[1] == 1 and key.shape[-1] == getattr(config, "kv_lora_rank", None)
    layout = Layout(windows, key.shape[1], key.shape[-1], value.shape[-1], key.dtype, latent, block_tokens)
    keeps_deltas = bool(rope_delta_holders(model))
    return ModelFacts(model, config, layout, key.device, keyword, arguments, reason, _rope_limit(config), keeps_deltas)


@torch.no_grad()
def _forward(model: Any, tokens: list[int], cache: DynamicCache) -> torch.Tensor:
    ids = torch.tensor([tokens], device=model.get_input_embeddings().weight.device)
    # Dropout in a model that is not in eval mode must not move the user's random numbers.
    with torch.random.fork_rng([ids.device] if ids.is_cuda else []):
        logits: torch.Tensor = model(input_ids=ids, use_cache=True, **{cache_argument(model): cache}).logits
    return logits[0]


def _looks_ahead(model: Any) -> bool:
    """Whether the second token changes the first one's logits. This is for models whose masks we cannot read."""
    one, other = (_forward(model, [1, second], DynamicCache())[0].nan_to_num(0, 0, 0) for second in (2, 3))
    return bool((one - other).abs().max() > 8 * torch.finfo(model.dtype).eps * one.abs().max())


def _rope_limit(config: Any) -> int | None:
    parameters = getattr(config, "rope_parameters", None) or {}
    limits = []
    for rope in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        if "dynamic" in str(rope.get("rope_type")):
            # At exactly the threshold, the model keeps the frequencies of its previous call, so stop one short.
            limits.append(config.max_position_embeddings - 1)
        elif rope.get("rope_type") == "longrope" or "long_mscale" in rope:
            limits.append(rope["original_max_position_embeddings"])
    return min(limits, default=None)


class _ThinLinears(TorchFunctionMode):
    """Makes linear layers use one column of their weight. The probe needs only shapes, so it reads few weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain = func is torch.nn.functional.linear and len(args) > 1 and type(args[1]) is torch.nn.Parameter
        # Larger inputs are computed in full, since they may be tables that the model keeps for later calls.
        if plain and args[0].numel() == args[0].shape[-1]:
            return args[0][..., :1] * args[1][:, 0]
        return func(*args, **(kwargs or {}))


class _Probe(DynamicCache):
    """A cache that checks whether each layer passes its stored KV to attention unchanged, under a causal mask."""

    def __init__(self, windows: tuple[int | None, ...]) -> None:
        super().__init__()
        self._windows = windows
        self._stored: list[tuple[int, torch.Tensor, torch.Tensor]] = []
        self._attended: list[int] = []
        self._objection: str | None = None

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        key, value = super().update(key_states, value_states, layer_idx)
        self._stored.append((layer_idx, key, value))
        return key, value

    def attend(self, module: Any, query: Any, key: Any, value: Any, mask: Any, /, **options: Any) -> torch.Tensor:
        layer, *stored = self._stored[-1]
        self._attended.append(layer)
        if hasattr(module, "expand_kv"):
            same = all(map(torch.equal, module.expand_kv(*stored), (key, value)))
        else:
            same = key is stored[0] and value is stored[1]
        given = [name for name, option in options.items() if option is not None and option is not False]
        unknown = sorted(set(given) - _UNDERSTOOD)
        if not getattr(module, "is_causal", True) or options.get("is_causal") is False:
            raise UnsupportedError("its attention is not causal")
        if isinstance(mask, PlainMask) and mask.window != self._windows[layer]:
            raise UnsupportedError(f"its mask and its config disagree about the sliding window of layer {layer}")
        if not same:
            self._objection = "it changes keys or values between the cache and attention"
        elif not (isinstance(mask, PlainMask) and mask.causal):
            self._objection = "it uses a mask of its own"
        elif unknown:
            self._objection = f"its attention takes {', '.join(unknown)}"
        output: torch.Tensor = value.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1])
        return output

    def verdict(self) -> str | None:
        """Why the model's attention cannot be replaced, or ``None`` if it can."""
        once_each = self._attended == list(range(len(self._windows)))
        return self._objection or (None if once_each else "it does not call transformers' attention once a layer")

    def shapes(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A key and a value that stand for every layer's."""
        if [layer for layer, _, _ in self._stored] != list(range(len(self._windows))):
            raise UnsupportedError("its layers do not each store KV once, in order")
        _, key, value = self._stored[0]
        for _, *pair in self._stored:
            if any(tensor.device != key.device for tensor in pair):
                raise UnsupportedError("its layers are on several devices")
            if [(t.shape, t.dtype) for t in pair] != [(key.shape, key.dtype), (value.shape, key.dtype)]:
                raise UnsupportedError("its layers differ in the shape or type of their KV")
        if key.ndim != 4 or key.shape[:3] != value.shape[:3] or key.shape[::2] != (1, 1):
            raise UnsupportedError("its KV is not one key and one value for each head and token")
        return key, value
