"""Measuring what a transformers model really keeps for a token.

    python -m tests.forecast.real_caches

compares kvgauge's figure for every type of model that generates text, in its default size and without weights. It takes
a few minutes, so run it when transformers is upgraded. test_real_caches.py is its quick form.
"""

import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from kvgauge.forecast.model_size import token_bytes

TOKENS = 7


def measured(model):
    """The values in a model's cache: ``kv`` and ``indexer`` for one token, and ``state`` for the whole prompt."""
    with torch.no_grad():
        ids = torch.ones(1, TOKENS, dtype=torch.long, device=model.device)
        cache = model.eval()(input_ids=ids, use_cache=True).past_key_values
    values = Counter()
    for name, tensor in _tensors(cache, "", {}):
        if TOKENS in tensor.shape[-2:]:
            values["indexer" if name == "indexer" else "kv"] += tensor.numel() // TOKENS
        elif tensor.dim():
            values["state"] += tensor.numel()
    return +values


def _tensors(thing, name, seen):
    if id(thing) in seen:
        return
    seen[id(thing)] = thing
    if isinstance(thing, torch.Tensor):
        yield name, thing
    elif isinstance(thing, list | tuple):
        for item in thing:
            yield from _tensors(item, name, seen)
    elif isinstance(thing, dict):
        for key, item in thing.items():
            yield from _tensors(item, key, seen)
    elif hasattr(thing, "__dict__") and not isinstance(thing, type | transformers.PreTrainedConfig | torch.nn.Module):
        yield from _tensors(vars(thing), name, seen)


def computed(folder):
    """kvgauge's figure as the values that take the cache's dtype, and the bytes of the indexers, which do not."""
    narrow, wide = token_bytes(folder, "fp8"), token_bytes(folder, "float16")
    return wide - narrow, 2 * narrow - wide


def compare(kind, builder, folder):
    try:
        config = transformers.AutoConfig.for_model(kind)
        config.save_pretrained(folder)
    except Exception:
        return "no default config"
    try:
        values, indexer_bytes = computed(folder)
    except ValueError:
        return "refused"
    for experts in ("batched_mm", "eager"):  # The first needs no real routing, but not every model has it.
        try:
            with torch.device("meta"):
                real = measured(
                    builder.from_config(config, attn_implementation="eager", experts_implementation=experts)
                )
        except Exception:
            continue
        if not real:
            return "keeps no cache"
        same = (
            values == real["kv"] and not real["state"] and 0 <= indexer_bytes - real["indexer"] <= real["indexer"] / 16
        )
        return "equal" if same else "WRONG"
    return "does not run without weights"


def main():
    transformers.logging.set_verbosity_error()
    builders = dict.fromkeys(
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, transformers.AutoModelForImageTextToText
    )
    builders |= dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM)
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        for kind, builder in builders.items():
            outcomes.setdefault(compare(kind, builder, Path(folder)), []).append(kind)
    for outcome, kinds in outcomes.items():
        print(f"{outcome}, {len(kinds)}: {' '.join(kinds)}\n")
    return "WRONG" in outcomes


if __name__ == "__main__":
    raise SystemExit(main())
