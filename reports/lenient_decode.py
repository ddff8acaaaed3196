"""Decoding a report that may have bad values in it, and keeping all the good ones.

Each part is first given whole to msgspec's strict decoder, which is all that a clean report needs. If that fails, it is
tried in the senders' dialect. If that fails too, the part is split into its children, which stay raw bytes, and each
child is tried in the same way. So a bad value costs little, and nothing under an unknown key is ever built in memory.

The unknown keys that splitting finds are added to the dialect, so only the first report that has them is split. The
result is the same either way, and so is the order of the warnings: a part's fields as declared, then its unknown keys.

A large part is always split first. Its Python objects could take 40 times its size, so its keys and rows are counted
before any are built.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Sized
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Raw, Struct

from .dialect import ALIASES, MAX_LEARNED_KEYS, Dialect, field_types, shortened
from .errors import ReportError, ReportTooLargeError
from .tiers import HitTier
from .types import (
    MAX_COUNT,
    MAX_NAME_LENGTH,
    CacheLayerResidencyReport,
    Count,
    Name,
    Ratio,
    Report,
    Seconds,
    SignalName,
)

MAX_KEYS = 1024
MAX_SENT_LAYER_ROWS = 16384
MAX_WARNINGS = 1000
_LARGE_PART = 256 * 1024

_RANGES: dict[Any, tuple[float, str]] = {
    Count: (MAX_COUNT, "a whole number from 0 to 2^64 - 1"),
    Ratio: (1, "a fraction from 0 to 1"),
    Seconds: (get_args(Seconds)[1].le, "a number of seconds, 0 or more"),
}
_UNKNOWN_KEY = "unknown key, ignored"
_Bytes = bytes | Raw


class RustDuration(Struct, forbid_unknown_fields=True):
    """Seconds, as serde writes a ``std::time::Duration``."""

    secs: int
    nanos: int


class _Key(str):
    """A map key. msgspec calls our hook for each of these, which lets us stop as soon as there are too many."""

    __slots__ = ()


class _RowShell(Struct, gc=False):
    """A layer row with only its number, for counting rows without building them."""

    global_layer: Raw


def check_row_count(rows: Sized) -> None:
    if len(rows) > MAX_SENT_LAYER_ROWS:
        raise ReportTooLargeError(
            f"residency.per_layer: {len(rows)} rows, and the limit is {MAX_SENT_LAYER_ROWS}; "
            "send the lowest 128, and the total of the others as per_layer_overflow"
        )


@functools.cache
def _decoder(make: Callable[..., Any], kind: Any) -> Any:
    return make(kind)


@functools.cache
def _field_decoders(make: Callable[..., Any], struct: type[Struct]) -> dict[str, Any]:
    """A strict decoder for each field that holds a single value. Finding one by its type takes longer than using it."""
    return {name: make(kind | None) for name, kind in field_types(struct).items() if _is_scalar(kind)}


def _is_scalar(kind: Any) -> bool:
    return get_origin(kind) in (Annotated, Literal) or kind is bool


def _child(path: str, key: str) -> str:
    return f"{path}.{shortened(key)}" if path else shortened(key)


class LenientDecoder:
    """Decodes one body, with a warning for all that it leaves out. ``signals`` are the keys allowed in ``absent``."""

    # All decoders share this. It is only ever replaced whole, so threads need no lock.
    _dialect = Dialect({})

    def __init__(self, make_decoder: Callable[..., Any], signals: Collection[str]) -> None:
        self._signals = signals
        self._make = make_decoder
        self._warnings: list[str] = []
        self._unlisted = 0
        self._unknown: dict[type[Struct], set[str]] = {}
        self.invalid_paths: list[str] = []

    def read(self, body: bytes) -> Report:
        report: Report | None = self._read(body, Report, "")
        if report is None:
            raise ReportError("the body must be an object, not null")
        if self._unknown:
            LenientDecoder._dialect = self._dialect.learn(self._unknown)
        return report

    def warnings(self) -> list[str]:
        return self._warnings + ([f"and {self._unlisted} more"] if self._unlisted else [])

    def _warn(self, path: str, problem: str) -> None:
        if len(self._warnings) < MAX_WARNINGS:
            self._warnings.append(f"{path}: {problem}")
        else:
            self._unlisted += 1

    def _decode(self, raw: _Bytes, kind: Any) -> Any:
        return _decoder(self._make, kind).decode(raw)

    def _read(self, raw: _Bytes, kind: Any, path: str) -> Any:
        origin, scalar, small = get_origin(kind), _is_scalar(kind), len(raw) <= _LARGE_PART
        if scalar or small:
            with contextlib.suppress(msgspec.ValidationError):
                return self._decode(raw, kind | None)
        if scalar:
            return self._scalar(raw, kind, path)
        if origin is list:
            return self._rows(raw, path)
        if origin is dict:
            return self._mapping(raw, kind, path)
        if small:
            with contextlib.suppress(msgspec.ValidationError):
                part, unknown = self._dialect.decode(self._make, raw, kind)
                for key in unknown:
                    self._warn(f"{path}.{key}" if path else key, _UNKNOWN_KEY)
                return part
        return self._struct(raw, kind, path)

    def _open(self, raw: _Bytes, path: str) -> dict[str, Raw]:
        count = 0

        def key(_: type, value: Any) -> _Key:
            nonlocal count
            count += 1
            if count > MAX_KEYS:
                raise OverflowError
            if not isinstance(value, str):
                raise TypeError
            return _Key(value)

        try:
            children = self._make(dict[_Key, Raw], dec_hook=key).decode(raw)
        except OverflowError:
            raise ReportTooLargeError(f"{path or 'the body'}: an object may have {MAX_KEYS} keys at most") from None
        except msgspec.ValidationError:
            raise ReportError(f"{path or 'the body'}: must be an object with text keys") from None
        return {str(name): child for name, child in children.items()}

    def _struct(self, raw: _Bytes, kind: type[Struct], path: str) -> Struct | None:
        fields, children = field_types(kind), self._open(raw, path)
        decoders = _field_decoders(self._make, kind)
        aliases = [(key, name) for (owner, key), name in ALIASES.items() if owner is kind]
        values: dict[str, Any] = {}
        for key, name in (*zip(fields, fields, strict=True), *aliases):
            if (child := children.pop(key, None)) is None:
                continue
            if name not in decoders:
                value = self._read(child, fields[name], _child(path, key))
            else:
                try:
                    value = decoders[name].decode(child)
                except msgspec.ValidationError:
                    value = self._scalar(child, fields[name], _child(path, key))
            if value is not None:
                values.setdefault(name, value)
        for key in sorted(children):
            self._warn(_child(path, key), _UNKNOWN_KEY)
        if children and len(seen := self._unknown.setdefault(kind, set())) <= MAX_LEARNED_KEYS:
            seen.update(children)
        if kind is CacheLayerResidencyReport and "global_layer" not in values:
            return None
        return kind(**values)

    def _mapping(self, raw: _Bytes, kind: Any, path: str) -> dict[str, Any]:
        key_kind, value_kind = get_args(kind)
        known = self._signals if key_kind == SignalName else get_args(key_kind)
        values = {}
        warned = len(self._warnings) + self._unlisted
        for key, child in self._open(raw, path).items():
            if key_kind == Name:
                self._check_name(key, _child(path, key))
            elif key not in known:
                self._warn(_child(path, key), f"{_UNKNOWN_KEY}; known are {', '.join(known)}")
                continue
            if (value := self._read(child, value_kind, _child(path, key))) is not None:
                values[key] = value
        if key_kind == HitTier and len(self._warnings) + self._unlisted > warned:
            self.invalid_paths.append(f"{path}.*")
            self._warn(path, "left out whole, as the other tiers alone would give a false hit ratio")
            return {}
        return values

    def _rows(self, raw: _Bytes, path: str) -> list[CacheLayerResidencyReport]:
        try:
            shells = self._decode(raw, list[_RowShell])
        except msgspec.ValidationError as error:
            where = str(error).partition(" - at `$")[2].rstrip("`")
            raise ReportError(f"{path}{where}: per_layer must be a list of {{global_layer, stats}} objects") from None
        check_row_count(shells)
        rows = []
        for position, (shell, child) in enumerate(zip(shells, self._decode(raw, list[Raw]), strict=True)):
            if bytes(shell.global_layer) in (b"null", b"\xc0"):
                raise ReportError(f"{path}[{position}].global_layer: a row needs its layer's number, not null")
            rows.append(self._read(child, CacheLayerResidencyReport, f"{path}[{position}]"))
        return [row for row in rows if row is not None]

    def _scalar(self, raw: _Bytes, kind: Any, path: str) -> Any:
        if kind in _RANGES:
            return self._number(raw, kind, path)
        if kind is bool:
            raise ReportError(f"{path}: must be true or false")
        try:
            text = self._decode(raw, str)
        except msgspec.ValidationError:
            raise ReportError(f"{path}: must be a string, also where it holds a number") from None
        if kind == Name:
            return self._check_name(text, path)
        return self._warn(path, f"{shortened(text)!r} is ignored; known are {', '.join(get_args(kind))}")

    def _check_name(self, name: str, path: str) -> None:
        if len(name) > MAX_NAME_LENGTH:
            raise ReportError(f"{path}: {len(name)} characters long, and the limit is {MAX_NAME_LENGTH}")

    def _number(self, raw: _Bytes, kind: Any, path: str) -> float | None:
        highest, wanted = _RANGES[kind]
        try:
            value = self._decode(raw, int | float | RustDuration if kind == Seconds else int | float)
        except msgspec.ValidationError as error:
            if "out of range" not in str(error):
                raise ReportError(f"{path}: must be {wanted} ({error})") from None
            value = float("inf")
        if isinstance(value, RustDuration):
            sound = 0 <= value.secs <= MAX_COUNT and 0 <= value.nanos <= MAX_COUNT
            value = value.secs + value.nanos / 1e9 if sound else float("nan")
        if not 0 <= value <= highest:
            if len(self.invalid_paths) < MAX_WARNINGS:
                self.invalid_paths.append(path)
            self._warn(path, f"{shortened(value)} is out of range and left out; it must be {wanted}")
            return None
        if kind != Count:
            return float(value)
        if value % 1:
            raise ReportError(f"{path}: must be {wanted}, not {value}")
        return int(value)
