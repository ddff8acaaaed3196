"""Decoding, at nearly full speed, the harmless differences that a sender repeats in every report.

These are Rust's ``Duration`` for seconds, another name for a field, and unknown keys that have been seen before. Each
part of a report gets a subclass that has room for them. msgspec decodes into those in one pass, and the result is then
narrowed to the report's own classes.
"""

import functools
import re
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Union, get_args, get_origin

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import astuple

from .types import CacheResidencyReport, Count, Seconds

ALIASES: dict[tuple[type[Struct], str], str] = {
    (CacheResidencyReport, "imported_mapped_shards"): "imported_buffered_shards"
}
MAX_LEARNED_KEYS = 64
# msgspec cannot name a field with these characters. The bound on length keeps what is remembered small.
_LEARNABLE_KEY = re.compile(r'[^"\\\x00-\x1f]{1,64}')

UnknownKeys = Mapping[type[Struct], set[str]]
# Takes a decoded value, its path with a dot after it, and a list to which it adds the paths of unknown keys.
_Narrow = Callable[[Any, str, list[str]], Any]


class _SoundDuration(Struct, forbid_unknown_fields=True, gc=False):
    """A ``Duration`` that needs no further check."""

    secs: Count
    nanos: Count


class _Widened(NamedTuple):
    """A type to decode into, and the function that turns its values into those of the report's own type."""

    kind: Any
    narrow: _Narrow


@functools.cache
def field_types(struct: type[Struct]) -> dict[str, Any]:
    """Each field's type, without its ``| None``."""
    hints = {field.name: field.type for field in msgspec.structs.fields(struct)}
    return {
        name: get_args(hint)[0] if get_origin(hint) in (Union, types.UnionType) else hint
        for name, hint in hints.items()
    }


def shortened(value: Any) -> str:
    """A sender's key or value, short enough for a message."""
    text = str(value)
    return text if len(text) <= 64 else f"{text[:64]}..."


def _narrow_seconds(value: float | _SoundDuration, _path: str, _unknown: list[str]) -> float:
    return value if isinstance(value, float) else value.secs + value.nanos / 1e9


class Dialect:
    """Decoders that expect some unknown keys in each class. What a dialect expects never changes."""

    def __init__(self, unknown: UnknownKeys) -> None:
        self._unknown = unknown
        self._widened = functools.cache(self._widen)
        self._decoder = functools.cache(lambda make, struct: make(self._widened(struct).kind))

    def learn(self, seen: UnknownKeys) -> "Dialect":
        """A dialect that also expects these keys. A class that would have too many forgets its earlier ones."""
        unknown = dict(self._unknown)
        for struct, keys in seen.items():
            if len(keys) <= MAX_LEARNED_KEYS and all(map(_LEARNABLE_KEY.fullmatch, keys)):
                together = keys | unknown.get(struct, keys)
                unknown[struct] = together if len(together) <= MAX_LEARNED_KEYS else keys
        return self if unknown == self._unknown else Dialect(unknown)

    def decode(self, make: Callable[..., Any], raw: bytes | Raw, struct: type[Struct]) -> tuple[Struct, list[str]]:
        """The part in ``raw``, and the paths of its unknown keys. Any other fault raises ``ValidationError``."""
        unknown: list[str] = []
        return self._widened(struct).narrow(self._decoder(make, struct).decode(raw), "", unknown), unknown

    def _widen(self, struct: type[Struct]) -> _Widened:
        own = field_types(struct)
        wide = {name: widened for name, kind in own.items() if (widened := self._widen_field(kind))}
        fields: list[Any] = []
        for field in msgspec.structs.fields(struct):
            kind = wide[field.name].kind | None if field.name in wide else field.type
            fields.append((field.name, kind) if field.required else (field.name, kind, field.default))
        # This has the same slots as the report's class, so its objects can be given that class without being copied.
        same_slots = msgspec.defstruct(struct.__name__, fields, bases=(struct,))
        children = [(name, f"{name}.", widened.narrow) for name, widened in wide.items()]

        def narrow(part: Any, path: str, unknown: list[str]) -> Any:
            for name, step, narrow_child in children:
                child = getattr(part, name)
                if child is not None and type(child) is not float:  # Plain seconds are spared a call.
                    setattr(part, name, narrow_child(child, path + step, unknown))
            part.__class__ = struct
            return part

        aliases = {key: name for (owner, key), name in ALIASES.items() if owner is struct}
        keys = [*aliases, *sorted(self._unknown.get(struct, ()))]
        if not keys:
            return _Widened(same_slots, narrow)
        extras = [(f"extra_{number}", key, aliases.get(key)) for number, key in enumerate(keys)]
        more_slots = msgspec.defstruct(
            struct.__name__,
            [(slot, own[name] | None if name else Raw, None) for slot, _, name in extras],
            bases=(same_slots,),
            rename={slot: key for slot, key, _ in extras},
        )
        count = len(own)

        def copy_and_narrow(sent: Any, path: str, unknown: list[str]) -> Any:
            part = narrow(same_slots(*astuple(sent)[:count]), path, unknown)
            for slot, key, name in extras:
                if (value := getattr(sent, slot)) is None:
                    continue
                if name is None:
                    unknown.append(path + key)
                elif getattr(part, name) is None:
                    setattr(part, name, value)
            return part

        return _Widened(more_slots, copy_and_narrow)

    def _widen_field(self, kind: Any) -> _Widened | None:
        """``None`` for a type that has only one spelling."""
        if kind == Seconds:
            return _Widened(Seconds | _SoundDuration, _narrow_seconds)
        if isinstance(kind, type) and issubclass(kind, Struct):
            return self._widened(kind)
        origin, arguments = get_origin(kind), get_args(kind)
        if origin not in (list, dict) or not (item := self._widen_field(arguments[-1])):
            return None
        narrow = item.narrow

        def narrow_list(items: list[Any], path: str, unknown: list[str]) -> list[Any]:
            path = path.removesuffix(".")
            return [narrow(each, f"{path}[{position}].", unknown) for position, each in enumerate(items)]

        def narrow_dict(items: dict[str, Any], path: str, unknown: list[str]) -> dict[str, Any]:
            return {key: narrow(each, f"{path}{shortened(key)}.", unknown) for key, each in items.items()}

        return _Widened(origin[(*arguments[:-1], item.kind)], narrow_list if origin is list else narrow_dict)
