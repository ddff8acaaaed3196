"""The running softmax against attention written out in float64, with the CPU's kernels and with CUDA's."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from kvgauge.engine.attention.masks import make_mask, needs_mask
from kvgauge.engine.attention.softmax import RunningSoftmax, Scoring
from kvgauge.engine.layout.kinds import FullAttention, SlidingWindow
from tests.engine.cuda_stand_in import FakeCuda
from tests.engine.support import assert_same

ON_A_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


class Operations(TorchDispatchMode):
    """Each operator that ran, with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator.__name__.partition(".")[0], args))
        return operator(*args, **kwargs or {})


def mask_for(queries, keys, window, visible, like):
    kind = SlidingWindow(None, window) if window else FullAttention(None)
    return make_mask(queries, keys, kind, visible, like) if needs_mask(queries, keys, kind, visible) else None


@pytest.mark.parametrize("device", ["cpu", "stand-in", ON_A_GPU])
@settings(max_examples=100)
@given(
    runs=st.lists(st.sampled_from([1, 5, 300, 513, 2048, 2051, 8203]), max_size=3) | st.just([7] * 20),
    rows=st.sampled_from([1, 1, 2]),
    queries=st.sampled_from([1, 2, 70]),
    shared=st.sampled_from([1, 2, 4]),
    value_size=st.sampled_from([8, 8, 16, 6]),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    window=st.sampled_from([None, None, 3, 400]),
    holes=st.sampled_from([False, False, True]),
    softcap=st.sampled_from([None, None, None, 2.0]),
    sinks=st.booleans(),
)
def test_any_cut_into_runs_gives_plain_attention(
    device, runs, rows, queries, shared, value_size, dtype, window, holes, softcap, sinks
):
    torch.manual_seed(0)
    past, length, place = sum(runs), sum(runs) + queries, "cuda" if device == "cuda" else "cpu"
    shapes = (rows, 4, queries, 8), (rows, shared, length, 8), (rows, shared, length, value_size)
    query, key, value = (torch.randn(shape).to(place, dtype) for shape in shapes)
    scoring = Scoring(0.9, softcap, torch.randn(4).to(place) if sinks else None)
    visible = (torch.rand(length) < 0.5).to(place) if holes else None

    softmax, new = RunningSoftmax(query, scoring), range(past, length)
    with pytest.MonkeyPatch.context() as patch:
        if device == "stand-in":
            FakeCuda(patch)
        for start, stop in itertools.pairwise([0, *itertools.accumulate(runs), length]):
            mask = mask_for(new, range(start, stop), window, visible, query)
            softmax.add(key[:, :, start:stop], value[:, :, start:stop], mask, causal=start == past)
    result = softmax.result().transpose(1, 2).double()

    key, value = (tensor.double().repeat_interleave(4 // shared, 1) for tensor in (key, value))
    scores = query.double() @ key.mT * 0.9
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    distance = (torch.arange(past, length)[:, None] - torch.arange(length)).to(place)
    seen = (distance >= 0) & (distance < (window or length)) & (True if visible is None else visible)
    weights = scores.masked_fill(~seen, -torch.inf).exp()
    sink = scoring.sinks.double().exp().view(4, 1, 1) if sinks else 0
    expected, asking = weights / (weights.sum(-1, keepdim=True) + sink) @ value, seen.any(1)
    assert result.isfinite().all()
    assert_same(result[:, :, asking], expected[:, :, asking], 1e-5 if dtype == torch.float32 else 5e-3)


@pytest.mark.parametrize(
    ("dtype", "sizes", "window", "kernel"),
    [
        (torch.bfloat16, (64, 64), None, "flash"),
        (torch.bfloat16, (64, 64), 3, "efficient"),
        (torch.float32, (64, 64), None, "efficient"),
        (torch.bfloat16, (192, 128), None, "efficient"),
        (torch.bfloat16, (512, 512), None, "efficient"),
        (torch.bfloat16, (20, 20), None, None),
        (torch.float64, (64, 64), None, None),
    ],
)
def test_which_kernel_serves_on_cuda(dtype, sizes, window, kernel, monkeypatch):
    FakeCuda(monkeypatch)
    query, key, value = (
        torch.ones(1, heads, 5, size, dtype=dtype) for heads, size in zip((4, 2, 2), sizes[:1] + sizes, strict=True)
    )
    softmax, mask = RunningSoftmax(query, Scoring(1.0)), mask_for(range(5), range(5), window, None, query)
    with Operations() as operations:
        softmax.add(key, value, mask, causal=True)
    names = [name for name, _ in operations.calls]
    assert [name.split("_")[-2] for name in names if name.endswith("attention")] == [kernel] * bool(kernel)
    assert softmax.fell_back == ("bmm" in names) == (kernel is None)
    assert "_to_copy" not in names or kernel is None


def test_a_run_of_one_key_is_no_outer_product():
    """On CUDA, PyTorch would hand that to Triton, which fails where there is no C compiler."""
    softmax, value = RunningSoftmax(torch.ones(1, 4, 1, 8), Scoring(1.0, softcap=2.0)), torch.randn(1, 2, 1, 8)
    with Operations() as operations:
        softmax.add(torch.ones(1, 2, 1, 8), value, None)
    assert [args[0].shape[2] for name, args in operations.calls if name == "bmm"] == [8]
    assert_same(softmax.result()[0, 0], value[0, :, 0].repeat_interleave(2, 0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_plain_attention_keeps_scores_that_half_precision_would_lose(dtype):
    """Values of another size than the keys take that path on a CPU. The scores are 262,144, and 4 more."""
    query, key, value = (
        torch.tensor([[numbers]], dtype=dtype)
        for numbers in ([[512.0, 1.0]], [[512.0, 0.0], [512.0, 4.0]], [[0.0], [1.0]])
    )
    softmax = RunningSoftmax(query, Scoring(1.0))
    softmax.add(key, value, None)
    assert softmax.result().item() == pytest.approx(1 / (1 + math.exp(-4)), abs=0.005)


@pytest.mark.parametrize("window", [None, 300])
def test_the_scores_of_one_long_call_are_made_a_part_at_a_time(window):
    torch.manual_seed(0)
    query, key, value = torch.randn(1, 1, 3000, 8), torch.randn(1, 1, 3000, 8), torch.randn(1, 1, 3000, 6)
    softmax, new = RunningSoftmax(query, Scoring(1.0)), range(3000)
    softmax.add(key, value, mask_for(new, new, window, None, query), causal=True)
    seen = torch.ones(3000, 3000, dtype=torch.bool).tril().triu(1 - (window or 3000))
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, seen, scale=1.0)
    assert_same(softmax.result().transpose(1, 2), expected, 1e-5)
    assert softmax.scratch_bytes < 3000 * 3000
