"""The agent traces of WEKA's kv-cache-tester: one object for each conversation, with its sub-agents nested in it."""

from collections.abc import Hashable, Iterator
from typing import Any, Literal

from msgspec import Struct, field

from .shared.context import Arrival, Blocks, TraceContext
from .shared.records import BlockSize, Record, TokenCount

_EXAMPLE = '{"block_size": 64, "requests": [{"t": 0.0, "in": 130, "hash_ids": [1, 2]}]}'


class _AgentStep(Struct):
    """A request, or a sub-agent with ``requests`` of its own. ``t`` is in seconds. Only full blocks have ids."""

    t: float
    model: str | None = None
    tokens: TokenCount | None = field(name="in", default=None)
    hash_ids: list[int | str] | None = None
    requests: "list[_AgentStep] | None" = None


class _AgentTrace(Struct):
    """One conversation. ``hash_id_scope`` says how far its ids hold: in all traces, in this one, or in one agent."""

    block_size: BlockSize
    requests: list[_AgentStep]
    hash_id_scope: Literal["global", "local", "per_context"] | None = None


def matches(fields: dict[str, Any]) -> bool:
    return "requests" in fields and "block_size" in fields


def read(records: Iterator[Record], context: TraceContext) -> Iterator[Blocks]:
    """The requests of all conversations in order of time. Each counts its time from 0, so they start together."""
    arrivals, models, conversations = [], set(), 0
    for record in records:
        trace = record.parse(_AgentTrace, _EXAMPLE)
        context.require_block_size(trace.block_size, record)
        conversations += 1
        scope = None if trace.hash_id_scope == "global" else object()
        agents_share_ids = trace.hash_id_scope in ("global", "local")
        for step, time, agent_scope in _flatten(trace.requests, 0, scope, agents_share_ids):
            if step.tokens is None:
                raise record.error(f"the request at t = {step.t:g} has no `in`, which is the length of its prompt")
            ids = (step.hash_ids or [])[: -(-step.tokens // trace.block_size)]
            if len(ids) < step.tokens // trace.block_size:
                context.note("Where a request has fewer ids than blocks, the other blocks count as misses", record)
            if step.model:
                models.add(step.model)
            arrivals.append(Arrival.of(time, context.tree.keys(ids, agent_scope), step.tokens))
    if arrivals and not any(arrival.blocks for arrival in arrivals):
        raise ValueError("no request in the trace has hash_ids, so it does not show which prompts share a prefix")
    if conversations > 1:
        context.note(f"All {conversations:,} conversations start together. Fewer at a time need a smaller cache")
    context.note_models(models)
    yield from context.replay(arrivals)


def _flatten(
    steps: list[_AgentStep], offset: float, scope: Hashable, agents_share_ids: bool
) -> Iterator[tuple[_AgentStep, float, Hashable]]:
    """Each request, with its time in the conversation and the scope of its ids."""
    for step in steps:
        if step.requests is None:
            yield step, offset + step.t, scope
        elif step.requests:
            # Some writers count a sub-agent's time from its own start, and some from the conversation's.
            start, first = offset + step.t, min(inner.t for inner in step.requests)
            inner_offset = start if first < start / 2 else 0
            yield from _flatten(step.requests, inner_offset, scope if agents_share_ids else object(), agents_share_ids)
