"""transformers' web application, cut down to one model's routes, with each request run on the engine."""

import asyncio
import json
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.server import build_server

from .bodies import ChatBody, CompletionBody, RequestBody, ResponsesBody, check_body, prompt_text
from .errors import ApiError
from .generation import OneModel, RequestGeneration
from .served import ServedModel
from .usage import finished_stream, with_cached_tokens

# Any other route of transformers is removed. Some load or unload models, and some take files.
ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health")
MAX_BODY_BYTES = 16 << 20


class _EngineRoute:
    """Stands in for one of transformers' handlers, and runs a new one of that kind for each request."""

    def __init__(self, served: ServedModel, handler: Any, body: type[RequestBody]) -> None:
        self._served, self._handler, self._body = served, handler, body

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Response:
        checked = check_body(body, self._body)
        self._check_tokenizer(checked)
        await asyncio.to_thread(self._served.refuse_if_far_too_long, prompt_text(body))
        generation = RequestGeneration(self._served, checked)
        # The request's task ends with the answer, or when the client hangs up. Nothing may outlive it.
        task = asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: generation.handle.cancel())

        handler = self._handler(OneModel(self._served, generation), generation.generation_state)
        known = {name: value for name, value in body.items() if name != "cache_salt"}
        try:
            response = await handler.handle_request(known, request_id)
        except (ApiError, HTTPException):
            raise
        except Exception as error:  # A chat template is Jinja code from the model, and can raise anything.
            if generation.has_prompt:
                raise ApiError(f"cannot parse the model's answer: {error}", 500) from None
            raise ApiError(f"cannot make a prompt of this request: {type(error).__name__}: {error}") from None
        if not isinstance(response, StreamingResponse):
            return JSONResponse(with_cached_tokens(json.loads(response.body), generation))
        await generation.wait_for_first_token()  # Until the stream starts, an error can still have its own status.
        response.body_iterator = finished_stream(response.body_iterator, generation, self._body is not ResponsesBody)
        return response

    def _check_tokenizer(self, body: RequestBody) -> None:
        tokenizer = self._served.tokenizer
        if not (tokenizer.chat_template or isinstance(body, CompletionBody)):
            raise ApiError("this model has no chat template: send its prompts to /v1/completions")
        if body.stream and not tokenizer.is_fast:
            raise ApiError("transformers cannot stream with this model's tokenizer: leave stream out")


def build_app(served: ServedModel) -> FastAPI:
    handlers: list[Any] = [
        _EngineRoute(served, ChatCompletionHandler, ChatBody),
        _EngineRoute(served, CompletionHandler, CompletionBody),
        _EngineRoute(served, ResponseHandler, ResponsesBody),
        None,  # Transcriptions and decisions have no route here.
        None,
    ]
    app = build_server(OneModel(served), *handlers)
    app.router.routes[:] = [route for route in app.routes if getattr(route, "path", None) in ROUTES]
    # It goes last, and so inside the middleware that watches for a hang-up, which would swallow its error.
    app.user_middleware.append(Middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES))
    for kind in (ApiError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse(ApiError(str(error.detail), error.status_code).body(), error.status_code, error.headers)
    if not isinstance(error, ApiError):
        error = ApiError("the body must be a JSON object, sent with Content-Type: application/json")
    return JSONResponse(error.body(), error.status)
