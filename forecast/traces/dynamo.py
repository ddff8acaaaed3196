"""NVIDIA Dynamo's request traces: events, of which each ``request_end`` has a prompt's length and block hashes."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from .shared.context import Arrival, Blocks, TraceContext
from .shared.id_rows import ids_fit
from .shared.records import BlockSize, Record, TokenCount

_EXAMPLE = (
    '{"event_type": "request_end", "request": '
    '{"replay": {"trace_block_size": 16, "input_length": 20, "input_sequence_hashes": [7, 8]}}}'
)


class _ReplayHashes(Struct):
    """A prompt, with a hash for each block, the last and partial one included."""

    trace_block_size: BlockSize
    input_length: TokenCount
    input_sequence_hashes: list[int | str]


class _EndedRequest(Struct):
    """A request's facts. Dynamo leaves out those that it does not know."""

    model: str | None = None
    request_received_ms: float | None = None
    replay: _ReplayHashes | None = None


class _TraceEvent(Struct):
    """Any event. Those of tools and of payloads have no ``request``."""

    event_type: str
    request: _EndedRequest | None = None


def matches(fields: dict[str, Any]) -> bool:
    event = _unwrapped(fields)
    return "event_type" in event and (str(event.get("schema")).startswith("dynamo.") or "request_end" in event.values())


def read(records: Iterator[Record], context: TraceContext) -> Iterator[Blocks]:
    """The requests in the order in which they arrived. Dynamo writes them in the order in which they ended."""
    arrivals, models, time = [], set(), 0.0
    for record in records:
        event = record.parse(_TraceEvent, _EXAMPLE, _unwrapped(record.fields))
        if event.event_type != "request_end":
            continue
        if (request := event.request) is None or (replay := request.replay) is None:
            context.note("A request without replay hashes is left out", record)
            continue
        context.require_block_size(size := replay.trace_block_size, record)
        hashes, length = replay.input_sequence_hashes, replay.input_length
        if not ids_fit(length, len(hashes), size):
            raise record.error(f"{length} tokens do not make {len(hashes)} blocks of {size}. Remove this record")
        if request.request_received_ms is None:
            context.note("A request without request_received_ms keeps its place in the file", record)
        else:
            time = request.request_received_ms
        if request.model:
            models.add(request.model)
        arrivals.append(Arrival.of(time, context.tree.keys(hashes), length))
    if not arrivals:
        raise ValueError(
            "the trace has no request_end event with replay hashes. Add request_end to DYN_REQUEST_TRACE_RECORDS, "
            "or read its request_payload events with --format openai"
        )
    context.note_models(models)
    yield from context.replay(arrivals)


def _unwrapped(fields: dict[str, Any]) -> dict[str, Any]:
    """The file sink puts each event in an envelope, and other sinks do not."""
    return event if isinstance(event := fields.get("event"), dict) else fields
