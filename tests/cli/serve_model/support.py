"""The server in a thread of the test's own process, where a test can hold its forward passes."""

import json
import socket
import threading
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from kvgauge.cli.models import load_model
from kvgauge.cli.serve_model.app import build_app
from kvgauge.cli.serve_model.served import ServedModel
from kvgauge.cli.serve_model.server import ModelServer
from kvgauge.engine import CacheConfig, CacheEngine
from tests.support.model_server import client_for, said
from tests.support.processes import wait_for
from tests.support.web import request

PATHS = {"chat": "/v1/chat/completions", "completions": "/v1/completions", "responses": "/v1/responses"}
PROMPT = "The lighthouse keeper counted ships..."  # 38 tokens, of which 36 are in full blocks.


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    new_tokens: int
    cached_tokens: int | None


def body_for(route, text, tokens=None, **fields):
    prompt = {"chat": {"messages": said(text)}, "completions": {"prompt": text}, "responses": {"input": text}}[route]
    limit = {"max_output_tokens" if route == "responses" else "max_tokens": tokens} if tokens else {}
    return {"model": "tiny"} | prompt | limit | fields


class Endpoint(ExitStack):
    """``passes`` counts the model's forward passes."""

    def __init__(self, folder, shutdown_timeout=30, adapter=None, **options):
        super().__init__()
        self.model, self.tokenizer = load_model(folder, adapter=adapter)
        self.engine = self.enter_context(CacheEngine(self.model, CacheConfig(**{"block_tokens": 4} | options)))
        served = self.enter_context(ServedModel("tiny", self.model, self.tokenizer, self.engine))
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = listener.getsockname()[1]
        self.server = ModelServer(build_app(served), shutdown_timeout, served.cancel_all)
        self.thread = threading.Thread(target=self.server.run, args=([listener],))
        self.thread.start()
        self.callback(self.thread.join)
        self.callback(setattr, self.server, "should_exit", True)
        self.client = self.enter_context(client_for(self.port))
        self.passes, self.before_pass = 0, lambda: None
        self.model.get_input_embeddings().register_forward_pre_hook(self._count_pass)

    def _count_pass(self, *_):
        self.passes += 1
        self.before_pass()

    @contextmanager
    def holding(self, number):
        """Forward pass ``number``, counted from now, waits for the end of the block. The event is set when it does."""
        reached, released, self.passes = threading.Event(), threading.Event(), 0

        def hold():
            if self.passes == number:
                reached.set()
                released.wait()

        self.before_pass = hold
        try:
            yield reached
        finally:
            self.before_pass = lambda: None
            released.set()

    def ask(self, route, text, tokens=6, stream=False, salt=None, **fields):
        """Through OpenAI's client."""
        body = body_for(route, text, tokens, stream=stream, extra_body=salt and {"cache_salt": salt}, **fields)
        if route == "responses":
            answer = self.client.responses.create(**body)
            events = list(answer) if stream else []
            deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
            text, usage = ("".join(deltas), events[-1].response.usage) if stream else (answer.output_text, answer.usage)
            details = usage.input_tokens_details
            return Reply(text, usage.input_tokens, usage.output_tokens, details and details.cached_tokens)
        create = (self.client.chat if route == "chat" else self.client).completions.create
        chunks = list(create(**body, stream_options={"include_usage": True})) if stream else [create(**body)]
        choices = [choice for chunk in chunks for choice in chunk.choices]
        texts = (each.text if route != "chat" else (each.delta if stream else each.message).content for each in choices)
        usage = chunks[-1].usage
        cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        return Reply("".join(filter(None, texts)), usage.prompt_tokens, usage.completion_tokens, cached)

    def get(self, path):
        return request("GET", f"http://127.0.0.1:{self.port}{path}")

    def post(self, path, body):
        text = body if isinstance(body, str) else json.dumps(body)
        return request("POST", f"http://127.0.0.1:{self.port}{path}", text, {"Content-Type": "application/json"})

    def send(self, route, body):
        """A connection that has sent a request, and reads nothing."""
        connection, text = socket.create_connection(("127.0.0.1", self.port)), json.dumps(body)
        head = f"POST {PATHS[route]} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode())
        return connection

    def wait_for_open_requests(self, count):
        wait_for(lambda: len(self.server.server_state.tasks) == count)
        assert self.get("/health").status == 200  # By now, all that follows the end of a request has run too.

    def sequences(self):
        """How many run, and how many wait."""
        schedule = self.engine.report().schedule
        return schedule.active_seqs, schedule.waiting_seqs

    def stock_answer(self, text, tokens=6, **options):
        ids = self.tokenizer(text, return_tensors="pt").input_ids
        output = self.model.generate(ids, attention_mask=ids.new_ones(ids.shape), max_new_tokens=tokens, **options)
        return self.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
