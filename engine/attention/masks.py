"""The masks for windows and hidden tokens, in the form that every attention kernel takes."""

from typing import NamedTuple

import torch

from ..layout.kinds import Attention

MAX_SCORES = 1 << 20  # The most entries of a mask, and the most scores that plain attention computes for a head.
LEAST_SCORE = torch.finfo(torch.float32).min / 2  # It is finite, so that no difference of two scores is NaN.
_ROW_ALIGNMENT = 16  # CUDA's efficient kernel refuses a bias whose rows are not aligned.


class Mask(NamedTuple):
    """Which keys of one run each query sees.

    Kernels differ in what they make of a query that sees no key. So the bias lets such a query see them all, and
    ``blind`` says that its result must get no weight.
    """

    bias: torch.Tensor  # [query, key], or one row for all queries.
    blind: torch.Tensor  # [query]


def needs_mask(queries: range, keys: range, kind: Attention, visible: torch.Tensor | None) -> bool:
    """Whether anything but causality hides some of the keys from some of the queries."""
    return visible is not None or keys.start < kind.reach(queries[-1])


def make_mask(queries: range, keys: range, kind: Attention, visible: torch.Tensor | None, like: torch.Tensor) -> Mask:
    """The whole mask, causality included. ``visible`` has an entry for each position in the row."""
    query_at, key_at = (torch.arange(each.start, each.stop, device=like.device) for each in (queries, keys))
    allowed = (
        like.new_ones(1, len(keys), dtype=torch.bool) if visible is None else visible[None, keys.start : keys.stop]
    )
    if keys.start < kind.reach(queries[-1]):
        allowed = allowed & (key_at >= kind.reach(query_at[:, None]))
    if keys[-1] > queries.start:
        allowed = allowed & (key_at <= query_at[:, None])
    sees = allowed.any(1, keepdim=True)
    bias = new_bias(allowed.shape, like.dtype, like.device).masked_fill_(sees & ~allowed, -torch.inf)
    return Mask(bias, ~sees[:, 0])


def new_bias(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    *rows, keys = shape
    return torch.zeros(*rows, keys + -keys % _ROW_ALIGNMENT, dtype=dtype, device=device)[..., :keys]
