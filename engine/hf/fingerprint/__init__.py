"""The model's fingerprint: a hash of everything that shapes its KV, which is the same on every machine."""

import json
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import xxhash

from ...blocks.keys import POSITIONS_PART
from ...hashing import tensor_bytes
from ..patch import own_attention
from ..probe import ModelFacts
from .edits import StockModules
from .quantized import is_packed, quantization_obstacle

# Settings that cannot change KV. All others are in the fingerprint, so an unknown one costs a miss at worst.
_IRRELEVANT = {
    "architectures",
    "auto_map",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "id2label",
    "initializer_range",
    "label2id",
    "layer_types",  # The layout describes them.
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "return_dict",
    "task_specific_params",
    "transformers_version",
    "transformers.js_config",
    "use_cache",
}
# A setting at its default is left out, so stored blocks stay valid when transformers adds a setting.
# These are always included, in case a release changes a default.
_ALWAYS = {
    "activation_function",
    "attn_logit_softcapping",
    "hidden_act",
    "hidden_activation",
    "layer_norm_eps",
    "layer_norm_epsilon",
    "model_type",
    "query_pre_attn_scalar",
    "rms_norm_eps",
    "rope_parameters",
}
_WRAPPERS = ("base_layer", "original_module", "_orig_mod")  # What peft and torch.compile add to a weight's name.
_PIECE_BYTES = 16 << 20
_SAMPLES = 16


@dataclass(frozen=True)
class Fingerprint:
    """A model's fingerprint at one moment, in named parts."""

    parts: dict[str, str]
    _tensors: list[torch.Tensor]
    _adapters: list[Any]
    _dropouts: list[Any]
    _state: object
    _quantization_obstacle: str | None

    def is_current(self) -> bool:
        """Whether the weights and adapters are still as they were. This is cheap enough for every forward call."""
        return self._state == _state(self._tensors, self._adapters)

    def why_unrepeatable(self) -> str | None:
        """Why KV now depends on more than the fingerprint, if it does."""
        if any(module.training for module in self._dropouts):
            return "the model has dropout on (model.eval() turns it off)"
        if any(module._forward_pre_hooks for module in self._adapters):
            return "the model's adapters are chosen row by row"
        return self._quantization_obstacle


def has_adapters(model: Any) -> bool:
    return any(map(_is_adapter, model.modules()))


class Fingerprinter:
    """Makes one model's fingerprints. It hashes each weight once, and again only when that weight has changed."""

    def __init__(self, facts: ModelFacts) -> None:
        self._facts = facts
        self._lock = threading.Lock()
        self._digests: dict[str, tuple[object, str]] = {}
        self._stock = StockModules(facts.model)
        self._defaults = _default_settings(facts.config.__class__)

    def fingerprint(self) -> Fingerprint:
        model = self._facts.model
        modules = dict(model.named_modules())
        adapters = {name: module for name, module in modules.items() if _is_adapter(module)}
        active = sorted({name for module in adapters.values() for name in _in_effect(module)})
        entries = model.state_dict(keep_vars=True) | _adapter_buffers(adapters)
        weights, tuned = _split_weights(model, entries, adapters, active)
        tensors = [*weights.values(), *tuned.values()]
        state = _state(tensors, adapters.values())
        with self._lock:
            digests = self._digest(weights | tuned)
        parts = self._facts.layout.describe() | self._settings()
        parts["weights"] = _summary({name: digests[name] for name in weights})
        parts["rope_frequencies"] = _summary(_frequencies(modules.values()))
        if self._facts.keeps_rope_deltas:
            parts[POSITIONS_PART] = "per request"
        # A module that peft has wrapped comes after its wrapper, and so takes the name.
        if edits := self._stock.edits({_unwrapped(name): module for name, module in modules.items()}):
            parts["edited_modules"] = _summary(edits)
        if active:
            options = {name: _adapter_options(module) for name, module in adapters.items() if _in_effect(module)}
            parts["adapter"] = _summary([{name: digests[name] for name in tuned}, options])
        dropouts = [module for module in modules.values() if _drops_out(module)]
        obstacle = quantization_obstacle(entries.values())
        return Fingerprint(parts, tensors, list(adapters.values()), dropouts, state, obstacle)

    def _settings(self) -> dict[str, str]:
        config = self._facts.config
        settings = {
            f"config.{name}": json.dumps(value, sort_keys=True, default=str)
            for name, value in config.to_dict().items()
            if not (name.startswith("_") or name in _IRRELEVANT)
            and (name in _ALWAYS or value != self._defaults.get(name))
        }
        if getattr(config, "attn_logit_softcapping", None) and own_attention(config) == "sdpa":
            settings["config.attn_logit_softcapping"] = "ignored by sdpa"
        if config.model_type == "xglm" and config.pad_token_id != self._defaults["pad_token_id"]:
            settings["config.pad_token_id"] = str(config.pad_token_id)  # Its position table has zeros in that row.
        return settings

    def _digest(self, tensors: dict[str, torch.Tensor]) -> dict[str, str]:
        marks = {name: _mark(tensor) for name, tensor in tensors.items()}
        stale = [name for name in tensors if self._digests.get(name, (None,))[0] != marks[name]]
        if stale:
            distinct = {marks[name]: tensors[name] for name in stale}  # Tied weights are read once.
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                digests = dict(zip(distinct, pool.map(_hash_tensor, distinct.values()), strict=True))
            self._digests |= {name: (marks[name], digests[marks[name]]) for name in stale}
        return {name: self._digests[name][1] for name in tensors}


@cache
def _default_settings(config_class: Any) -> dict[str, Any]:
    try:
        return dict(config_class().to_dict())
    except Exception:  # A config class with required arguments has no defaults, so all of its settings count.
        return {}


def _summary(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def _hash_tensor(tensor: torch.Tensor) -> str:
    state = xxhash.xxh3_128(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    for piece in torch.split(tensor.detach().reshape(-1), _PIECE_BYTES // tensor.itemsize):
        state.update(tensor_bytes(piece.cpu()))
    return state.hexdigest()


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _mark(tensor: torch.Tensor) -> object:
    """A cheap value that changes when the tensor does. It samples values, as a write to ``.data`` keeps the version."""
    flat = tensor.detach().reshape(-1)
    samples = flat[:: max(1, len(flat) // _SAMPLES)].clone(memory_format=torch.contiguous_format)
    return tensor.data_ptr(), tensor.shape, tensor.dtype, _version(tensor), bytes(tensor_bytes(samples.cpu()))


def _state(tensors: Iterable[torch.Tensor], adapters: Iterable[Any]) -> object:
    adapter_state = [
        (_in_effect(m), [*getattr(m, "merged_adapters", ())], {**getattr(m, "scaling", {})}) for m in adapters
    ]
    return [(tensor.data_ptr(), _version(tensor)) for tensor in tensors], adapter_state


def _is_adapter(module: Any) -> bool:
    return hasattr(type(module), "adapter_layer_names") and hasattr(type(module), "disable_adapters")


def _in_effect(module: Any) -> list[str]:
    return [] if module.disable_adapters else list(module.active_adapters)


def _adapter_options(module: Any) -> list[object]:
    """The active adapters' settings that are not tensors, such as scaling. Their names are left out."""
    tables = {
        name: table for name in module.other_param_names if isinstance(table := getattr(module, name, None), dict)
    }
    merged = getattr(module, "merged_adapters", ())
    return [
        [adapter in merged, {n: t[adapter] for n, t in tables.items() if isinstance(t.get(adapter), int | float | str)}]
        for adapter in _in_effect(module)
    ]


def _adapter_buffers(adapters: dict[str, Any]) -> dict[str, torch.Tensor]:
    """These need not be in the state dict. VeRA, for one, can draw its projections from a seed instead."""
    buffers: dict[str, torch.Tensor] = {}
    for name, module in adapters.items():
        for table in module._modules.keys() & module.other_param_names:
            if module._modules[table] is not None:
                buffers.update(module._modules[table].named_buffers(f"{name}.{table}"))
    return buffers


def _unwrapped(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _WRAPPERS)


def _split_weights(
    model: Any, entries: dict[str, Any], adapters: dict[str, Any], active: list[str]
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The base weights, named as they are without peft, and the tensors of the active adapters."""
    known = set(getattr(model, "peft_config", ()))
    weights, tuned = {}, {}
    for name, tensor in _plain_tensors(entries):
        words = name.split(".")
        # An adapter's tensor is <adapted module>.<table>.<adapter's name>...
        at = next((n for n in range(2, len(words)) if words[n] in known and ".".join(words[: n - 1]) in adapters), None)
        if at is None:
            weights[_unwrapped(name)] = tensor
        elif words[at] in active:
            tuned[".".join([*words[:at], str(active.index(words[at])), *words[at + 1 :]])] = tensor
    return weights, tuned


def _plain_tensors(named: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """A quantized weight, such as torchao's, is a wrapper. It counts as the tensors in it, named after its settings."""
    for name, tensor in named.items():
        if hasattr(tensor, "__tensor_flatten__"):
            parts, settings = tensor.__tensor_flatten__()
            kind = _summary([type(tensor).__name__, str(settings)])
            yield from _plain_tensors({f"{name}.{kind}.{part}": getattr(tensor, part) for part in parts})
        elif isinstance(tensor, torch.Tensor) and not is_packed(tensor):
            yield name, tensor


def _frequencies(modules: Iterable[Any]) -> list[list[int]]:
    """RoPE's frequency tables, which are not weights but which ``model.half()`` changes.

    Their last ten bits vary from one CPU to another, and are rounded away.
    """
    tables = set()
    for module in modules:
        buffers = {name: table for name, table in module._buffers.items() if name.endswith("inv_freq")}
        originals = [table for name, table in buffers.items() if "original" in name]
        for table in originals or buffers.values():
            tables.add(tuple(((table.float().view(torch.int32) + (1 << 9)) >> 10).flatten().tolist()))
    return sorted(map(list, tables))


def _drops_out(module: Any) -> bool:
    if isinstance(module, torch.nn.Dropout):
        return module.p > 0
    return any("drop" in name and isinstance(rate, float) and rate > 0 for name, rate in vars(module).items())
