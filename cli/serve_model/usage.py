"""Adding the count of cached tokens to the answers that transformers has written."""

import json
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

from .generation import RequestGeneration


def with_cached_tokens(answer: dict[str, Any], generation: RequestGeneration) -> dict[str, Any]:
    """``answer`` is a whole answer of any route, or the event of a stream that has the usage."""
    usage = answer.get("response", answer)["usage"]
    # transformers fills the details of the Responses API with zeros that it has not counted.
    for name in ("input_tokens_details", "output_tokens_details"):
        usage.pop(name, None)
    if (reused := generation.handle.reused_tokens) is not None:
        usage["input_tokens_details" if "input_tokens" in usage else "prompt_tokens_details"] = {
            "cached_tokens": reused
        }
    return answer


async def finished_stream(
    chunks: AsyncIterable[Any], generation: RequestGeneration, ends_in_done: bool
) -> AsyncIterator[str]:
    """transformers' events, with the cached tokens, and with an error and an end in the form that OpenAI gives them."""
    async for chunk in chunks:
        # Inside the model's text, a quotation mark is escaped. So neither pattern can match there.
        if '"usage":{' in chunk:
            yield _event(with_cached_tokens(json.loads(chunk.removeprefix("data: ")), generation))
        elif generation.error and 'data: {"error"' in chunk:
            yield chunk.partition('data: {"error"')[0] + _event(generation.error.body())
        else:
            yield chunk
    if ends_in_done:
        yield "data: [DONE]\n\n"


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"
