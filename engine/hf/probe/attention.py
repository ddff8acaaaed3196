"""Watching one token go through a model, to learn what KV each layer stores and how it attends."""

from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

from ...errors import UnsupportedError
from ...layout.kinds import Attention, ChunkedAttention, FullAttention, KVShape, LayerSpec, SlidingWindow
from ..patch import PlainMask, replace_attention
from .passes import forward, looks_ahead

# By transformers' names for the types of layer.
ATTENTION_KINDS: dict[str, type[Attention]] = {
    "full_attention": FullAttention,
    "hybrid": FullAttention,
    "sliding_attention": SlidingWindow,
    "hybrid_sliding": SlidingWindow,
    "chunked_attention": ChunkedAttention,
}
# The options that a layer may pass to its attention function. Ours honours each of these, or can safely ignore it.
_UNDERSTOOD = {"scaling", "softcap", "s_aux", "sliding_window", "dropout", "is_causal"}
_PASSED_ALONG = {"position_ids", "use_cache", "logits_to_keep"}


class AttentionFacts(NamedTuple):
    """Each layer's spec, without its recurrent state. ``gather_reason`` is why attention cannot be replaced, if so."""

    layers: list[LayerSpec]
    dtype: torch.dtype
    device: torch.device
    gather_reason: str | None


def probe_attention(model: Any, config: Any, kinds: list[str], windows: list[int | None]) -> AttentionFacts:
    probe = _Probe(model, windows)
    try:
        with replace_attention(config, probe.attend), _ThinLinears():
            forward(model, [1], probe)
        reason = probe.verdict()
    except UnsupportedError:
        raise
    except Exception:
        reason = "it does not use transformers' attention interface in the usual way"
        probe = _Probe(model, windows)
        try:
            forward(model, [1], probe)
        except Exception as error:
            raise UnsupportedError(f"it fails on a plain KV cache ({type(error).__name__}: {error})") from None

    stored = probe.checked_kv([layer for layer, kind in enumerate(kinds) if kind in ATTENTION_KINDS])
    if reason and looks_ahead(model):
        raise UnsupportedError("its attention is not causal")
    borrowed = {} if reason else probe.borrowed
    layers = [LayerSpec(borrows=borrowed.get(layer)) for layer in range(max(len(kinds), max(borrowed, default=0) + 1))]
    for layer, (key, value) in stored.items():
        latent = key.shape[1] == 1 and key.shape[-1] == getattr(config, "kv_lora_rank", None)
        shape = KVShape(key.shape[1], key.shape[-1], value.shape[-1], latent)
        layers[layer] = LayerSpec(ATTENTION_KINDS[kinds[layer]](shape, windows[layer]))
    like = next((key for key, _ in stored.values()), model.get_input_embeddings().weight)
    return AttentionFacts(layers, like.dtype, like.device, reason)


class _ThinLinears(TorchFunctionMode):
    """Makes linear layers use one column of their weight. The probe needs only shapes, so it reads few weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain = func is torch.nn.functional.linear and len(args) > 1 and type(args[1]) is torch.nn.Parameter
        # Larger inputs are computed in full, since they may be tables that the model keeps for later calls.
        if plain and args[0].numel() == args[0].shape[-1]:
            return args[0][..., :1] * args[1][:, 0]
        return func(*args, **(kwargs or {}))


class _Probe(DynamicCache):
    """A cache that checks whether each layer passes stored KV to attention unchanged, under a causal mask."""

    def __init__(self, model: Any, windows: list[int | None]) -> None:
        super().__init__(config=model.config)
        self._windows = windows
        self._stored: list[tuple[int, torch.Tensor, torch.Tensor]] = []
        self._attended: list[int] = []
        self._objection: str | None = None
        self.borrowed: dict[int, int] = {}  # For each layer that stores no KV, the layer whose KV it reads.

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        key, value = super().update(key_states, value_states, layer_idx)
        self._stored.append((layer_idx, key, value))
        return key, value

    def attend(self, module: Any, query: Any, key: Any, value: Any, mask: Any, /, **options: Any) -> torch.Tensor:
        layer, *stored = self._stored[-1]
        lender = next((entry for entry in self._stored if entry[1] is key and entry[0] in self._attended), None)
        if lender and module.layer_idx > max(layer, *self.borrowed, 0):
            layer, *stored = lender
            self.borrowed[module.layer_idx] = layer
        else:
            self._attended.append(layer)
        if hasattr(module, "expand_kv"):
            same = all(map(torch.equal, module.expand_kv(*stored), (key, value)))
        else:
            same = key is stored[0] and value is stored[1]
        given = [name for name, option in options.items() if option is not None and option is not False]
        unknown = sorted(set(given) - _UNDERSTOOD - _PASSED_ALONG)
        # Attention over anything but stored KV, such as over a model's layers, need not be causal.
        if same and (not getattr(module, "is_causal", True) or options.get("is_causal") is False):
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
        once_each = self._attended == [layer for layer, _, _ in self._stored]
        return self._objection or (None if once_each else "it does not call transformers' attention once a layer")

    def checked_kv(self, layers: list[int]) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        """The key and the value that each of these layers has stored."""
        if [layer for layer, _, _ in self._stored] != layers:
            raise UnsupportedError("its layers do not each store KV once, in order")
        tensors = [tensor for _, *pair in self._stored for tensor in pair]
        if len({tensor.device for tensor in tensors}) > 1:
            raise UnsupportedError("its layers are on several devices")
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise UnsupportedError("its layers differ in the type of their KV")
        for _, key, value in self._stored:
            if key.ndim != 4 or key.shape[:3] != value.shape[:3] or key.shape[::2] != (1, 1):
                raise UnsupportedError("its KV is not one key and one value for each head and token")
        return {layer: (key, value) for layer, key, value in self._stored}
