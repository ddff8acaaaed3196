"""Finding the cause of each token that a prompt has to compute, from what became of its blocks."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal

from ...reports.types import MissCause
from ..layout.groups import Layout
from ..layout.kinds import FullAttention
from ..telemetry.losses import Loss

# What became of one page. None means that the engine has no record of it.
Fate = Literal["cached"] | Loss | None


def causes_of(
    layout: Layout, keys: Sequence[bytes], start: int, stop: int, fate_of: Callable[[bytes, int], Fate]
) -> Counter[MissCause]:
    """The causes of the tokens from ``start``, which is as far as the cache could serve the prompt, up to ``stop``.

    A block that is still cached, or that a sliding window had passed, would have been no obstacle by itself. It takes
    the cause of the nearest lost block before it, or else of the first one after it.
    """
    size, first = layout.block_tokens, start // layout.block_tokens
    blocks = [[fate_of(key, group) for group in range(len(layout.groups))] for key in keys[first:]]
    # A key covers all tokens before it, so every block up to the last known one has been computed before.
    while blocks and not any(blocks[-1]):
        blocks.pop()
    losses = [_loss_of(layout, fates) for fates in blocks]
    # With no loss, either a window discarded blocks to save room, or only the last token is left, as it always is.
    # A checkpoint that was never taken is no loss.
    all_cached = all(fate == "cached" for fates in blocks for fate in fates[: len(layout.paged)])
    cause: MissCause = next(filter(None, losses), "first_seen" if all_cached else "evicted")

    missed: Counter[MissCause] = Counter()
    for index, loss in enumerate(losses, first):
        cause = loss or cause
        missed[cause] += (index + 1) * size - max(start, index * size)
    missed["first_seen"] += stop - start - missed.total()
    return missed


def _loss_of(layout: Layout, fates: Sequence[Fate]) -> MissCause | None:
    """Why a block that was computed before is missing. Layers with full attention come first."""
    for group, fate in zip(layout.groups, fates, strict=True):
        if fate is None and isinstance(group.kind, FullAttention):
            return "cleared"  # It went before this engine started, while the blocks after it stayed on disk.
        if fate is not None and fate != "cached" and fate != "passed":
            return fate
    return None
