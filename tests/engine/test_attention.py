"""The running softmax against attention written out in float64."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgauge.engine.attention import RunningSoftmax, Scoring, score_mask
from tests.engine.support import assert_same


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
        mask = score_mask(new, range(start, stop), window, None, query)
        softmax.add(key[:, start:stop], value[:, start:stop], mask, causal=start == past)

    key, value = (tensor.double().repeat_interleave(4 // shared, 0) for tensor in (key, value))
    scores = query.double() @ key.mT * 0.9
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    distance = torch.arange(past, length)[:, None] - torch.arange(length)
    scores = scores.masked_fill((distance < 0) | (distance >= (window or length)), -torch.inf)
    sink = scoring.sinks.double().exp().view(4, 1, 1) if sinks else 0
    assert_same(softmax.result().double(), scores.exp() / (scores.exp().sum(-1, keepdim=True) + sink) @ value, 1e-5)
