"""The formats that hold block ids, each against a plain LRU cache over the prompts' tokens."""

import json
import random

import pytest

from tests.forecast.traces.support import assert_same_as_plain_lru, ids_of, replay, workload, write

SEEDS = pytest.mark.parametrize("seed", range(3))


def rows(prompts, size, chained=True, **more):
    numbers = {}
    return [{"input_length": len(each), "hash_ids": ids_of(each, size, numbers, chained), **more} for each in prompts]


@SEEDS
@pytest.mark.parametrize("chained", [True, False], ids=["ids of prefixes", "ids of single blocks"])
def test_mooncake(tmp_path, seed, chained):
    prompts = workload(seed)
    curve, context = replay(write(tmp_path, rows(prompts, 2, chained)), block_tokens=2)
    assert_same_as_plain_lru(curve, prompts, 2, partial=True)
    assert (context.format, context.notes) == ("mooncake", [])


@SEEDS
def test_bailian_has_blocks_of_16(tmp_path, seed):
    prompts = ["".join(letter * 8 for letter in prompt) for prompt in workload(seed)]
    curve, context = replay(write(tmp_path, rows(prompts, 16, chained=False, chat_id=1, parent_chat_id=-1)))
    assert_same_as_plain_lru(curve, prompts, 16, partial=True)
    assert context.format == "bailian"


def test_ids_that_python_hashes_alike_are_different_blocks(tmp_path):
    ids = [-1, -2, 4, 2**63, 2**70, "4"]
    curve, _ = replay(write(tmp_path, [{"input_length": 1, "hash_ids": [each]} for each in ids]))
    assert curve.distinct_blocks == len(ids)


def test_a_row_may_state_its_block_size_and_call_its_length_input_tokens(tmp_path):
    curve, context = replay(write(tmp_path, [{"input_tokens": 8, "hash_ids": [1, 2], "block_size": 4}] * 2))
    assert (context.block_tokens, curve.at(None)) == (4, (2, 8))


def test_files_are_parts_of_one_trace_but_not_of_two_formats(tmp_path):
    prompts = workload(0)
    records = rows(prompts, 2)
    parts = [write(tmp_path, records[:20], "1.jsonl"), write(tmp_path, [], "2.jsonl")]
    write(tmp_path, records[20:], "3.jsonl")
    (tmp_path / "README.md").write_text("Not a trace.")
    curve, context = replay(tmp_path, block_tokens=2)
    assert_same_as_plain_lru(curve, prompts, 2, partial=True)
    assert "parts of one trace" in context.notes[0]
    with pytest.raises(ValueError, match="chat is in the format openai, and the files before it in mooncake"):
        replay(*parts, write(tmp_path, [{"prompt": "a"}], "chat"), block_tokens=2)


def sessions(seed):
    """AIPerf's rows in the order of their times, and each one's whole prompt."""
    rng, numbers, histories, times, records, prompts = random.Random(seed), {}, {}, {}, [], []
    for time in range(50):
        session = f"s{rng.randrange(8)}"
        new = "".join(rng.choices("ab", k=rng.randint(4, 11)))
        # First turns share beginnings, and later ones are new text.
        ids = ids_of(new if session not in times else f"{time:04}"[::-1] + new[4:], 4, numbers)
        reply = [object() for _ in range(rng.randint(1, 6))]
        when = {"delay": time - times[session]} if session in times else {"timestamp": time}
        records.append({"session_id": session, "input_length": len(new), "output_length": len(reply), "hash_ids": ids})
        records[-1] |= when
        prompts.append(histories.get(session, []) + [(ids[at // 4], at % 4) for at in range(len(new))])
        histories[session], times[session] = prompts[-1] + reply, time
    return records, prompts


@SEEDS
@pytest.mark.parametrize("grouped", [False, True], ids=["interleaved", "one session after another"])
def test_aiperf_turns_follow_their_sessions_inputs_and_replies(tmp_path, seed, grouped):
    records, prompts = sessions(seed)
    records = sorted(records, key=lambda row: row["session_id"]) if grouped else records
    curve, context = replay(write(tmp_path, records), block_tokens=4)
    assert_same_as_plain_lru(curve, prompts, 4, partial=True)
    assert context.format == "aiperf"


def turn(ids, **more):
    return {"session_id": "a", "input_length": 512 * len(ids), "output_length": 512, "hash_ids": ids, **more}


@pytest.mark.parametrize(
    ("records", "named", "found", "tokens", "hits"),
    [
        ([turn([1]), turn([1, 2])], None, "mooncake", 3, 1),
        ([turn([1]), turn([1, 2])], "aiperf", "aiperf", 5, 1),
        ([turn([1]), turn([2])], "mooncake", "mooncake", 2, 0),
        ([turn([1], session_id=None), turn([1]), turn([2])], None, "aiperf", 5, 2),
        ([turn([1], context_mode="message_array_with_responses"), turn([2])], None, "mooncake", 2, 0),
        ([turn([block], context_mode="deltas_with_responses") for block in (1, 2)], None, "aiperf", 3, 1),
        ([{"session_id": "a", "input_length": 512, "output_length": 512}] * 2, None, "aiperf", 4, 1),
    ],
    ids=["whole prompts", "named turns", "named whole", "late session", "stated whole", "stated replies", "no ids"],
)
def test_turns_are_told_from_whole_prompts(tmp_path, records, named, found, tokens, hits):
    curve, context = replay(write(tmp_path, records), format=named)
    assert (context.format, curve.tokens, curve.at(None)[1]) == (found, 512 * tokens, 512 * hits)
    assert named or "give --format" in context.notes[0]


def test_what_an_aiperf_trace_lacks_is_noted(tmp_path):
    records = [turn([1], output_length=None), turn([2]), turn([3], session_id="b")]
    _, context = replay(write(tmp_path, records))
    assert "without that reply (found 1, the first at" in context.notes[1]
    assert "replayed one after another" in context.notes[2]


def ended(time, length, hashes, size=2):
    replay = {"trace_block_size": size, "input_length": length, "input_sequence_hashes": hashes}
    request = {"request_received_ms": time, "replay": replay}
    return {"schema": "dynamo.request.trace.v1", "event_type": "request_end", "request": request}


@SEEDS
@pytest.mark.parametrize("wrapped", [True, False])
def test_dynamo_is_replayed_in_the_order_of_arrival(tmp_path, seed, wrapped):
    prompts, numbers = workload(seed), {}
    events = [
        ended(time, len(prompt), [2**64 - 1 - each for each in ids_of(prompt, 2, numbers)])
        for time, prompt in enumerate(prompts)
    ]
    random.Random(seed).shuffle(events)
    events.insert(0, {"schema": "dynamo.request.trace.v1", "event_type": "tool_start", "tool": {}})
    events.append({"event_type": "request_end", "request": {"input_tokens": 5}})
    curve, context = replay(write(tmp_path, [{"timestamp": 0, "event": each} if wrapped else each for each in events]))
    assert_same_as_plain_lru(curve, prompts, 2, partial=True)
    assert context.format == "dynamo"
    assert context.notes == [
        f"A request without replay hashes is left out (found 1, the first at {tmp_path}/trace.jsonl, line 62)."
    ]


@SEEDS
@pytest.mark.parametrize("scope", ["global", "local", None])
@pytest.mark.parametrize("inner_start", [0, 100], ids=["sub-agent's own time", "conversation's time"])
def test_weka_interleaves_conversations_and_keeps_ids_to_their_scope(tmp_path, seed, scope, inner_start):
    rng, timed, numbers = random.Random(seed), [], {}

    def steps(owner, start, written_start):
        for step, prompt in enumerate(workload(seed, 8)):
            time = 20 * step + rng.random()
            timed.append((start + time, [(owner, letter) for letter in prompt]))
            yield {"t": written_start + time, "in": len(prompt), "hash_ids": ids_of(prompt, 2, numbers, partial=False)}

    for file in range(3):
        owner = None if scope == "global" else file
        requests = list(steps(owner, 0, 0))
        inner = list(steps(owner if scope else (file, "sub-agent"), 100, inner_start))
        requests[5:5] = [{"t": 100, "type": "subagent", "requests": each} for each in (inner, [])]
        trace = {"block_size": 2, "requests": requests} | ({"hash_id_scope": scope} if scope else {})
        (tmp_path / f"{file}.json").write_text(json.dumps(trace, indent=file or None))
    curve, context = replay(tmp_path)
    assert_same_as_plain_lru(curve, [prompt for _, prompt in sorted(timed)], 2, partial=False)
    assert (context.format, len(context.notes)) == ("weka", 1)


def agent(*requests, **more):
    return {"block_size": 2, "requests": [{"t": 0, **request} for request in requests], **more}


def test_weka_notes_missing_ids_and_several_models(tmp_path):
    trace = agent({"in": 4, "hash_ids": [1, 2], "model": "a"}, {"in": 6, "hash_ids": [1], "model": "b"})
    curve, context = replay(write(tmp_path, [trace]))
    assert (curve.tokens, curve.at(None)) == (10, (1, 2))
    assert "count as misses (found 1" in context.notes[0]
    assert "name 2 models" in context.notes[1]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"input_length": 640, "hash_ids": list(range(10))}], r"--block-tokens \(64 would fit"),
        ([ended(0, 2, [1]), ended(0, 4, [1], size=4)], "line 2: its blocks have 4 tokens, not 2"),
        ([ended(0, 9, [1])], "line 1: 9 tokens do not make 1 blocks of 2"),
        ([{"schema": "dynamo.request.trace.v1", "event_type": "request_payload"}], "--format openai"),
        ([agent({"in": 9})], "no request in the trace has hash_ids"),
        ([agent({"hash_ids": [1]})], "has no `in`"),
        ([agent(hash_id_scope="fleet")], r"'fleet' - at `\$.hash_id_scope`"),
        ([{"ContextTokens": 5, "TIMESTAMP": 0}], "no known format has these fields: 'ContextTokens', 'TIMESTAMP'"),
    ],
)
def test_a_trace_that_cannot_be_replayed_is_refused_with_its_cause(tmp_path, records, message):
    with pytest.raises(ValueError, match=message):
        replay(write(tmp_path, records))
