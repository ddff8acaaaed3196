"""The formats that hold text, each against a plain LRU cache over prompts that the test writes out by itself."""

import json
import random

import pytest

from tests.forecast.traces.support import assert_same_as_plain_lru, letter_tokenizer, replay, workload, write

HELLO = [{"role": "user", "content": "Hello"}]


def replay_text(path, block_tokens=4, **settings):
    return replay(path, block_tokens=block_tokens, load_tokenizer=letter_tokenizer, **settings)


def assert_prompts(tmp_path, records, prompts, **settings):
    """With blocks of one token, a request is the prompt given as token ids only if that then hits in full."""
    curve, context = replay_text(write(tmp_path, records), 1, **settings)
    as_ids = [{"prompt": list(prompt.encode())} for prompt in prompts]
    both, _ = replay_text(write(tmp_path, [*records, *as_ids]), 1, **settings)
    assert (curve.requests, curve.tokens) == (len(prompts), sum(map(len, prompts)))
    assert both.distinct_blocks == curve.distinct_blocks
    return context.notes


@pytest.mark.parametrize(
    "wrap",
    [
        lambda body: body,
        lambda body: {"custom_id": "a", "url": "/v1/chat/completions", "body": body},
        lambda body: {"request": {"body": json.dumps(body)}},
    ],
    ids=["bare", "batch", "proxy"],
)
def test_chats_and_completions(tmp_path, wrap):
    records, prompts = [], []
    for number, text in enumerate(workload(0, 150)):
        chat = number // 70 != 1
        records.append(wrap({"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}))
        prompts.append(f"^[user]{text}[assistant]" if chat else f"^{text}")
    curve, context = replay_text(write(tmp_path, records))
    assert_same_as_plain_lru(curve, prompts, 4, partial=False)
    assert (context.format, context.notes) == ("openai", [])


def test_token_ids_need_no_tokenizer_and_salts_keep_requests_apart(tmp_path):
    prompts = [(number % 3, list(text.encode())) for number, text in enumerate(workload(1))]
    records = [{"prompt": ids, "cache_salt": str(salt) if salt else None} for salt, ids in prompts]
    curve, context = replay(write(tmp_path, records), block_tokens=4)
    assert_same_as_plain_lru(curve, [[(salt, each) for each in ids] for salt, ids in prompts], 4, partial=False)
    assert replay(write(tmp_path, records))[1].block_tokens == 16 != context.block_tokens


CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


@pytest.mark.parametrize(
    ("body", "prompts"),
    [
        ({"prompt": ["one", "two"]}, ["^one", "^two"]),
        ({"prompt": [[65, 66], [67]]}, ["AB", "C"]),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}, "b"]}]}, ["^[user]a\nb[assistant]"]),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, ['^[{"type": "function"}][user]Hello[assistant]']),
        (
            {
                "messages": [
                    {"role": "assistant", "content": None, "tool_calls": [CALL]},
                    {"role": "tool", "content": "4"},
                ]
            },
            ["^[assistant]weather(Oslo)[tool]4[assistant]"],
        ),
        ({"messages": [{"role": "developer", "content": "a"}, *HELLO]}, ["^[system]a[user]Hello[assistant]"]),
        ({"system": "a", "messages": HELLO}, ["^[system]a[user]Hello[assistant]"]),
        ({"messages": HELLO, "add_generation_prompt": False}, ["^[user]Hello"]),
        ({"messages": [{"role": "assistant", "content": "So"}], "continue_final_message": True}, ["^[assistant]So"]),
        (
            {"messages": HELLO, "chat_template_kwargs": {"opening": "Hm", "chat_template": "x", "tokenize": True}},
            ["^[user]Hello[assistant]Hm"],
        ),
    ],
)
def test_a_body_becomes_the_prompts_that_a_server_would_see(tmp_path, body, prompts):
    assert assert_prompts(tmp_path, [body], prompts) == []


def test_a_prefix_ends_at_an_image_that_differs(tmp_path):
    def asking(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "x" * 100}]
        return {"messages": [{"role": "user", "content": parts}]}

    same, context = replay_text(write(tmp_path, [asking("a"), asking("a")]))
    other, _ = replay_text(write(tmp_path, [asking("a"), asking("b")]))
    assert other.at(None)[1] < 10 < 100 < same.at(None)[1]
    assert "not text, such as an image, counts as only a few tokens (found 2" in context.notes[0]


@pytest.mark.parametrize(
    ("record", "note"),
    [
        ({"url": "/v1/embeddings", "body": {"input": "a"}}, "neither messages nor a prompt is left out"),
        ({"messages": [*HELLO, {"role": "system", "content": "a"}]}, "is left out: System comes first"),
        ({"prompt": "\ud83d"}, "half of a Unicode character is left out"),
    ],
)
def test_a_request_that_is_left_out_is_counted(tmp_path, record, note):
    [found] = assert_prompts(tmp_path, [record, record, {"messages": HELLO}], ["^[user]Hello[assistant]"])
    assert found.endswith(f"(found 2, the first at {tmp_path}/trace.jsonl, line 1).")
    assert note in found


@pytest.mark.parametrize("array", [True, False], ids=["JSON array", "JSON Lines"])
def test_sharegpt_makes_a_request_for_each_reply(tmp_path, array):
    rng, texts, records, prompts = random.Random(0), workload(2, 6), [], []
    for _ in range(20):
        turns, so_far = [], "^"
        for _ in range(rng.randint(1, 4)):
            question, answer = rng.choices(texts, k=2)
            turns += [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
            prompts.append(f"{so_far}[user]{question}[assistant]")
            so_far = prompts[-1] + answer
        records.append({"id": "x", "conversations": turns[: rng.choice([None, -1])]})
    path = write(tmp_path, records)
    if array:
        path.write_text(json.dumps(records, indent=2))
    curve, context = replay_text(path)
    assert_same_as_plain_lru(curve, prompts, 4, partial=False)
    assert context.format == "sharegpt"
    assert "one after another" in context.notes[0]


def test_sharegpt_with_a_system_prompt_and_tools(tmp_path):
    turns = [("human", "a"), ("human", "b"), ("function_call", "c"), ("observation", "d"), ("gpt", "e")]
    record = {
        "system": "s",
        "tools": '[{"n": 1}]',
        "conversations": [{"from": by, "value": text} for by, text in turns],
    }
    curve, context = replay_text(write(tmp_path, [record, {"conversations": []}]), 1)
    first = '^[{"n": 1}][system]s[user]a[user]b[assistant]'
    assert (curve.requests, curve.tokens) == (2, 2 * len(first) + len("c[tool]d[assistant]"))
    assert "without a user's turn is left out" in context.notes[1]


def test_aiperf_turns_that_hold_text(tmp_path):
    records, prompts, histories = [], [], {}
    for number, text in enumerate(workload(3, 30)):
        records.append({"session_id": number % 20, "text_input": text, "output_length": 3})
        prompts.append([*histories.get(number % 20, []), *f"^{text}"])
        histories[number % 20] = [*prompts[-1], *[object()] * 3]
    curve, context = replay_text(write(tmp_path, records))
    assert_same_as_plain_lru(curve, prompts, 4, partial=True)
    assert context.format == "aiperf"


def test_a_data_set_of_whole_chats_is_pointed_to_sharegpt(tmp_path):
    path = write(tmp_path, [{"messages": [*HELLO, {"role": "assistant", "content": "Hi"}] * 2}])
    assert "give --format sharegpt" in replay_text(path)[1].notes[0]
    assert replay_text(path, format="sharegpt")[0].requests == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "caf\xe9"}', "line 1: this is not UTF-8 text"),
        (b'{"prompt": [1, "a"]}', "must be text, a list of token ids"),
        (b'{"messages": [{"content": "a"}]}', "each message needs a role"),
        (b'{"messages": [], "assistant_responses": "live"}', "replies that AIPerf gets at run time"),
        (
            b'[{"conversations": []}, {"conversations": [{"from": "ann", "value": ""}]}]',
            "record 2: a turn is from 'ann'",
        ),
        (b'{"conversations": ["a"]}', "each turn needs `from` and `value`"),
    ],
)
def test_a_bad_record_is_named(tmp_path, content, message):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        replay_text(tmp_path / "log")
