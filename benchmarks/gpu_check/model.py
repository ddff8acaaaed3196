"""The random model that the steps run, and the two sets of budgets that they share."""

import gc

import torch
import transformers

from benchmarks.caches import BLOCK_TOKENS, CacheBench

from .size import CheckSize


def random_bench(size: CheckSize) -> CacheBench:
    """A new model, always with the same weights. They are drawn on the device, and never pass through RAM."""
    gc.collect()  # A card may have no room for the last step's model beside this one.
    torch.cuda.empty_cache()
    config = transformers.LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.width,
        intermediate_size=size.mlp_size,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        head_dim=size.head_size,
        max_position_embeddings=2 * size.tokens,
        # Llama's 0.02 at its own width. A narrower model needs more, or it would attend to all tokens alike.
        initializer_range=1.28 / size.width**0.5,
    )
    if not size.on_gpu:
        torch.set_num_threads(1)  # On a busy machine, more threads make a tiny model slower.
    torch.manual_seed(0)
    with torch.device(size.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    return CacheBench(model.eval())


def whole(tokens: int) -> int:
    """A budget, in blocks, for a context and the tokens that are decoded after it."""
    return tokens // BLOCK_TOKENS + 2


def quarter(tokens: int) -> int:
    """A budget, in blocks, for a quarter of a context and the block that is being filled."""
    return tokens // BLOCK_TOKENS // 4 + 1
