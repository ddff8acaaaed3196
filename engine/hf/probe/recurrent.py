"""Learning what recurrent state a model keeps, and whether it can go on from a copy of that."""

import copy
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import LinearAttentionLayer

from ...errors import UnsupportedError
from ...layout.kinds import RecurrentState
from .passes import forward, stock_cache

# transformers' names for the types of layer that keep such state.
STATE_KINDS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
# The attributes in which such a layer of the cache has its tensors, by number.
CONVOLUTIONS, RECURRENCES = "conv_states", "recurrent_states"


class StateFacts(NamedTuple):
    """``templates`` has the attributes of each recurrent layer of a stock cache, once it has seen one row."""

    templates: dict[int, dict[str, Any]]
    specs: dict[int, RecurrentState]
    # Whether the layers go on from their state only token by token. Mamba's scan of several tokens starts from zeros.
    stepwise: bool
    padding_leaves_state: bool


def state_tensors(attributes: dict[str, Any]) -> list[tuple[str, int, torch.Tensor]]:
    """The tensors among a layer's attributes, each after its table and its number there."""
    tables = ((table, attributes[table]) for table in (CONVOLUTIONS, RECURRENCES))
    return [(table, number, tensor) for table, each in tables for number, tensor in each.items() if tensor is not None]


def probe_state(model: Any, device: torch.device) -> StateFacts:
    cache = stock_cache(model)
    forward(model, [1, 2], cache)
    names = vars(LinearAttentionLayer()).keys() - {"record_past"}
    templates = {index: {name: vars(layer)[name] for name in names} for index, layer in _filled(cache).items()}
    tensors = {index: [tensor for *_, tensor in state_tensors(each)] for index, each in templates.items()}
    if not tensors:
        raise UnsupportedError("it keeps recurrent state outside transformers' cache")
    if any(tensor.device != device for each in tensors.values() for tensor in each):
        raise UnsupportedError("its layers are on several devices")
    if any(len(tensor) != 1 for each in tensors.values() for tensor in each):
        raise UnsupportedError("its recurrent state does not have a row for each sequence")

    stepwise = not _goes_on_from(model, cache, RECURRENCES)
    if not _goes_on_from(model, cache, CONVOLUTIONS) or (stepwise and not _goes_on_from(model, cache, RECURRENCES, 2)):
        raise UnsupportedError(
            "its recurrent layers forget their state in a call of several tokens. A newer transformers may mend that"
        )
    padded = stock_cache(model)
    forward(model, [1, 2], padded, attention_mask=0)
    leaves_state = any(t.any() for layer in _filled(padded).values() for *_, t in state_tensors(vars(layer)))
    specs = {index: RecurrentState(tuple((t.shape[1:], t.dtype) for t in each)) for index, each in tensors.items()}
    return StateFacts(templates, specs, stepwise, leaves_state)


def _filled(cache: Any) -> dict[int, Any]:
    layers = {index: layer for index, layer in enumerate(cache.layers) if isinstance(layer, LinearAttentionLayer)}
    return {index: layer for index, layer in layers.items() if state_tensors(vars(layer))}


def _goes_on_from(model: Any, filled: Any, table: str, stepwise_tokens: int = 0) -> bool:
    """Whether a call of two tokens reads the tensors of ``table``. If it does, NaN in them reaches the logits."""
    cache = copy.deepcopy(filled)
    tensors = [t for layer in _filled(cache).values() for name, _, t in state_tensors(vars(layer)) if name == table]
    if not tensors:
        return True
    for tensor in tensors:
        tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
    cache.get_recurrent_states_to_keep = lambda *_: stepwise_tokens
    try:
        return bool(forward(model, [3, 4], cache, start=2).isnan().any())
    except RuntimeError:
        # A quantized layer refuses NaN, which has then reached it. Any other cause shows again without NaN.
        forward(model, [3, 4], copy.deepcopy(filled), start=2)
        return True
