"""The probe's forward passes, and the questions that their logits answer."""

import inspect
from typing import Any

import torch
from transformers import DynamicCache

from ..patch import cache_keyword


def stock_cache(model: Any) -> DynamicCache:
    return DynamicCache(config=model.config)


@torch.no_grad()
def forward(model: Any, tokens: list[int], cache: DynamicCache, start: int = 0, **by_token: int) -> torch.Tensor:
    """The logits of ``tokens``, after ``start`` cached ones. ``by_token`` has arguments that are the same for all."""
    ids = torch.tensor([tokens], device=model.device)
    arguments: dict[str, Any] = {name: torch.full_like(ids, value) for name, value in by_token.items()}
    # Without these, a model that keeps a position offset would add that of its last image request.
    if start and "position_ids" in inspect.signature(model.forward).parameters:
        arguments["position_ids"] = torch.arange(start, start + len(tokens), device=ids.device)[None]
    # Dropout in a model that is not in eval mode must not move the user's random numbers.
    with torch.random.fork_rng([ids.device] if ids.is_cuda else []):
        logits: torch.Tensor = model(input_ids=ids, use_cache=True, **arguments, **{cache_keyword(model): cache}).logits
    return logits[0]


def looks_ahead(model: Any) -> bool:
    """Whether the second token changes the first one's logits. This is for models whose masks we cannot read."""
    one, other = (forward(model, [1, second], stock_cache(model))[0].nan_to_num(0, 0, 0) for second in (2, 3))
    # An expert rounds differently when it gets both tokens than when it gets one.
    rounding = max(1e-5, 8 * torch.finfo(model.dtype).eps)
    return bool((one - other).abs().max() > rounding * one.abs().max())


def ignores_zero_token_types(model: Any) -> bool:
    """In Gemma 3, a token type of 0 marks text. In GPT-2 it adds an embedding, and in PaliGemma it lifts the mask."""
    plain = forward(model, [1, 2], stock_cache(model))
    return torch.equal(plain[0], forward(model, [1, 2], stock_cache(model), token_type_ids=0)[0])
