"""Attention over one run of keys, by PyTorch's fused kernels or else by plain operations.

PyTorch's public attention function does not return the log-sum-exp that joins two runs, so its kernels are called
directly. Tensors are ``[row, head, token, size]``, and keys may have fewer heads than queries. ``bias`` is added to the
scores. ``causal`` says that the keys are the queries' own tokens, and is never given together with a bias.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda

from .masks import LEAST_SCORE, MAX_SCORES, new_bias

_CPU = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_FLASH = torch.ops.aten._scaled_dot_product_flash_attention.default
_EFFICIENT = torch.ops.aten._scaled_dot_product_efficient_attention.default
_CUDA_ALIGNMENT = 16  # In bytes. The flash kernel does not check it, and a misaligned load ends the CUDA context.
_FEW_QUERIES = 64
_MIN_PART_KEYS = 256
_MAX_PARTS = 16
_MAX_PLAIN_KEYS = 8192


class Partial(NamedTuple):
    """Attention over some of the keys. If they were cut into parts, the first dimension has each part's rows."""

    output: Tensor
    log_sum: Tensor  # [row, head, query]
    other_bytes: int = 0  # The working memory that it took besides.


_Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, bool], tuple[Tensor, Tensor]]


def _on_cpu(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> Partial | None:
    if key.shape[-1] != value.shape[-1] or (query.stride(-1), key.stride(-1), value.stride(-1)) != (1, 1, 1):
        return None
    return _spread(partial(_cpu_kernel, scale), query, key, value, bias, causal)


def _cpu_kernel(
    scale: float, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor]:
    output, log_sum = _CPU(query, key, value, 0.0, causal, attn_mask=bias, scale=scale)
    return output, log_sum


def _on_cuda(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> Partial | None:
    """The flash kernel needs half precision and Ampere or later, and takes no bias. The efficient one does the rest."""
    # ROCm has the same operators, but in some of its builds their log-sum-exp is to the base 2.
    if torch.version.hip or not (_is_aligned(query) and _is_aligned(key) and _is_aligned(value)):
        return None
    # The keys stand in for the queries: only the type and the sizes matter, and the efficient kernel wants equal heads.
    kind = cuda.SDPAParams(key, key, value, None, 0.0, False, False)
    if bias is None and cuda.can_use_flash_attention(kind):
        return Partial(*_FLASH(query, key, value, 0.0, causal, scale=scale)[:2])
    if cuda.can_use_efficient_attention(kind):
        return _spread(partial(_efficient_kernel, scale), query, key, value, bias, causal)
    return None


def _is_aligned(tensor: Tensor) -> bool:
    *strides, last = tensor.stride()
    numbers = _CUDA_ALIGNMENT // tensor.itemsize
    return last == 1 and not any(each % numbers for each in (*strides, tensor.shape[-1], int(tensor.storage_offset())))


def _efficient_kernel(
    scale: float, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor]:
    whole_bias = None if bias is None else bias.expand(*query.shape[:3], -1)
    output, log_sum, *_ = _EFFICIENT(query, key, value, whole_bias, True, 0.0, causal, scale=scale)
    return output, log_sum[..., : query.shape[2]]  # The kernel pads it to a multiple of 32 queries.


# For each kind of device, fused attention. It gives None for tensors that no kernel there can take.
FUSED = {"cpu": _on_cpu, "cuda": _on_cuda}


def _spread(kernel: _Kernel, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool) -> Partial:
    """Run a kernel that wants a key head for each query head, and that does not divide the keys among its threads.

    With few queries, most threads would then be idle, so the keys are cut into parts that it takes for rows.
    """
    rows, heads, queries, size = query.shape
    key_heads, parts = key.shape[1], min(_MAX_PARTS, key.shape[2] // _MIN_PART_KEYS)
    if rows == 1 and queries <= _FEW_QUERIES and parts > 1 and bias is None and not causal:
        step, extra = divmod(key.shape[2], parts)
        query = (query if heads == key_heads else query.reshape(1, key_heads, -1, size)).expand(parts, -1, -1, -1)
        key, value = (
            each.as_strided(
                (parts, key_heads, step + extra, each.shape[3]), (step * each.stride(2), *each.stride()[1:])
            )
            for each in (key, value)
        )
        bias = _overlap_bias(parts, step, extra, key.dtype, key.device) if extra else None
    elif heads != key_heads:
        query = query.reshape(rows * key_heads, -1, queries, size)
        key, value = (each.flatten(0, 1)[:, None].expand(-1, heads // key_heads, -1, -1) for each in (key, value))
    output, log_sum = kernel(query, key, value, bias, causal)
    if heads != key_heads:
        output, log_sum = output.reshape(-1, heads, queries, value.shape[3]), log_sum.reshape(-1, heads, queries)
    return Partial(output, log_sum)


@lru_cache(maxsize=8)
def _overlap_bias(parts: int, step: int, extra: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The bias that hides the overlap. Parts must be equally long, so each reaches ``extra`` keys into the next."""
    bias = new_bias((parts, 1, 1, step + extra), dtype, device)
    bias[:-1, ..., step:].fill_(-torch.inf)
    return bias


def plain(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float, softcap: float | None
) -> Iterator[Partial]:
    """Attention without a fused kernel, on so few keys at a time that its scores stay small."""
    rows, heads, queries, size = query.shape
    # As in the fused kernels: some models' scores overflow float16, or lose all that matters in bfloat16.
    wide = torch.promote_types(key.dtype, torch.float32)
    grouped = (query.to(wide) * scale).reshape(rows, key.shape[1], -1, size)
    step = max(1, min(_MAX_PLAIN_KEYS, MAX_SCORES // (rows * queries)))
    for start in range(0, key.shape[2], step):
        keys, values = key[:, :, start : start + step].to(wide), value[:, :, start : start + step]
        scores = (grouped @ keys.mT).view(rows, heads, queries, -1)
        if softcap:
            scores.div_(softcap).tanh_().mul_(softcap)
        if bias is not None:
            scores.add_(bias[:, start : start + step]).clamp_(min=LEAST_SCORE)
        if causal:
            scores.masked_fill_(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu_(1 - start), LEAST_SCORE)
        top = scores.amax(-1, keepdim=True)
        total = scores.sub_(top).exp_().sum(-1, keepdim=True)
        weights = scores.div_(total).to(value.dtype).view(*grouped.shape[:3], -1)
        # On CUDA, PyTorch sends the product of matrices with one key to Triton, which needs a C compiler.
        output = weights * values if keys.shape[2] == 1 else weights @ values
        copies = 0 if wide == key.dtype else keys.nbytes + weights.nbytes
        yield Partial(output.reshape(rows, heads, queries, -1), (top + total.log()).squeeze(-1), scores.nbytes + copies)
