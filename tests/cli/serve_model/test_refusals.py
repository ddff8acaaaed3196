"""Requests that get a 4xx, with a message that says why."""

import openai
import pytest

from kvgauge.cli.serve_model.app import MAX_BODY_BYTES
from tests.cli.serve_model.support import PATHS, PROMPT, Endpoint, body_for
from tests.engine.support import build, save_with_tokenizer, tiny
from tests.support.model_server import said, save_chat_model
from tests.support.upstream import FakeUpstream


def refusal(answer, status=400):
    assert (answer.status, answer.headers["Content-Type"]) == (status, "application/json"), answer.text
    return answer.json()["error"]["message"]


@pytest.fixture(scope="module", params=["model's context", "cache's budgets"])
def limited(request, folder, tmp_path_factory):
    """A server that takes 48 tokens, and the words for what limits it."""
    options = {"device_budget": "8KiB", "host_budget": "4KiB"}
    if request.param == "model's context":
        folder, options = save_chat_model(tmp_path_factory.mktemp("short"), build(max_position_embeddings=48)), {}
    with Endpoint(folder, **options) as endpoint:
        yield endpoint, f"the {request.param} .* 48 tokens"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", PATHS)
def test_what_cannot_fit_is_refused_before_any_work_and_all_else_runs(limited, route, stream):
    endpoint, limit = limited
    endpoint.passes = 0
    for text, tokens, advice in (("a" * 48, None, "shorten it"), (PROMPT, 11, "ask for at most 10")):
        with pytest.raises(openai.BadRequestError, match=f"{len(text)} tokens.*{limit}.*{advice}") as refused:
            endpoint.ask(route, text, tokens, stream)
        assert refused.value.code == "context_length_exceeded"
    assert endpoint.passes == 0
    for text, tokens in ((PROMPT, 10), (PROMPT, None), ("a" * 47, None)):
        room = 48 - len(text)
        assert endpoint.ask(route, text, tokens, stream)[:3] == (endpoint.stock_answer(text, room), len(text), room)


@pytest.mark.parametrize("route", PATHS)
def test_a_huge_prompt_is_refused_without_being_tokenized_whole(limited, route, monkeypatch):
    (endpoint, limit), lengths = limited, []
    kind = type(endpoint.tokenizer)
    encode = kind._encode_plus
    monkeypatch.setattr(
        kind, "_encode_plus", lambda self, text, **more: lengths.append(len(text)) or encode(self, text, **more)
    )
    with pytest.raises(openai.BadRequestError, match=f"more than 48 tokens.*{limit}"):
        endpoint.ask(route, "a" * 1_000_000)
    assert lengths == [65536]


@pytest.mark.parametrize("field", [{"logprobs": 0}, {"logit_bias": {"5": 100}}])
def test_a_completion_refuses_what_it_would_ignore(limited, field):
    assert limited[0].post(PATHS["completions"], body_for("completions", "a", **field)).status == 400


def test_an_answer_that_was_shortened_to_fit_says_so(limited):
    assert limited[0].post(PATHS["chat"], body_for("chat", PROMPT)).json()["choices"][0]["finish_reason"] == "length"


def test_a_pass_that_does_not_fit_in_memory_is_refused_before_the_stream(folder, tmp_path):
    tiers = {"device_budget": "4KiB", "disk_budget": "1MiB", "disk_path": tmp_path}
    with Endpoint(folder, disable_chunked_prefill=True, **tiers) as endpoint:
        assert "--device-budget 4" in refusal(endpoint.post(PATHS["chat"], body_for("chat", PROMPT, 2, stream=True)))


@pytest.mark.parametrize("salt", [7, "", None, ["a"], {"a": 1}, True])
@pytest.mark.parametrize("route", PATHS)
def test_a_salt_must_be_a_string_with_something_in_it(endpoint, route, salt):
    assert "cache_salt" in refusal(endpoint.post(PATHS[route], body_for(route, PROMPT, 1, cache_salt=salt)))


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        ("chat", {"messages": []}, "messages"),
        ("chat", {"messages": "Hi"}, "messages"),
        ("chat", {"messages": [{"content": "Hi"}]}, "role"),
        ("chat", {"messages": said(5)}, "content"),
        ("chat", {"messages": said("")}, "the prompt has no tokens"),
        ("chat", {"messages": said("\ud800")}, "not valid Unicode"),
        ("chat", {"messages": [{"role": "narrator", "content": "Hi"}]}, "there is no narrator"),
        ("chat", {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "arguments"),
        ("chat", {"max_tokens": 0}, "max_tokens"),
        ("chat", {"max_completion_tokens": "many"}, "max_completion_tokens"),
        ("chat", {"max_tokens": 10**30}, "limited to 4096 tokens"),
        ("chat", {"temperature": -1}, "temperature"),
        ("chat", {"top_p": 2}, "top_p"),
        ("chat", {"seed": 2**64}, "seed"),
        ("chat", {"stop": [1]}, "stop"),
        ("chat", {"stream": "yes"}, "stream"),
        ("chat", {"stream": True, "stream_options": 1}, "stream_options"),
        ("chat", {"stream": True, "logit_bias": {"500": 1}}, "vocabulary"),
        ("chat", {"logit_bias": {"-1": 1}}, "logit_bias"),
        ("chat", {"n": 2}, "does not support n"),
        ("chat", {"response_format": {"type": "json_object"}}, "does not support response_format"),
        ("chat", {"generation_config": '{"use_cache": false}'}, "does not support generation_config"),
        ("chat", {"chat_template_kwargs": {"chat_template": "mine"}}, "chat_template is not one"),
        ("completions", {"prompt": ["a", "b"]}, "prompt"),
        ("completions", {"prompt": ""}, "prompt"),
        ("responses", {"input": 5}, "input"),
        ("responses", {"input": [*said("Hi"), {"type": "function_call_output", "output": "a"}]}, "call_id"),
        ("responses", {"previous_response_id": "resp_1"}, "does not support previous_response_id"),
    ],
)
def test_a_bad_field_is_named(endpoint, route, fields, message, caplog):
    assert message in refusal(endpoint.post(PATHS[route], body_for(route, PROMPT, 2) | fields))
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.parametrize("body", ["", "{", "[]", "null", '"text"'])
def test_a_body_that_is_no_object(endpoint, body):
    assert "must be a JSON object" in refusal(endpoint.post(PATHS["chat"], body))


def test_an_unknown_field_a_number_that_is_none_and_a_huge_body(endpoint):
    assert "colour" in refusal(endpoint.post(PATHS["chat"], body_for("chat", PROMPT, colour=1)), 422)
    assert "finite" in refusal(endpoint.post(PATHS["chat"], body_for("chat", PROMPT, temperature=float("nan"))))
    assert endpoint.post(PATHS["chat"], body_for("chat", "a" * MAX_BODY_BYTES)).status == 413


def test_nothing_that_a_request_names_is_fetched_or_opened(endpoint, folder):
    with FakeUpstream() as web:
        for url in (web.url, f"{folder}/config.json"):
            image = {"type": "input_image", "image_url": url}
            parts = [{"type": kind, kind: {"url": url}} for kind in ("image_url", "video_url", "audio_url")]
            bodies = [("chat", {"messages": said([part])}) for part in parts]
            bodies += [("responses", {"input": items}) for items in ([image], said([image]))]
            for route, body in bodies:
                assert "takes only text" in refusal(endpoint.post(PATHS[route], body))
        assert not web.asked("/metrics")


def test_there_is_one_model_and_no_route_changes_that(endpoint, folder):
    assert [model.id for model in endpoint.client.models.list()] == ["tiny"]
    for route in PATHS:
        with pytest.raises(openai.NotFoundError, match="has only the model tiny"):
            endpoint.ask(route, PROMPT, model=folder)
    for path in ("/load_model", "/reset", "/v1/audio/transcriptions", "/v1/systemone", "/docs", "/openapi.json"):
        assert refusal(endpoint.post(path, {"model": folder}), 404) == "Not Found"
    assert endpoint.post(PATHS["completions"], {"prompt": "Hi", "max_tokens": 1}).json()["model"] == "tiny"


def test_a_model_with_no_chat_template_has_only_completions(tmp_path):
    with Endpoint(save_with_tokenizer(tiny(), tmp_path)) as endpoint:
        assert "/v1/completions" in refusal(endpoint.post(PATHS["chat"], body_for("chat", PROMPT)))
        assert endpoint.ask("completions", PROMPT).text == endpoint.stock_answer(PROMPT)
