"""Fuzzing targets for what the commands read: traces, model configs, prompts, request bodies and the demo's recording.

Whatever arrives, there is a result or a message, and never another error.
"""

import contextlib
import gzip
import json
import lzma
from functools import partial
from unittest import mock

import msgspec
from click import ClickException

from kvgauge.cli.demo import recording
from kvgauge.cli.prompts import read_prompts
from kvgauge.cli.size import size
from tests.cli.serve_model.support import PATHS, Endpoint, body_for
from tests.engine.support import tiny
from tests.forecast.traces.support import letter_tokenizer
from tests.fuzz.sidecar_readers import run_command
from tests.support.model_server import save_chat_model
from tests.support.tools import ROOT
from tests.support.web import request

_FIXTURES = ROOT / "tests/fixtures"
_TOOL = {"name": "weather", "parameters": {"type": "object"}}
_CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
_MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "content": "No", "tool_call_id": "1"},
]
_TOOLS = [{"type": "function", "function": _TOOL}]


def _lines(*records):
    return "\n".join(map(json.dumps, records)).encode()


def _trace(name):
    return b"\n".join((_FIXTURES / "traces" / name).read_bytes().splitlines()[:5])


_MOONCAKE = _lines(*({"timestamp": n, "input_length": 700, "hash_ids": [0, n]} for n in (1, 2, 1)))
_TRACES = {
    "aiperf": [_trace("session-deltas.jsonl"), _lines({"session_id": 1, "text_input": "a" * 20, "delay": 5})],
    "bailian": [_trace("unchained-ids.jsonl")],
    "dynamo": [_trace("dynamo-request-trace.jsonl")],
    "mooncake": [_MOONCAKE, gzip.compress(_MOONCAKE, mtime=0)],
    "openai": [
        _trace("chat-log.jsonl"),
        _lines({"messages": _MESSAGES, "tools": _TOOLS}, {"prompt": [[1, 2], "text"], "cache_salt": "a"}),
    ],
    "sharegpt": [_trace("sharegpt.jsonl")],
    "weka": [_trace("agent-session.json")],
}


@contextlib.contextmanager
def _sizing(is_config, seeds, folder):
    path, trace = folder / "input", folder / "trace"
    trace.write_bytes(_MOONCAKE)
    arguments = [trace, "--model-config", path] if is_config else [path, "--tokenizer", "letters"]

    def read(data):
        path.write_bytes(data)
        printed = run_command(size, *arguments, *["--json"] * (len(data) % 2))
        assert isinstance(printed, str) or str(path) in printed.message or "the trace" in printed.message, printed
        return isinstance(printed, str)

    with mock.patch("kvgauge.cli.tokenizer.load_tokenizer", return_value=letter_tokenizer()):
        yield read, seeds


@contextlib.contextmanager
def _prompts(folder):
    def read(data):
        (folder / "prompts").write_bytes(data)
        try:
            prompts = read_prompts(folder / "prompts")
        except ValueError as error:
            assert str(folder) in str(error)
            return False
        assert all(prompt.encode() for prompt in prompts)
        return True

    yield read, [b"One prompt\nAnd another\n", _lines({"prompt": "a\nb"}, ["c", {"prompt": "d"}])]


@contextlib.contextmanager
def _recordings(folder):
    def read(data):
        (folder / recording.FILE).write_bytes(data)
        try:
            assert recording.load_recording() == steps
        except ClickException:
            return False
        return True

    steps = [recording.RecordedStep(0, "vllm:kv_cache_usage_perc 0\n"), recording.RecordedStep(0, [b"", b"1", b"2"])]
    with mock.patch.object(recording, "files", return_value=folder):
        yield read, [lzma.compress(msgspec.msgpack.encode(steps))]


@contextlib.contextmanager
def _bodies(route, fields, folder):
    def read(data):
        url = f"http://127.0.0.1:{endpoint.port}{PATHS[route]}"
        answer = request("POST", url, data, {"Content-Type": "application/json"})
        if answer.status == 200:
            assert '"server_error"' not in answer.text
        else:
            assert 400 <= answer.status < 500, answer.text
            assert answer.json()["error"]["message"]
        return answer.status == 200

    sampling = {"temperature": 0.7, "top_p": 0.9, "seed": 1, "cache_salt": "a", "user": "me"}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    # The short context ends an answer whose limit has been taken out of the body.
    with Endpoint(save_chat_model(folder, tiny(max_position_embeddings=24))) as endpoint:
        yield read, [_lines(body_for(route, "Hi", 1, **more)) for more in (sampling | fields, streaming | fields)]


_CONFIGS = [path.read_bytes() for path in sorted(_FIXTURES.glob("configs/*")) if "compressed" not in path.name]
_STOPS = {"stop": ["ab"], "frequency_penalty": 0.5}
_CHAT = {"messages": _MESSAGES, "tools": _TOOLS, "logit_bias": {"5": 1}, "chat_template_kwargs": {"ending": "!"}}
_INPUT = [
    {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
    {"type": "function_call", "call_id": "1", **_CALL["function"]},
    {"type": "function_call_output", "call_id": "1", "output": "No"},
]
_RESPONSES = {"input": _INPUT, "instructions": "Hi", "tools": [{"type": "function", **_TOOL}]}

TARGETS = {
    **{f"trace-{name}": partial(_sizing, False, seeds) for name, seeds in _TRACES.items()},
    "model-config": partial(_sizing, True, _CONFIGS),
    "prompts": _prompts,
    "recording": _recordings,
    "body-chat": partial(_bodies, "chat", _STOPS | _CHAT),
    "body-completions": partial(_bodies, "completions", _STOPS),
    "body-responses": partial(_bodies, "responses", _RESPONSES),
}
