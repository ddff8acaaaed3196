"""The one model that the server has, with its engine and the threads that run its requests."""

import logging
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self
from weakref import WeakSet

import click
import torch

from ...engine import BudgetError, CacheEngine, RequestCancelledError, RequestHandle
from ..engine_options import engine_errors
from ..models import check_ids, context_limit
from .answer_format import config_for_parser
from .errors import ApiError

logger = logging.getLogger(__name__)

# Each request has a thread while it runs or waits in the engine's queue. Any more wait for a thread.
_THREADS = 64
_SLICE_CHARACTERS = 1 << 16
_TOO_LONG = "context_length_exceeded"


class LengthLimit(NamedTuple):
    """The most tokens that a prompt and its answer may have together, and a sentence that says what sets it."""

    tokens: int
    description: str


class _NewTokens:
    """A streamer for ``generate``, which passes on each token after the prompt."""

    def __init__(self, on_token: Callable[[int], None]) -> None:
        self._on_token, self._past_prompt = on_token, False

    def put(self, tokens: torch.Tensor) -> None:
        if self._past_prompt:
            for token in tokens.flatten().tolist():
                self._on_token(token)
        self._past_prompt = True

    def end(self) -> None:
        pass


class ServedModel:
    """A model on its engine. Leaving its ``with`` block ends the requests that are left."""

    def __init__(self, name: str, model: Any, tokenizer: Any, engine: CacheEngine) -> None:
        self.name, self.model, self.tokenizer, self._engine = name, model, tokenizer, engine
        tokenizer.model_max_length = sys.maxsize  # It would warn of errors from a prompt that is then refused.
        self.config_for_parser = config_for_parser(model.config, tokenizer)
        self.threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="kvgauge-request")
        self.device_failed = False
        self._handles: WeakSet[RequestHandle] = WeakSet()
        limits = {
            "the model's context is limited to": context_limit(model),
            "the cache's budgets limit a request to": engine.max_sequence_tokens(),
        }
        self.limit = min(
            (
                LengthLimit(tokens, f"{words} {tokens} tokens, prompt and answer together")
                for words, tokens in limits.items()
                if tokens is not None
            ),
            default=None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel_all()
        self.threads.shutdown(cancel_futures=True)

    def new_handle(self) -> RequestHandle:
        self._handles.add(handle := RequestHandle())
        return handle

    def cancel_all(self) -> None:
        for handle in self._handles:
            handle.cancel()

    def refuse_if_far_too_long(self, text: str) -> None:
        """Tokenizing megabytes at once would hold up other requests, and take gigabytes. So this stops early.

        A template may leave some of the text out, so anything near the limit is left for the exact check.
        """
        if self.limit is None or len(text) <= _SLICE_CHARACTERS:
            return
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            tokens += len(self.tokenizer.encode(text[start : start + _SLICE_CHARACTERS], add_special_tokens=False))
            if tokens > 2 * self.limit.tokens:
                problem = f"the prompt has more than {self.limit.tokens} tokens, and {self.limit.description}"
                raise ApiError(f"{problem}: shorten it", code=_TOO_LONG)

    def answer_length(self, prompt: int, wanted: int | None, default: int) -> int:
        """How many tokens may follow a prompt of this length. Only ``default`` is shortened to fit."""
        if not prompt:
            raise ApiError("the prompt has no tokens")
        if self.limit is None:
            return wanted or default
        room = self.limit.tokens - prompt
        if room < 1:
            raise ApiError(f"the prompt has {prompt} tokens, and {self.limit.description}: shorten it", code=_TOO_LONG)
        if wanted and wanted > room:
            raise ApiError(
                f"the prompt has {prompt} tokens and the answer may have {wanted}, and {self.limit.description}: "
                f"shorten the prompt, or ask for at most {room}",
                code=_TOO_LONG,
            )
        return wanted or min(default, room)

    def generate(self, ids: torch.Tensor, arguments: dict[str, Any], on_token: Callable[[int], None]) -> None:
        """Run one request in this thread. ``arguments`` are the engine's. Any failure is raised as an ``ApiError``."""
        try:
            check_ids(self.model, ids)
            ids = ids.to(self.model.device)
            self._engine.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                tokenizer=self.tokenizer,
                streamer=_NewTokens(on_token),
                **arguments,
            )
        except Exception as error:
            raise self._for_the_client(error) from None

    def _for_the_client(self, error: Exception) -> ApiError:
        if isinstance(error, RequestCancelledError):  # Only a client that has not hung up can read this.
            return ApiError("the server is shutting down: send the request again", 503)
        if isinstance(error, BudgetError):
            try:
                with engine_errors():
                    raise error
            except click.ClickException as in_flags:
                return ApiError(in_flags.message, code=_TOO_LONG)
        if isinstance(error, ValueError | click.ClickException):  # That is how generate refuses a setting.
            return ApiError(str(error))
        # After an error in a kernel, CUDA fails every call until the process ends.
        self.device_failed |= isinstance(error, torch.AcceleratorError)
        logger.error("a request failed", exc_info=error)
        return ApiError("the request failed, and the server's log says why", 500)
