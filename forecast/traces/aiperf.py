"""AIPerf's multi-turn traces: Mooncake's rows with a ``session_id``, where a row holds only its turn's new input."""

from collections.abc import Hashable, Iterator
from itertools import groupby
from typing import Annotated, Any

from msgspec import Meta, Struct

from .shared import text
from .shared.context import Arrival, Blocks, TraceContext
from .shared.id_rows import read_ids
from .shared.prefix_tree import PrefixTree
from .shared.records import Record

BLOCK_TOKENS = 512
_EXAMPLE = '{"session_id": "a", "input_length": 700, "output_length": 50, "hash_ids": [0, 1]}'
_ENOUGH_LATER_TURNS = 200
_WHOLE_PROMPTS = "message_array_with_responses"

# A length without ids is made into blocks here, so it needs a bound.
_Length = Annotated[int, Meta(ge=0, le=2**24)]


class _Turn(Struct):
    """One row. ``timestamp`` is its time, and ``delay`` the wait after the turn before it, both in milliseconds."""

    session_id: int | str | None = None
    input_length: _Length | None = None
    output_length: _Length | None = None
    text_input: str | None = None
    hash_ids: list[int | str] | None = None
    timestamp: float | None = None
    delay: float | None = None
    context_mode: str | None = None


class _History:
    """The tokens of a session so far, cut into blocks.

    A turn seldom ends where a block does, so later ids straddle blocks. Such a block is named by the pieces it holds.
    """

    def __init__(self, tree: PrefixTree, block_tokens: int) -> None:
        self._tree, self._block_tokens = tree, block_tokens
        self._last_full: Hashable = None
        self._pieces: list[tuple[Hashable, int, int]] = []
        self._tokens = 0

    def add(self, name: Hashable, length: int) -> None:
        start = 0
        while start < length:
            stop = min(length, start + self._block_tokens - self._tokens % self._block_tokens)
            self._pieces.append((name, start, stop))
            self._tokens += stop - start
            start = stop
            if not self._tokens % self._block_tokens:
                self._last_full, self._pieces = self._last_key(), []

    def as_prompt(self, time: float) -> Arrival:
        return Arrival(time, self._last_key(), -(-self._tokens // self._block_tokens), self._tokens)

    def _last_key(self) -> Hashable:
        match self._pieces:
            case []:
                return self._last_full
            case [(name, 0, _)]:
                return self._tree.keys([name], self._last_full)[0]
        return self._tree.keys([tuple(self._pieces)], self._last_full)[0]


def matches(fields: dict[str, Any]) -> bool:
    """Rows that have ids are told from Mooncake's by ``holds_turns``."""
    return "text_input" in fields or ("session_id" in fields and "input_length" in fields)


def holds_turns(records: Iterator[Record]) -> bool:
    """Whether rows hold only new input. Other tools write whole prompts, which begin as their session's last did."""
    beginnings: dict[str, object] = {}
    later = repeating = 0
    for record in records:
        session, ids = record.fields.get("session_id"), record.fields.get("hash_ids")
        if session is None:
            continue
        if mode := record.fields.get("context_mode"):
            return bool(mode != _WHOLE_PROMPTS)
        if not isinstance(ids, list):
            return True
        if str(session) in beginnings:
            later += 1
            repeating += beginnings[str(session)] == ids[:1]
            if later == _ENOUGH_LATER_TURNS:
                break
        beginnings[str(session)] = ids[:1]
    # New input all but never repeats a beginning, while whole prompts may often change theirs, as an agent's do.
    return repeating < later / 10


def read(records: Iterator[Record], context: TraceContext) -> Iterator[Blocks]:
    """Each turn's prompt: its session's earlier inputs and replies, and then its own input."""
    context.note(
        "A row is read as one turn, which follows its session's earlier inputs and replies. "
        "If rows hold whole prompts, give --format mooncake"
    )
    latest: dict[Hashable, tuple[_History, _Turn, float]] = {}
    arrivals, sessions, timed = [], [], True
    for record in records:
        turn = record.parse(_Turn, _EXAMPLE)
        inputs = _inputs(turn, record, context)
        session = object() if turn.session_id is None else turn.session_id
        history, before, time = latest.get(session, (None, None, 0.0))
        if history is None or before is None or turn.context_mode == _WHOLE_PROMPTS:
            history = _History(context.tree, context.block_size(BLOCK_TOKENS))
        elif turn.context_mode != "deltas_with_responses":
            if before.output_length is None:
                context.note("A turn that follows one without output_length is counted without that reply", record)
            else:
                history.add(object(), before.output_length)
        for name, length in inputs:
            history.add(name, length)
        timed &= turn.timestamp is not None or (before is not None and turn.delay is not None)
        time = time + (turn.delay or 0) if turn.timestamp is None else turn.timestamp
        latest[session] = history, turn, time
        arrivals.append(history.as_prompt(time))
        sessions.append(session)

    # Delays leave out the time that replies take, so a file that interleaves its sessions knows their order better.
    one_by_one = 1 < len(latest) == sum(1 for _ in groupby(sessions)) < len(sessions)
    if one_by_one and timed:
        context.note("The file lists one session after another, so its turns are put in order by timestamp and delay")
        yield from context.replay(arrivals)
        return
    if one_by_one:
        context.note(
            "Not every turn has a time, so sessions are replayed one after another. "
            "Sessions that overlap need a larger cache"
        )
    yield from context.replay([arrival._replace(time=0) for arrival in arrivals])


def _inputs(turn: _Turn, record: Record, context: TraceContext) -> list[tuple[Hashable, int]]:
    """The pieces of a turn's input, each with a name and a length. What has no id is like nothing else."""
    if turn.text_input is not None:
        context.note("Each text_input is counted as it stands, without a chat template")
        context.block_size(text.BLOCK_TOKENS)
        found = text.tokenized([text.LoggedPrompt(record, turn.text_input)], context)
        return [(("token", token), 1) for _, tokens in found for token in tokens]
    if not turn.hash_ids and turn.input_length is not None:
        context.note("Input without hash_ids is taken to share nothing with other sessions", record)
        return [(object(), turn.input_length)]
    ids, length = read_ids(record, context, BLOCK_TOKENS)
    size = context.block_size(BLOCK_TOKENS)
    return [
        (name, min(size, length - start)) for name, start in zip([*ids, object()], range(0, length, size), strict=False)
    ]
