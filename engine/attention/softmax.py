"""Attention over keys that arrive in segments, joined by a running softmax."""

from dataclasses import dataclass
from functools import lru_cache

import torch

from ..layout.kinds import Attention

# PyTorch's public attention function does not return the log-sum-exp that is needed to join two segments.
_FUSED_CPU = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_FEW_QUERIES = 64
_MIN_PART_KEYS = 256
_MAX_PARTS = 16
MAX_SCORES = 1 << 20  # The most scores that one head computes at a time.
_MAX_PLAIN_KEYS = 8192


@dataclass(frozen=True)
class Scoring:
    """How a layer turns a query and a key into a score."""

    scale: float
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # For each head, a score that takes attention weight and adds no value.


class RunningSoftmax:
    """One sequence's attention in one layer. Tensors are ``[head, token, size]``; keys may have fewer heads."""

    def __init__(self, query: torch.Tensor, scoring: Scoring) -> None:
        self._query, self._scoring = query, scoring
        self._output: torch.Tensor | None = None
        self._log_sum = query  # A placeholder until there is an output.
        self.scratch_bytes = 0

    def add(self, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, causal: bool = False) -> None:
        """Add a segment. ``mask`` is ``[query, key]`` and is added to the scores.

        ``causal`` says that the keys belong to the queries' own tokens.
        """
        if not key.is_cpu or self._scoring.softcap or key.shape[-1] != value.shape[-1]:
            step = max(1, min(_MAX_PLAIN_KEYS, MAX_SCORES // self._query.shape[1]))
            for start in range(0, key.shape[1], step):
                part = slice(start, start + step)
                part_mask = None if mask is None else mask[:, part]
                self._join(*self._plain(key[:, part], value[:, part], part_mask, start if causal else None))
        elif (
            self._query.shape[1] <= _FEW_QUERIES and key.shape[1] >= 2 * _MIN_PART_KEYS and mask is None and not causal
        ):
            self._join(*self._in_parts(key, value))
        else:
            self._join(*self._fused(key, value, mask, causal))

    def _join(self, output: torch.Tensor, log_sum: torch.Tensor, other_bytes: int) -> None:
        used = output.nbytes + log_sum.nbytes + other_bytes
        if self._output is None:
            self._output, self._log_sum = output, log_sum
        else:
            so_far = self._output.to(log_sum.dtype)
            used += so_far.nbytes + log_sum.nbytes
            self._output = so_far.lerp_(output.to(log_sum.dtype), torch.sigmoid(log_sum - self._log_sum))
            self._log_sum = torch.logaddexp(self._log_sum, log_sum)
        self.scratch_bytes = max(self.scratch_bytes, used)

    def result(self) -> torch.Tensor:
        output, sinks = self._output, self._scoring.sinks
        assert output is not None
        if sinks is not None:
            output = output * torch.sigmoid(self._log_sum - sinks.view(-1, 1, 1))
        return output.to(self._query.dtype)

    def _fused(
        self, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, causal: bool
    ) -> tuple[torch.Tensor, torch.Tensor, int]:
        heads, queries, size = self._query.shape
        shared, key, value = len(key), key[:, None], value[:, None]
        if queries == 1:
            # Heads that share a key head are treated as several queries of it, so that it is read once.
            query, causal = self._query.reshape(shared, 1, -1, size), False
        else:
            query = self._query.view(shared, -1, queries, size)
            key, value = (tensor.expand(-1, heads // shared, -1, -1) for tensor in (key, value))
        output, log_sum = _FUSED_CPU(query, key, value, 0.0, causal, attn_mask=mask, scale=self._scoring.scale)
        return output.reshape(heads, queries, size), log_sum.reshape(heads, queries, 1), _size(mask)

    def _in_parts(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int]:
        """Attention with the keys cut into parts, for when there are too few heads and queries to occupy all threads.

        A part is also small enough to stay in the processor's cache from one head to the next.
        """
        heads, queries, size = self._query.shape
        parts = min(_MAX_PARTS, key.shape[1] // _MIN_PART_KEYS)
        step, extra = divmod(key.shape[1], parts)
        query = self._query.reshape(1, len(key), -1, size).expand(parts, -1, -1, -1)
        key, value = (tensor.unfold(1, step + extra, step).permute(1, 0, 3, 2) for tensor in (key, value))
        mask = _overlap_mask(parts, step, extra, key.dtype) if extra else None
        outputs, log_sums = _FUSED_CPU(query, key, value, attn_mask=mask, scale=self._scoring.scale)
        output = (outputs * log_sums.softmax(0).unsqueeze(-1)).sum(0).reshape(heads, queries, size)
        return output, log_sums.logsumexp(0).reshape(heads, queries, 1), outputs.nbytes + _size(mask)

    def _plain(
        self, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, first_query: int | None
    ) -> tuple[torch.Tensor, torch.Tensor, int]:
        """Attention without a fused kernel. In a causal segment, ``first_query`` is the first key's own query."""
        heads, queries, size = self._query.shape
        # As in the fused kernels: some models' scores overflow float16, or lose all that matters in bfloat16.
        wide = key.to(torch.promote_types(key.dtype, torch.float32))
        query = (self._query.to(wide.dtype) * self._scoring.scale).reshape(len(key), -1, size)
        scores = (query @ wide.mT).view(heads, queries, -1)
        if cap := self._scoring.softcap:
            scores.div_(cap).tanh_().mul_(cap)
        if mask is not None:
            scores += mask
        if first_query is not None and queries > 1:
            later = scores.new_ones(scores.shape[1:], dtype=torch.bool).triu_(1 - first_query)
            scores.masked_fill_(later, torch.finfo(scores.dtype).min)
        top = scores.amax(-1, keepdim=True)
        total = scores.sub_(top).exp_().sum(-1, keepdim=True)
        weights = scores.div_(total).to(value.dtype)
        output = (weights.view(len(key), -1, key.shape[1]) @ value).view(heads, queries, -1)
        copies = 0 if wide is key else wide.nbytes + weights.nbytes
        return output, top + total.log(), scores.nbytes + _size(mask) + copies


@lru_cache(maxsize=8)
def _overlap_mask(parts: int, step: int, extra: int, dtype: torch.dtype) -> torch.Tensor:
    """The mask that hides the overlap. Parts must be equally long, so each reaches ``extra`` keys into the next."""
    mask = torch.zeros(parts, 1, 1, step + extra, dtype=dtype, device="cpu")
    mask[:-1, ..., step:] = -torch.inf
    return mask


def _size(mask: torch.Tensor | None) -> int:
    return 0 if mask is None else mask.nbytes


def score_mask(
    queries: range, keys: range, kind: Attention, visible: torch.Tensor | None, like: torch.Tensor
) -> torch.Tensor | None:
    """What to add to the scores for a window and for masked tokens, if anything. Causality is not in it."""
    allowed = None
    if keys.start < kind.reach(queries[-1]):
        query_at, key_at = (torch.arange(r.start, r.stop, device=like.device) for r in (queries, keys))
        allowed = key_at >= kind.reach(query_at[:, None])
    if visible is not None:
        shown = visible[None, keys.start : keys.stop]
        allowed = shown if allowed is None else allowed & shown
    if allowed is None:
        return None
    # Finite, so that a segment which a query cannot see at all gets no weight, and not NaN.
    return like.new_zeros(allowed.shape).masked_fill_(~allowed, torch.finfo(like.dtype).min / 2)
