"""What OpenAI's client gets: the stock cache's answers, with each request's own count of cached tokens."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import peft
import pytest
import torch

from tests.cli.serve_model.support import PATHS, PROMPT, Endpoint, body_for
from tests.engine.support import build, tiny
from tests.support.model_server import said, save_chat_model
from tests.support.processes import wait_for


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", PATHS)
def test_a_prefix_is_reused_only_under_its_own_salt(endpoint, route, stream):
    text = f"{stream:d}{route[:4]}{PROMPT[5:]}"
    salts = ["a", "a", "b", None, None, "b"]
    replies = [endpoint.ask(route, text, stream=stream, salt=salt) for salt in salts]
    assert replies == [(endpoint.stock_answer(text), 38, 6, cached) for cached in (0, 36, 0, 0, 36, 36)]


def test_a_second_turn_reuses_the_first_and_its_answer(endpoint):
    first = endpoint.ask("chat", PROMPT, tokens=11, salt="turns", logit_bias={"0": -100, "1": -100})
    messages = [*said(PROMPT), {"role": "assistant", "content": first.text}, *said([{"type": "text", "text": "Why?"}])]
    second = endpoint.ask("chat", "", salt="turns", messages=messages)
    assert second == (endpoint.stock_answer(f"{PROMPT}{first.text}Why?"), 53, 6, 48)


@pytest.mark.parametrize("family", ["gemma3", "qwen3", "qwen3_next", "gpt2"])
def test_other_kinds_of_model(family, tmp_path):
    """transformers has a parser for the two Qwens, which does not fit this chat template."""
    with Endpoint(save_chat_model(tmp_path, tiny(family))) as endpoint:
        expected = endpoint.stock_answer(PROMPT).strip()
        replies = [endpoint.ask("chat", PROMPT, stream=stream) for stream in (False, True)]
    assert [(reply.text.strip(), reply.cached_tokens) for reply in replies] == [(expected, 0), (expected, 36)]


def test_reasoning_is_parsed_where_the_template_is_the_usual_one(tmp_path, caplog):
    folder = save_chat_model(tmp_path, tiny("qwen3"))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}<|im_start|>assistant\n<think>")
    with Endpoint(folder) as endpoint:
        endpoint.tokenizer.add_tokens("\n")
        endpoint.model.resize_token_embeddings(98)
        answer = endpoint.post(PATHS["chat"], body_for("chat", PROMPT, 6)).json()["choices"][0]["message"]
        expected = endpoint.stock_answer(f"{PROMPT}<|im_start|>assistant\n<think>")
    assert (answer["content"], answer["reasoning_content"]) == ("", expected.strip())
    assert "not the usual one" not in caplog.text


def test_an_adapter(endpoint, folder, tmp_path):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], lora_alpha=64, init_lora_weights=False)
    peft.get_peft_model(build(), lora).save_pretrained(tmp_path)
    with Endpoint(folder, adapter=str(tmp_path)) as adapted:
        assert adapted.ask("chat", PROMPT).text == adapted.stock_answer(PROMPT) != endpoint.stock_answer(PROMPT)


def test_the_models_own_settings_decide_on_sampling_and_cannot_ask_for_several_answers(tmp_path):
    model = build()
    model.generation_config.update(do_sample=True, temperature=2, top_k=5, num_beams=2, return_dict_in_generate=True)
    with Endpoint(save_chat_model(tmp_path, model)) as endpoint:
        torch.manual_seed(3)
        expected = endpoint.stock_answer(PROMPT, num_beams=1, temperature=2.0, return_dict_in_generate=False)
        assert endpoint.ask("chat", PROMPT, stream=True, seed=3).text == expected


def test_concurrent_requests_each_get_their_own_count(endpoint):
    cases = [(route, stream) for route in PATHS for stream in (False, True)]
    for number in range(len(cases)):
        endpoint.ask("chat", PROMPT[: 4 * number] + "#", salt=f"tenant {number}")
    with ThreadPoolExecutor(len(cases)) as clients:
        with endpoint.holding(1):
            replies = [
                clients.submit(endpoint.ask, route, PROMPT, 20, stream, f"tenant {number}")
                for number, (route, stream) in enumerate(cases)
            ]
            wait_for(lambda: endpoint.sequences() == (len(cases), 0))
    expected = endpoint.stock_answer(PROMPT, 20)
    assert [each.result() for each in replies] == [(expected, 38, 20, 4 * number) for number in range(len(cases))]


def test_a_seed_gives_the_stock_sample_whatever_else_runs(endpoint):
    expected = []
    for seed in range(3):
        torch.manual_seed(seed)
        expected.append(endpoint.stock_answer(PROMPT, 30, do_sample=True, temperature=1.5, top_p=0.9, top_k=0))

    def sample(seed):
        return endpoint.ask("chat", PROMPT, 30, salt="seeds", temperature=1.5, top_p=0.9, seed=seed).text

    with ThreadPoolExecutor(5) as clients:
        texts = list(clients.map(sample, [0, 1, 2, None, None]))
    assert texts[:3] == expected
    assert len(set(texts)) == 5


@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {"temperature": 1e-30}, {"temperature": 2, "top_p": 0, "seed": 1}, {"stop": []}]
)
def test_settings_that_mean_the_likeliest_token(endpoint, fields):
    assert endpoint.ask("chat", PROMPT, salt="greedy", **fields).text == endpoint.stock_answer(PROMPT)


def test_stop_strings_a_bias_and_a_templates_variable(endpoint):
    [letter] = endpoint.tokenizer("x").input_ids
    body = body_for("chat", PROMPT, 9, logit_bias={letter: 100}, stop="xxx", chat_template_kwargs={"ending": "!!"})
    answer = endpoint.post(PATHS["chat"], body | {"cache_salt": "stop"}).json()
    assert (answer["choices"][0]["finish_reason"], answer["choices"][0]["message"]["content"]) == ("stop", "xxx")
    assert answer["usage"]["prompt_tokens"] == 40


def test_a_stream_ends_as_openais_does_and_has_usage_only_if_asked(endpoint):
    events = endpoint.post(PATHS["chat"], body_for("chat", PROMPT, 3, stream=True, cache_salt="end")).text.split("\n\n")
    assert events[-2:] == ["data: [DONE]", ""]
    assert json.loads(events[-3].removeprefix("data: "))["choices"][0]["finish_reason"] == "length"
    assert not any("usage" in event for event in events)


def test_counts_that_nobody_took_are_absent(folder):
    with Endpoint(folder, disable_radix_cache=True) as endpoint:
        usages = [endpoint.post(path, body_for(route, PROMPT, 2)).json()["usage"] for route, path in PATHS.items()]
    assert [sorted(usage.values()) for usage in usages] == [[2, 38, 40]] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_is_logged_and_the_server_goes_on(endpoint, stream, caplog, monkeypatch):
    def fail():
        if endpoint.passes == 3:
            raise RuntimeError("a secret path")

    endpoint.passes = 0
    monkeypatch.setattr(endpoint, "before_pass", fail)
    with pytest.raises(openai.APIError, match="the request failed, and the server's log says why"):
        endpoint.ask("chat", "Hi", stream=stream, salt="failure")
    assert "a secret path" in caplog.text
    assert endpoint.ask("chat", "Hi", salt="failure").text == endpoint.stock_answer("Hi")
    assert endpoint.get("/health").status == 200


def test_an_error_of_the_device_fails_the_health_check(folder):
    def fail():
        raise torch.AcceleratorError("device-side assert triggered")

    with Endpoint(folder) as endpoint:
        endpoint.before_pass = fail
        assert endpoint.post(PATHS["chat"], body_for("chat", "Hi", stream=True)).status == 500
        assert endpoint.get("/health").status == 503
