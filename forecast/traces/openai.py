"""Logs of requests to an OpenAI-compatible server: chat and completion bodies, bare or wrapped as in a batch file."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from .shared.chat import ChatRequest
from .shared.context import Blocks, TraceContext
from .shared.records import Record
from .shared.text import LoggedPrompt, text_blocks

_EXAMPLE = '{"messages": [{"role": "user", "content": "Hello"}]} or {"prompt": "Hello"}'
# Where batch files, proxies, AIPerf and Dynamo put a request's body.
_WRAPPERS = ("body", "request", "request_body", "payload", "event")
_MAX_WRAPPERS = 4

_TokenId = Annotated[int, Meta(ge=0, lt=2**32)]


class _LoggedBody(Struct):
    """The fields of a body beside those of a chat. ``prompt`` is one prompt or several, as text or as token ids."""

    model: str | None = None
    cache_salt: str | None = None
    prompt: str | list[_TokenId | str | list[_TokenId]] | None = None


def matches(fields: dict[str, Any]) -> bool:
    return _find_body(fields) is not None


def read(records: Iterator[Record], context: TraceContext) -> Iterator[Blocks]:
    """The requests in the file's order."""
    return text_blocks(_prompts(records, context), context)


def _prompts(records: Iterator[Record], context: TraceContext) -> Iterator[LoggedPrompt]:
    models = set()
    for record in records:
        if (fields := _find_body(record.fields)) is None:
            context.note("A record with neither messages nor a prompt is left out", record)
            continue
        body = record.parse(_LoggedBody, _EXAMPLE, fields)
        if body.model:
            models.add(body.model)
        contents = _completions(body, record) if fields.get("messages") is None else [_chat(fields, record, context)]
        yield from (LoggedPrompt(record, content, body.cache_salt) for content in contents)
    context.note_models(models)


def _find_body(value: object, depth: int = 0) -> dict[str, Any] | None:
    if isinstance(value, str):  # A proxy logs the body as the string that it received.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None
    if not isinstance(value, dict) or depth > _MAX_WRAPPERS:
        return None
    if value.get("messages") is not None or value.get("prompt") is not None:
        return value
    return next(filter(None, (_find_body(value.get(name), depth + 1) for name in _WRAPPERS)), None)


def _chat(fields: dict[str, Any], record: Record, context: TraceContext) -> ChatRequest:
    if fields.get("assistant_responses") == "live":
        raise record.error("its prompt includes replies that AIPerf gets at run time: give a log of the whole requests")
    chat = record.parse(ChatRequest, _EXAMPLE, fields)
    if chat.messages and chat.messages[-1].get("role") == "assistant" and not chat.continue_final_message:
        context.note(
            "A chat that ends in a reply is read as one request. For a request at each turn, give --format sharegpt",
            record,
        )
    if system := fields.get("system"):  # Anthropic's API keeps the system prompt beside the messages.
        chat.messages.insert(0, {"role": "system", "content": system})
    return chat


def _completions(body: _LoggedBody, record: Record) -> list[str | list[int]]:
    items = body.prompt if isinstance(body.prompt, list) else [body.prompt or ""]
    ids = [item for item in items if isinstance(item, int)]
    if 0 < len(ids) < len(items):
        raise record.error("a prompt must be text, a list of token ids, or a list of either")
    return [ids] if ids else [item for item in items if not isinstance(item, int)]
