"""ShareGPT's conversations. Each is replayed as the requests that would have produced it, one for each reply."""

import json
from collections.abc import Iterator
from typing import Any

from .shared.chat import ChatRequest
from .shared.context import Blocks, TraceContext
from .shared.records import Record
from .shared.text import LoggedPrompt, text_blocks

_EXAMPLE = '{"conversations": [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}]}'
_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}


def matches(fields: dict[str, Any]) -> bool:
    return any(isinstance(fields.get(name), list) for name in ("conversations", "conversation"))


def read(records: Iterator[Record], context: TraceContext) -> Iterator[Blocks]:
    context.note(
        "Conversations have no times, so they are replayed one after another. Those that overlap need a larger cache"
    )
    return text_blocks((prompt for record in records for prompt in _prompts(record, context)), context)


def _prompts(record: Record, context: TraceContext) -> Iterator[LoggedPrompt]:
    fields = record.fields
    turns = next((fields[name] for name in ("conversations", "conversation", "messages") if name in fields), None)
    if not isinstance(turns, list):
        raise record.error(f"it has no list of turns. A record of this format looks like {_EXAMPLE}")
    messages = [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
    messages += [_message(turn, record) for turn in turns]
    roles = [message["role"] for message in messages]
    # A request is sent when the assistant is to speak next, also after a question that has no answer yet.
    ends = [
        end
        for end, (role, following) in enumerate(zip(roles, [*roles[1:], "assistant"], strict=False), 1)
        if role in ("user", "tool") and following == "assistant"
    ]
    if not ends:
        context.note("A conversation without a user's turn is left out", record)
    tools = _tools(record)
    for end in ends:
        yield LoggedPrompt(record, record.parse(ChatRequest, _EXAMPLE, {"messages": messages[:end], "tools": tools}))


def _message(turn: object, record: Record) -> dict[str, Any]:
    match turn:
        case {"from": str(speaker), "value": content}:
            message = {"content": content}
        case {"role": str(speaker), **rest}:
            message = {"content": None, **{str(name): value for name, value in rest.items()}}
        case _:
            raise record.error(f"each turn needs `from` and `value`. A record of this format looks like {_EXAMPLE}")
    if speaker.lower() not in _ROLES:
        raise record.error(f"a turn is from {speaker!r}: rename that to human, gpt, system or tool")
    return {"role": _ROLES[speaker.lower()], **message}


def _tools(record: Record) -> object:
    """Training sets keep the list of tools as a string of JSON."""
    tools = record.fields.get("tools") or None
    try:
        return json.loads(tools) if isinstance(tools, str) else tools
    except (ValueError, RecursionError):
        raise record.error("its tools must be a JSON list, or a string that holds one") from None
