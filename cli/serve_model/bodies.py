"""What a request's body may hold. transformers checks only the names of its fields."""

import inspect
import json
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType
from transformers import PreTrainedTokenizerBase

from .errors import ApiError

_Text = Annotated[str, Meta(min_length=1)]
_Count = Annotated[int, Meta(ge=1)]
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]
_Bias = dict[Annotated[str, Meta(pattern=r"^[0-9]{1,9}$")], Annotated[float, Meta(ge=-100, le=100)]]

# Fields that transformers would ignore although they ask for another answer, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "background": (False,),
    "best_of": (1,),
    "conversation": (),
    "echo": (False,),
    "functions": ([],),
    "logprobs": (False,),
    "n": (1,),
    "presence_penalty": (0,),
    "previous_response_id": (),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "text": ({}, {"format": {"type": "text"}}),
    "tool_choice": ("auto",),
    "top_logprobs": (0,),
    # transformers' own field. It can give generate any argument, such as another cache or code to download.
    "generation_config": (),
}
# chat_template_kwargs is for a template's variables. These names would change how the prompt is made instead.
_NOT_VARIABLES = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters)


class _TextPart(msgspec.Struct):
    """A part of a message. Only text is taken, so no request can name a URL or a file to read."""

    type: Literal["text", "input_text", "output_text"]
    text: str


class _ChatMessage(msgspec.Struct):
    """A message of a chat."""

    role: str
    content: str | list[_TextPart] | None = None


class _InputItem(msgspec.Struct):
    """An item of the Responses API's ``input``."""

    type: Literal["message", "input_text", "reasoning", "function_call", "function_call_output"] = "message"
    content: Any = None
    output: str | list[_TextPart] | None = None

    def __post_init__(self) -> None:
        if self.type == "message":
            msgspec.convert(self.content, str | list[_TextPart])


class RequestBody(msgspec.Struct, kw_only=True):
    """The fields that all routes have."""

    unsupported: ClassVar = _UNSUPPORTED

    cache_salt: _Text | UnsetType = UNSET  # Neither empty nor null, which would put a tenant among those with no salt.
    model: str | None = None
    stream: bool | None = None
    stream_options: dict[str, bool | None] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None

    @property
    def token_limit(self) -> int | None:
        """The most tokens that the client wants in the answer, if it said."""
        raise NotImplementedError


class _CompletionFields(RequestBody, kw_only=True):
    """The fields that chat and text completions have."""

    max_tokens: _Count | None = None
    frequency_penalty: Annotated[float, Meta(gt=-1, le=2)] | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens


class CompletionBody(_CompletionFields, kw_only=True):
    """A request to ``/v1/completions``."""

    unsupported: ClassVar = _UNSUPPORTED | {"logit_bias": ({},), "logprobs": ()}

    prompt: _Text


class ChatBody(_CompletionFields, kw_only=True):
    """A request to ``/v1/chat/completions``."""

    messages: Annotated[list[_ChatMessage], Meta(min_length=1)]
    max_completion_tokens: _Count | None = None
    logit_bias: _Bias | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if names := _NOT_VARIABLES.intersection(self.chat_template_kwargs or ()):
            raise ValueError(f"chat_template_kwargs takes only the template's variables, and {min(names)} is not one")

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class ResponsesBody(RequestBody, kw_only=True):
    """A request to ``/v1/responses``."""

    input: str | Annotated[list[_InputItem], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: _Count | None = None
    tools: list[dict[str, Any]] | None = None
    parallel_tool_calls: bool = False
    prompt: None = None  # A prompt that is stored at OpenAI.

    @property
    def token_limit(self) -> int | None:
        return self.max_output_tokens


def prompt_text(body: dict[str, Any]) -> str:
    """All strings from which a template could make the prompt."""
    fields = ("prompt", "messages", "input", "instructions", "tools", "chat_template_kwargs")
    texts, left = [], [body.get(name) for name in fields]
    for value in left:
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, list | dict):
            left += value.values() if isinstance(value, dict) else value
    return "\n".join(texts)


def check_body(body: dict[str, Any], kind: type[RequestBody]) -> RequestBody:
    for name, harmless in kind.unsupported.items():
        if body.get(name) not in (None, *harmless):
            raise ApiError(f"this server does not support {name}: leave it out", code="unsupported_parameter")
    try:
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        raise ApiError("the request has a string that is not valid Unicode") from None
    except ValueError:
        raise ApiError("the request has a number that is not finite") from None
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        hint = ". This server takes only text" if str(error).startswith("Invalid enum") else ""
        raise ApiError(f"the request is not valid: {error}{hint}") from None
