"""Kinds of quantization under which KV depends on more than the fingerprint and the tokens before it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def quantization_obstacle(entries: Iterable[Any]) -> str | None:
    """Why a model with these entries in its state dict cannot share blocks, if it cannot."""
    for entry in entries:
        if is_packed(entry):
            return "the model's weights are packed, as by torch.ao.quantization, and cannot be fingerprinted"
        if _scales_whole_calls(entry):
            return "the model quantizes its activations with one scale for all tokens of a call (PerTensor)"
    return None


def is_packed(entry: object) -> bool:
    """A packed weight appears in the state dict as an unpacked copy, so a change to it cannot be noticed."""
    if isinstance(entry, torch.Tensor):
        return entry.is_quantized
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(entry))


def _scales_whole_calls(entry: object) -> bool:
    """A weight from torchao says how its layer's activations are quantized. A scale that it brings along is fixed."""
    granularity = getattr(getattr(entry, "act_quant_kwargs", None), "granularity", None)
    return type(granularity).__name__ == "PerTensor" and getattr(entry, "act_quant_scale", None) is None
