"""A config's keys, with a record of those that were read, so that none that matters is passed over."""

import re
from typing import Annotated, Any

import msgspec

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**32)]


def _words(words: str) -> str:
    """A pattern that finds any of these expressions as whole words of a key."""
    return f"(?i)(?:^|_)(?:{'|'.join(words.split())})(?:_|$)"


# A key with one of these words is about a part of the model that keeps no KV, or about values and not their number.
_HARMLESS = _words(r"""
    bias dropout pdrop \w*norm ln eps epsilon theta multipliers? \w*softcap\w* clip
    moe experts? mlp ffn router intermediate activation decoder_sparse_step mtp nextn blocksparse
    vision visual vit image img video audio speech mm projector spatial temporal token_(index|id)s? ignore_index
    use_cache cache_implementation per_layer_input compression_config llm_compressor cross_entropy ignore_at_inference
""")
# These are harmless too, unless a count or a list stands under a name that also speaks of the cache.
_USUALLY_HARMLESS = _words(r"scal(e|ing|ar) gated? gating")
# These say that the cache has another form, whatever their value is.
_CHANGES_CACHE = _words(r"""
    m?kv key_value cache mla latent index(er)? sparse compress\w* dsa nsa cla yoco cross multi_?query swa
    heads?_(dim|size)s? (dim|d)_head shar\w+_(attn|attention|layers?) (attn|attention|layers?)_shar\w+
    mamba\d? ssm linear hybrid recur\w+ s?conv(1d)? lru state kda gdn lightning rwkv loops? cycles ut_steps skip
""")
# These may say so where they hold a count, a name or a list, unless they only say which tokens attend to which.
_MAY_CHANGE_CACHE = _words(r"attn attention layers? blocks? heads? k v qk qkv keys? values? mem memory mixers?")
_ONLY_ATTENTION_PATTERN = _words(r"""
    n?rope rotary local_attention$ window chunk sinks? dense global_att\w+_every layer_switch interleaved_layers
    bidirectional impl implementation backend layout version top_k lm_head ^block_size$
    flash temperature softmax full_attn_mod
""")


class UnsizedError(Exception):
    """Why a config cannot be sized, in words that follow the file's name."""


class ConfigKeys:
    """The keys of a model, or those that one layer has in place of its ``parent``'s.

    ``prefix`` is what the file has before their names. A key that is null, false, 0 or empty counts as absent.
    """

    def __init__(self, values: object, parent: "ConfigKeys | None" = None, prefix: str = "") -> None:
        if not isinstance(values, dict):
            raise UnsizedError(f"must have an object for {prefix.rstrip('.')}")
        self.values: dict[str, Any] = values
        self._parent, self._prefix = parent, prefix
        self._read: set[str] = set()
        self._children: list[ConfigKeys] = []
        if parent:
            parent._children.append(self)

    def get(self, *names: str) -> Any:
        """The value of a setting that families of models call by these names. All of them count as understood."""
        self._read.update(names)
        inherited = self._parent and self._parent.get(*names)
        found = {name: self.values[name] for name in names if self.values.get(name)}
        first = next(iter(found.values()), inherited)
        if len(found) > 1 and any(value != first for value in found.values()):
            raise UnsizedError(f"has {' and '.join(self._prefix + name for name in found)}, which disagree")
        return first

    def is_off(self, name: str) -> bool:
        """Whether a key is stated as false or 0, for the few where that differs from leaving it out."""
        if name in self.values or not self._parent:
            return self.values.get(name) in (False, 0)
        return self._parent.is_off(name)

    def ignore(self, *names: str) -> None:
        """Mark keys as known to leave the cache as it is."""
        self._read.update(names)
        if self._parent:
            self._parent.ignore(*names)

    def size(self, *names: str, layer: int | None = None) -> int | None:
        """A count, which a config may give for all layers or as a list with one for each."""
        value = self.get(*names)
        if layer is not None and isinstance(value, list):
            value = self.of_layer(layer, *names)
            if not value:
                raise UnsizedError(f"has {value!r:.40} for layer {layer} in {self._name_of(names)}, which is no count")
        try:
            return msgspec.convert(value, _Size | None, strict=False)
        except (msgspec.ValidationError, UnicodeError):
            raise UnsizedError(f"must have a whole number for {self._name_of(names)}, not {value!r:.40}") from None

    def of_layer(self, layer: int, *names: str) -> Any:
        """A layer's entry in a list. The list may go on, for the layers that predict further tokens."""
        entries = self.get(*names)
        if entries is None:
            return None
        if not isinstance(entries, list | str) or layer >= len(entries):
            raise UnsizedError(f"must have an entry for each layer in {self._name_of(names)}")
        return entries[layer]

    def not_understood(self) -> list[str]:
        """The keys that were not read, and whose names say that they may change what the cache holds."""
        own = [
            self._prefix + name
            for name, value in self.values.items()
            if value and name not in self._read and _may_matter(name, value)
        ]
        return list(dict.fromkeys([*own, *(name for child in self._children for name in child.not_understood())]))

    def _name_of(self, names: tuple[str, ...]) -> str:
        own = next((self._prefix + name for name in names if self.values.get(name)), None)
        return own or (self._parent._name_of(names) if self._parent else names[0])


def _may_matter(name: str, value: object) -> bool:
    if re.search(_HARMLESS, name):
        return False
    is_switch_or_factor = isinstance(value, bool) or (isinstance(value, float) and not value.is_integer())
    if re.search(_USUALLY_HARMLESS, name):
        return bool(re.search(_CHANGES_CACHE, name)) and type(value) in (int, list)
    if re.search(_CHANGES_CACHE, name):
        return True
    return (
        bool(re.search(_MAY_CHANGE_CACHE, name))
        and not is_switch_or_factor
        and not re.search(_ONLY_ATTENTION_PATTERN, name)
    )
