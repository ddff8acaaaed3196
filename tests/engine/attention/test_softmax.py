"""The running softmax against attention written out in float64."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgauge.engine.attention.softmax import RunningSoftmax, Scoring, score_mask
from kvgauge.engine.layout.kinds import FullAttention, SlidingWindow
from tests.engine.support import assert_same


def kind_with(window):
    return SlidingWindow(None, window) if window else FullAttention(None)


@settings(max_examples=80)
@given(
    runs=st.lists(st.sampled_from([1, 5, 300, 513, 2048, 2051, 8203]), max_size=3),
    queries=st.sampled_from([1, 2, 70]),
    shared=st.sampled_from([1, 2, 4]),
    value_size=st.sampled_from([8, 6]),
    window=st.sampled_from([None, None, 3, 400]),
    softcap=st.sampled_from([None, None, 2.0]),
    sinks=st.booleans(),
)
def test_any_cut_into_runs_gives_plain_attention(runs, queries, shared, value_size, window, softcap, sinks):
    torch.manual_seed(0)
    past, length = sum(runs), sum(runs) + queries
    query, key, value = (
        torch.randn(4, queries, 8),
        torch.randn(shared, length, 8),
        torch.randn(shared, length, value_size),
    )
    scoring = Scoring(0.9, softcap, torch.randn(4) if sinks else None)

    softmax, new = RunningSoftmax(query, scoring), range(past, length)
    for start, stop in itertools.pairwise([0, *itertools.accumulate(runs), length]):
        mask = score_mask(new, range(start, stop), kind_with(window), None, query)
        softmax.add(key[:, start:stop], value[:, start:stop], mask, causal=start == past)

    key, value = (tensor.double().repeat_interleave(4 // shared, 0) for tensor in (key, value))
    scores = query.double() @ key.mT * 0.9
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    distance = torch.arange(past, length)[:, None] - torch.arange(length)
    scores = scores.masked_fill((distance < 0) | (distance >= (window or length)), -torch.inf)
    sink = scoring.sinks.double().exp().view(4, 1, 1) if sinks else 0
    assert_same(softmax.result().double(), scores.exp() / (scores.exp().sum(-1, keepdim=True) + sink) @ value, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_path_of_a_gpu_keeps_scores_that_half_precision_would_lose(dtype):
    """Values of another size than the keys take it on a CPU. The scores are 262,144, and 4 more."""
    query = torch.tensor([[[512.0, 1.0]]], dtype=dtype)
    key, value = torch.tensor([[[512.0, 0.0], [512.0, 4.0]]], dtype=dtype), torch.tensor([[[0.0], [1.0]]], dtype=dtype)
    softmax = RunningSoftmax(query, Scoring(1.0))
    softmax.add(key, value, None)
    assert softmax.result().item() == pytest.approx(1 / (1 + math.exp(-4)), abs=0.005)


@pytest.mark.parametrize("window", [None, 300])
def test_the_scores_of_one_long_call_are_made_a_part_at_a_time(window):
    torch.manual_seed(0)
    query, key, value = torch.randn(1, 3000, 8), torch.randn(1, 3000, 8), torch.randn(1, 3000, 6)
    softmax, new = RunningSoftmax(query, Scoring(1.0)), range(3000)
    softmax.add(key, value, score_mask(new, new, kind_with(window), None, query), causal=True)
    seen = torch.ones(3000, 3000, dtype=torch.bool).tril().triu(1 - (window or 3000))
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, seen, scale=1.0)
    assert_same(softmax.result(), expected, 1e-5)
    assert softmax.scratch_bytes < 3000 * 3000
