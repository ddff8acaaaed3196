"""Prefill, first-token and queue times, from each engine that has them."""

import pytest

from tests.collectors.support import scrape
from tests.support.upstream import capture

NAMES = (
    *("kvcache_prefill_seconds_total", "kvcache_prefill_tokens_total"),
    *(f"kvcache_{name}_seconds_{part}" for name in ("first_token", "queue") for part in ("count", "sum")),
)
TENSORRT = """
    trtllm_request_prefill_time_seconds_sum 2.5
    trtllm_prompt_tokens_total 1000
    trtllm_prompt_cached_tokens_total 400
    trtllm_time_to_first_token_seconds_count 4
    trtllm_time_to_first_token_seconds_sum 3.5
    trtllm_request_queue_time_seconds_count 4
    trtllm_request_queue_time_seconds_sum 1
"""
TRITON = """
    nv_trt_llm_request_metrics{request_type="active"} 0
    nv_inference_first_response_histogram_ms_count 4
    nv_inference_first_response_histogram_ms_sum 3500
    nv_inference_queue_duration_us 12
"""
# In the captures, 9,075 prompt tokens of 40 requests had 3,552, 3,360 and 3,840 hits.
TIMES = {
    "sglang": (capture("sglang-1.0.1", "5-after-pressure"), [96.68, 9075 - 3360, 40, 264.74, 40, 140.0]),
    "llama.cpp": (capture("llamacpp-b9222", "5-after-pressure"), [234.051, 9075 - 3840, None, None, None, None]),
    "lmdeploy": (capture("lmdeploy-0.18.0", "2-later"), [0.5, 6000 - 3520, 5, 1, 5, 0.5]),
    "vllm": (capture("vllm-0.32.0", "5-after-pressure"), [65.17, 9075 - 3552, 40, 109.26, 40, 33.25]),
    "tensorrt-llm": (TENSORRT, [2.5, 600, 4, 3.5, 4, 1]),
    "triton": (TRITON, [None, None, 4, 3.5, None, None]),
    "a count without its sum": ("vllm:time_to_first_token_seconds_count 4", [None] * 6),
    "a sum below 0": ("vllm:request_queue_time_seconds_count 4\nvllm:request_queue_time_seconds_sum -9", [None] * 6),
}


@pytest.mark.parametrize(("text", "expected"), TIMES.values(), ids=TIMES)
def test_an_engines_times(text, expected):
    page = scrape(text)
    assert [page.value(name) for name in NAMES] == pytest.approx(expected, abs=0.01)


def test_sglangs_first_tokens_are_counted_once_for_all_ranks():
    ranks = "".join(
        f'sglang:prefill_effective_tokens_total{{dp_rank="{rank}",mode="input"}} {tokens}\n'
        for rank, tokens in enumerate((10, 20))
    )
    front_end = "".join(
        f'sglang:time_to_first_token_seconds_{part}{{is_streaming="{streams}"}} 2\n'
        for part in ("count", "sum")
        for streams in ("true", "false")
    )
    page = scrape(ranks + front_end)
    assert page.by("dp_rank", "kvcache_prefill_tokens_total") == {"0": 10, "1": 20}
    assert [(each.labels, each.value) for each in page.find(NAMES[2])] == [({"source": "main"}, 4)]
