"""Small random models, and what the stock cache makes of them."""

import copy
import functools
import inspect

import pytest
import tokenizers
import torch
import transformers

from kvgauge.engine import CacheConfig, CacheEngine
from kvgauge.engine.hf.probe import probe_model
from kvgauge.reports import CacheLayerResidencyStats
from tests.models.tiny import build_tiny
from tests.support.tools import missing

torch.set_num_threads(1)

VOCABULARY = 97
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    # Large weights make attention sharp, so that one wrong key moves the logits.
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_MIXED = ["sliding_attention", "sliding_attention", "full_attention"]
FAMILIES = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 8}),
    "mistral": ("mistral", {"sliding_window": 10}),
    "gemma2": ("gemma2", {"head_dim": 8, "sliding_window": 7, "attn_logit_softcapping": 1.0, "attention": "eager"}),
    "gemma3": ("gemma3_text", {"head_dim": 8, "sliding_window": 9, "num_hidden_layers": 3, "layer_types": _MIXED}),
    "deepseek_v3": (
        "deepseek_v3",
        {
            "num_key_value_heads": 4,
            "kv_lora_rank": 12,
            "q_lora_rank": 16,
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 8,
            "v_head_dim": 6,
            "first_k_dense_replace": 1,
            "moe_intermediate_size": 16,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "n_group": 1,
            "topk_group": 1,
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 8, "sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 1, "attention": "eager"},
    ),
    "gpt2": ("gpt2", {}),
    "bloom": ("bloom", {}),
}
# These have recurrent state, shared KV or chunked attention. They take the same helpers, and come from build_tiny.
NEWER_FAMILIES = ("qwen3_next", "falcon_h1", "jamba", "lfm2", "mamba2", "gemma4_text", "llama4_text")


def build(family="llama", seed=0, dtype=torch.float32, **changes):
    if family in NEWER_FAMILIES and not changes:
        return build_tiny("causal", family, dtype)
    kind, settings = FAMILIES.get(family, (family, {}))
    settings = copy.deepcopy(_SMALL | settings | changes)
    attention = settings.pop("attention", None)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention).eval()


#: For tests that leave the model as it is.
tiny = functools.cache(build)


_probed_once = functools.cache(probe_model)


def probe_each_model_once(patch):
    """For tests that create hundreds of engines on a model that they leave as it is."""
    patch.setattr("kvgauge.engine.engine.probe_model", _probed_once)


def pretrained(name):
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        return missing(f"cannot download {name}: {error}")


def tokens(count, seed=0, rows=1):
    return torch.randint(1, VOCABULARY, (rows, count), generator=torch.Generator().manual_seed(seed))


def with_cache(model, cache):
    """The keyword that passes a cache, in this release of transformers."""
    inner = next(module for module in model.modules() if isinstance(module, transformers.PreTrainedModel))
    return {"cache" if "cache" in inspect.signature(inner.forward).parameters else "past_key_values": cache}


@torch.no_grad()
def stock_logits(model, ids, **arguments):
    return model(ids, **arguments, **with_cache(model, transformers.DynamicCache(config=model.config))).logits


def assert_same(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def assert_rows_add_up(residency):
    rows = [row.stats for row in residency.per_layer] + [residency.per_layer_overflow]
    assert residency.logical_cached_tokens == max(row.logical_cached_tokens for row in rows[:-1])
    for name in set(CacheLayerResidencyStats.__struct_fields__) - {"logical_cached_tokens"}:
        total = (max if name == "attention_scratch_peak_bytes" else sum)(getattr(row, name) for row in rows)
        assert getattr(residency, name) == pytest.approx(total, rel=1e-12), name


def feed(engine, model, ids, **options):
    """Run a prompt through the engine, check its logits against the stock cache's, and return the tokens reused."""
    with engine.cache_for(ids, **options) as cache:
        reused = cache.get_seq_length()
        logits = model(ids[:, reused:], **with_cache(model, cache)).logits
    assert_same(logits, stock_logits(model, ids)[:, reused:])
    return reused


@functools.cache
def layout_of(model, block=4):
    return probe_model(model, block).layout


def config_for(model, device, host=0, disk=0, path=None, block=4, **options):
    """Budgets in blocks a layer. The disk's allows for each file's header and checksums."""
    layout = layout_of(model, block)
    groups = max(1, len(layout.paged))
    size = groups * layout.page_bytes
    return CacheConfig(
        device_budget=device * size,
        host_budget=host * size or None,
        disk_budget=disk * (size + 40 * groups * layout.depth) or None,
        disk_path=path if disk else None,
        block_tokens=block,
        **options,
    )


def engine_for(model, *args, **options):
    return CacheEngine(model, config_for(model, *args, **options))


def save_with_tokenizer(model, folder):
    """A folder that the commands can load, with a token for each printable character."""
    vocabulary = {"<pad>": 0, "<unk>": 1} | {chr(32 + n): 2 + n for n in range(VOCABULARY - 2)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>").save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)
