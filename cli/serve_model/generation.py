"""One request's generation, in the place of the process in which transformers would run the model."""

import asyncio
from contextlib import suppress
from typing import Any

from transformers.cli.serving.model_manager import EngineClient, ModelLoader, ModelManager
from transformers.cli.serving.utils import Detokenizer, GenerationState, prompt_length

from .bodies import RequestBody
from .errors import ApiError
from .sampling import generate_arguments
from .served import ServedModel


class _LoadedAlready(ModelLoader):
    """Gives transformers the parts of the model that it would otherwise load again."""

    def __init__(self, served: ServedModel) -> None:
        self._served = served

    def load_config(self, model_id: str) -> tuple[Any, Any]:
        return self._served.config_for_parser, self._served.model.generation_config

    def load_processor(self, model_id: str) -> Any:
        return self._served.tokenizer


class _NoLengthCheck(GenerationState):
    """Turns transformers' check of the length off. It leaves out the answer and the budgets."""

    def context_length(self, config: Any) -> None:
        return None


class RequestGeneration(EngineClient):
    """What a handler of transformers takes for the model. Each request has its own, which holds its salt and handle."""

    def __init__(self, served: ServedModel, body: RequestBody) -> None:
        super().__init__(served.name, _LoadedAlready(served), _NoLengthCheck())
        self._served, self._body = served, body
        self.handle = served.new_handle()
        self.has_prompt = False  # Whether the handler has made a prompt of the body.
        self.error: ApiError | None = None
        self._tokens: list[int] = []
        self._answered = asyncio.Event()

    async def wait_for_first_token(self) -> None:
        """Raise the error that ended the request before its first token, if one did."""
        await self._answered.wait()
        if self.error and not self._tokens:
            raise self.error

    async def _send_request(self, method: str, args: tuple[Any, ...], streamer: Detokenizer | None = None) -> list[int]:
        """Generate, and return the new tokens. transformers sends streamed and plain requests through here."""
        inputs, settings = args
        served, body, loop = self._served, self._body, asyncio.get_running_loop()
        self.has_prompt = True

        def receive(token: int) -> None:
            self._tokens.append(token)
            self._answered.set()
            if streamer and not self.error:
                try:
                    streamer.put_token(token)
                except Exception as error:  # The parser of reasoning and tool calls raises many kinds.
                    self.error = ApiError(f"cannot parse the model's answer: {error}", 500)
                    self.handle.cancel()

        def on_token(token: int) -> None:
            with suppress(RuntimeError):  # A long forward pass can outlast the server's loop.
                loop.call_soon_threadsafe(receive, token)

        try:
            # This changes the handler's own dictionary, from which it works out the finish_reason.
            default = settings["max_new_tokens"]
            settings["max_new_tokens"] = served.answer_length(prompt_length(inputs), body.token_limit, default)
            arguments = generate_arguments(settings, body, served.model)
            arguments |= {"salt": body.cache_salt or "", "handle": self.handle}
            await loop.run_in_executor(served.threads, served.generate, inputs["input_ids"], arguments, on_token)
        except ApiError as error:
            self.error = self.error or error
        finally:
            self._answered.set()
        if self.error:
            raise self.error
        return self._tokens


class OneModel(ModelManager):
    """A manager that has one model, and loads no other. ``generation`` is the request that it is made for, if any."""

    def __init__(self, served: ServedModel, generation: RequestGeneration | None = None) -> None:
        super().__init__(_LoadedAlready(served))
        self._served, self._generation = served, generation

    def get_engine(self, model: str | None) -> EngineClient:
        if model not in (None, self._served.name):
            raise ApiError(f"this server has only the model {self._served.name}", 404, "model_not_found")
        assert self._generation
        return self._generation

    def list_models(self, cache_dir: str | None = None) -> list[dict[str, Any]]:
        return [{"id": self._served.name, "object": "model", "owned_by": "kvgauge"}]

    @property
    def is_dead(self) -> bool:
        return self._served.device_failed
