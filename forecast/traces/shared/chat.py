"""Writing a chat request out as a server does, with the model's chat template."""

import contextlib
import hashlib
import json
from typing import Any

from msgspec import Struct

from .context import TraceContext
from .records import Record

# These arguments of ``apply_chat_template`` are not variables of the template, so a log must not set them.
_NOT_VARIABLES = ("conversation", "chat_template", "tokenize", "return_assistant_tokens_mask")


class ChatRequest(Struct):
    """The fields of a chat request that decide its prompt."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def render(request: ChatRequest, tokenizer: Any, record: Record, context: TraceContext) -> str | None:
    """The prompt's text, or ``None`` if the template refuses the request, as a server then would."""
    if not tokenizer.chat_template:
        raise record.error("this is a chat, and the tokenizer has no chat template: name the chat model's tokenizer")
    template = str(tokenizer.chat_template)
    if request.tools and "tools" not in template:
        context.note("The chat template has no place for a request's tools, so they take no tokens", record)
    messages = [_for_template(message, template, record, context) for message in request.messages]
    arguments = {
        "tools": request.tools or None,
        "documents": request.documents or None,
        "continue_final_message": bool(request.continue_final_message),
        "add_generation_prompt": request.add_generation_prompt is not False and not request.continue_final_message,
        **({"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}),
        **{name: value for name, value in (request.chat_template_kwargs or {}).items() if name not in _NOT_VARIABLES},
    }
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **arguments))
    except Exception as error:  # A template is a program, and may raise anything.
        reason = str(error).strip().partition("\n")[0][:100].rstrip(".")
        context.note(f"A request that the chat template refuses is left out: {reason}", record)
        return None


def _for_template(message: dict[str, Any], template: str, record: Record, context: TraceContext) -> dict[str, Any]:
    """A message as vLLM hands it to a template: its content is one string, and a call's arguments are an object."""
    if not isinstance(message.get("role"), str):
        raise record.error('each message needs a role, like {"role": "user", "content": "Hello"}')
    content = message.get("content")
    parts = [] if content is None else content if isinstance(content, list) else [content]
    result = {name: value for name, value in message.items() if value is not None and name != "tool_calls"}
    result["content"] = "\n".join(_part_text(part, record, context) for part in parts)
    if result["role"] == "developer" and "developer" not in template:
        result["role"] = "system"
    if (calls := message.get("tool_calls")) and isinstance(calls, list):
        result["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return result


def _part_text(part: object, record: Record, context: TraceContext) -> str:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
    # Only the model's processor knows how many tokens an image takes. A digest at least keeps two images apart.
    context.note("A part that is not text, such as an image, counts as only a few tokens", record)
    return hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()[:8]


def _with_parsed_arguments(call: Any) -> Any:
    match call:
        case {"function": {"arguments": str(text)} as function}:
            with contextlib.suppress(ValueError, RecursionError):
                return {**call, "function": {**function, "arguments": json.loads(text or "{}")}}
    return call
