"""The wire format: one report as JSON or MessagePack."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, cast

import msgspec

from ..common.files import to_utf8
from .errors import ReportError, ReportTooLargeError
from .layers import fold_layers
from .lenient_decode import LenientDecoder, check_row_count
from .tiers import TIERS
from .types import Report, SignalName

MAX_GPUS = 128

Format = Literal["json", "msgpack"]
CONTENT_TYPES: dict[Format, str] = {"json": "application/json", "msgpack": "application/msgpack"}


# The signals of wire format 1, and the values that make each of them invalid by being out of range. These let a sender
# decode a report without the collectors. The sidecar passes its own signals instead, so a new one needs no line here.
FORMAT_SIGNALS: dict[str, Sequence[str]] = {
    "usage": ["schedule.cache_usage"],
    "capacity": ["tiers.*.capacity_*"],
    "residency": [
        "tiers.*.resident_ratio",
        "residency.current_*_bytes",
        "remote.current_bytes",
        *(f"residency.{tier}_blocks" for tier in TIERS),
    ],
    "prefix_hits": ["prefix_cache.query_tokens", "prefix_cache.hit_tokens.*"],
    "forecast": ["forecast.query_tokens", "forecast.hit_tokens.*"],
    "miss_causes": ["misses.query_tokens", "misses.tokens.*"],
    "gpu": ["gpus.*.memory_*_bytes", "gpus.*.utilization_ratio"],
}


class Decoded(NamedTuple):
    """A decoded report, and a warning for each value that was left out of it."""

    report: Report
    warnings: list[str]


def encode(report: Report, format: Format = "json") -> bytes:
    """``report`` on the wire. Values that are ``None`` are left out."""
    if format == "json":
        return msgspec.json.encode(report, enc_hook=_plain_number)
    return msgspec.msgpack.encode(report, enc_hook=_plain_number)


def decode(body: bytes, format: Format = "json") -> Decoded:
    """The report in ``body``, without any value that is out of range or unknown. The warnings name those values.

    Raises ``ReportError`` if the report cannot be taken at all.
    """
    return decode_with_signals(body, format, FORMAT_SIGNALS)


def decode_with_signals(body: bytes, format: Format, signals: Mapping[str, Sequence[str]]) -> Decoded:
    """``decode``, given the name of each signal and the patterns of its report paths."""
    if body.startswith(b"\x1f\x8b"):
        raise ReportError("the body is gzip: send it with Content-Encoding: gzip")
    if format == "msgpack" and body.startswith(b"{"):
        raise ReportError("the body is not MessagePack; if it is JSON, send it as application/json")
    decoder = LenientDecoder(msgspec.json.Decoder if format == "json" else msgspec.msgpack.Decoder, signals)
    try:
        report = decoder.read(to_utf8(body) if format == "json" else body)
    except ReportError:
        raise
    except RecursionError:
        raise ReportError("the body is nested too deeply to be a report") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise ReportError(_unparseable(body, format, error)) from None

    if not report.source:
        raise ReportError('source: missing; name the sender, as in {"source": "worker-0"}')
    # Prometheus treats an empty label as no label, so the two must be one identity here too.
    report.dp_rank = report.dp_rank or None
    if report.gpus and len(report.gpus) > MAX_GPUS:
        raise ReportTooLargeError(f"gpus: {len(report.gpus)} cards, and the limit is {MAX_GPUS}; send the source's own")
    if report.gpus and "" in report.gpus:
        raise ReportError("gpus: a key is empty; name each card by its UUID")
    if report.residency and report.residency.per_layer:
        _check_rows(report.residency.per_layer)
        fold_layers(report.residency)
    for signal, patterns in signals.items():
        if any(fnmatchcase(path, pattern) for path in decoder.invalid_paths for pattern in patterns):
            report.absent = {**(report.absent or {}), cast(SignalName, signal): "invalid"}
    return Decoded(report, decoder.warnings())


def _plain_number(value: Any) -> Any:
    """Convert a NumPy or torch scalar, which senders use as often as they use ints."""
    if hasattr(value, "item"):
        return value.item()
    raise TypeError(f"a report cannot hold a {type(value).__name__}")


def _unparseable(body: bytes, format: Format, error: Exception) -> str:
    if not body.strip():
        return "the body is empty: send one report"
    if format == "msgpack":
        return f"the body is not valid MessagePack: {error}"
    if 0x80 <= body[0] <= 0x8F or body[0] == 0xDE:
        return "the body is not JSON; if it is MessagePack, send it as application/msgpack"
    if isinstance(error, UnicodeError):
        return "the body is not UTF-8 text: send it as UTF-8"
    hint = "; JSON has no NaN or Infinity, so send null" if b"NaN" in body or b"Infinity" in body else ""
    return f"the body is not valid JSON: {error}{hint}"


def _check_rows(rows: list[Any]) -> None:
    check_row_count(rows)
    seen = set()
    for position, row in enumerate(rows):
        if row.global_layer in seen:
            raise ReportError(
                f"residency.per_layer[{position}].global_layer: layer {row.global_layer} has two rows; send one a layer"
            )
        seen.add(row.global_layer)
