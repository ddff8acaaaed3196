"""How many operations each layer dispatches in a decode step on CUDA's plan, beside the stock cache.

A GPU decodes as fast as Python can dispatch, so this count stands in for its speed. It needs no GPU: CUDA's kernels and
streams are stand-ins. The model has the KV shape of an 8B Llama, in bfloat16.

python -m benchmarks.operations
"""

from collections import Counter
from contextlib import ExitStack

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.support import table
from tests.engine.cuda_stand_in import FakeCuda
from tests.engine.support import build, engine_for, tokens, with_cache

BLOCK_TOKENS = 256
LAYERS = 32  # What a step does only once is spread over this many layers.
# Each case has the lengths of its rows, and the share of them that the device holds.
CASES = {
    "1 x 32,768 tokens": ([32768], 1),
    "8 x 4,096 tokens": ([4096] * 8, 1),
    "8 padded rows of up to 4,096 tokens": ([4096 - 100 * row for row in range(8)], 1),
    "1 x 32,768 tokens, three quarters on the host": ([32768], 1 / 4),
}


class _Tally(TorchDispatchMode):
    """Counts operations with and without mere views, and the times that the host would wait for a GPU."""

    def __init__(self, cuda):
        super().__init__()
        self._cuda, self._counts = cuda, Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        self._counts.update(operations=not operator.is_view, with_views=1, waits=bool(needs_values))
        return operator(*args, **kwargs or {})

    def now(self):
        return self._counts + Counter(waits=self._cuda.host_waits)


def _decode(model, cuda, cache, mask):
    """The counts for each layer, from one step of a model with two layers."""
    tally, marks, layers = _Tally(cuda), [], model.model.layers
    with ExitStack() as stack, torch.no_grad():
        # The engine would watch a hook for changes, with operations of its own.
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for layer in layers:
            patch.setattr(layer, "forward", _marking(layer.forward, lambda: marks.append(tally.now())))
        ids, mask = tokens(1, rows=len(mask)), torch.nn.functional.pad(mask, (0, 1), value=1)
        with tally:
            model(ids, attention_mask=mask, position_ids=mask.sum(1, keepdim=True) - 1, **with_cache(model, cache))
    last, total = marks[3] - marks[2], tally.now()
    counts = {name: last[name] + (total[name] - len(layers) * last[name]) / LAYERS for name in total}
    return counts | {"waits": (marks[3] - marks[0])["waits"] / len(layers)}


def _marking(forward, mark):
    def marked(*args, **kwargs):
        mark()
        output = forward(*args, **kwargs)
        mark()
        return output

    return marked


def count(lengths, share_on_device):
    """The engine's counts, and the stock cache's."""
    model = build(dtype=torch.bfloat16, num_attention_heads=16, num_key_value_heads=8, head_dim=128)
    ids = torch.cat([tokens(max(lengths), seed) for seed in range(len(lengths))])
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    blocks = ids.numel() // BLOCK_TOKENS
    budgets = int(blocks * share_on_device) + 2 * len(ids), 0 if share_on_device == 1 else blocks
    with pytest.MonkeyPatch.context() as patch:
        cuda = FakeCuda(patch)
        with engine_for(model, *budgets, block=BLOCK_TOKENS) as engine, engine.cache_for(ids, mask) as cache:
            patch.setattr(FakeCuda, "computes", False)
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            model(ids, attention_mask=mask, position_ids=positions, logits_to_keep=1, **with_cache(model, cache))
            _decode(model, cuda, cache, mask)  # The first step opens a block, which most steps do not.
            ours = _decode(model, cuda, cache, torch.nn.functional.pad(mask, (0, 1), value=1))
    # The stock cache does the same at any length.
    stock, short = transformers.DynamicCache(config=model.config), mask[:, :: max(lengths) // 8]
    model(ids[:, :8], attention_mask=short, **with_cache(model, stock))
    return ours, _decode(model, cuda, stock, short)


def main():
    rows = []
    for name, case in CASES.items():
        ours, stock = count(*case)
        cells = [f"{each['operations']:.0f} ({each['with_views']:.0f})" for each in (ours, stock)]
        rows.append([name, *cells, f"{ours['waits']:g}"])
    table(["Context", "The engine (with views)", "`DynamicCache` (with views)", "The engine's waits"], rows)


if __name__ == "__main__":
    main()
