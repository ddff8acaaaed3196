"""The ``kvgauge verify`` command, which compares the engine's logits with the stock cache's on a user's model."""

import tempfile
from collections.abc import Iterator
from typing import Any

import click

from .engine_options import engine_errors, model_flags
from .models import check_ids, context_limit, load_model
from .options import flag, number, require_engine

_DECODED = 8
_FLOAT32_TOLERANCE = 1e-4
_NOISE_ALLOWED = 4
_TEXT = "On day {0} the keeper counted {1} ships from the lighthouse, and wrote the weather beside each name. "


@click.command(short_help="Compare the engine's logits with the stock cache's, on your model.")
@click.argument("name", metavar="MODEL")
@model_flags
@flag("--tokens", type=click.IntRange(64), default=256, help="The prompt's length. Pass a sliding window to test it.")
@flag("--tolerance", type=number(0, 1000), help="By default 1e-4, or four times the model's own rounding.")
def verify(name: str, dtype: str, adapter: str | None, tokens: int, tolerance: float | None) -> None:
    """Check that the engine gives MODEL the logits that transformers' own cache does.

    MODEL is a Hugging Face name, or a folder. The exit status is 1 if a check fails.
    """
    require_engine("verify")
    import torch

    model, tokenizer = load_model(name, dtype, adapter)
    if (limit := context_limit(model)) and tokens > limit:
        raise click.ClickException(f"--tokens is {tokens}, and the model takes {limit} at most")
    text = "".join(_TEXT.format(day, day * 7 % 31) for day in range(tokens // 8))
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[:, :tokens].to(model.device)
    check_ids(model, ids)

    failed = False
    with engine_errors(), torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        results = list(_through_the_engine(model, ids, folder))
        expected = _logits(model, ids, None)
        if tolerance is None:
            tolerance = max(_FLOAT32_TOLERANCE, _NOISE_ALLOWED * _rounding(model, ids, expected))
        click.echo(f"{name}: {ids.shape[1]} tokens, {model.dtype}, on {model.device}; tolerance {tolerance:.1e}")
        for check, logits in results:
            difference = _difference(logits, expected)
            same = int((logits.argmax(-1) == expected[:, -logits.shape[1] :].argmax(-1)).sum())
            passed = difference <= tolerance
            failed |= not passed
            click.echo(
                f"{'ok  ' if passed else 'FAIL'} {check:<58} largest difference {difference:.1e}; "
                f"same top token at {same} of {logits.shape[1]}"
            )
    if failed:
        raise click.ClickException("the engine's logits differ from the stock cache's: do not use it with this model")


def _rounding(model: Any, ids: Any, expected: Any) -> float:
    """How far the last bit of each embedding moves the logits. Adding in another order does about as much."""

    def nudge(module: Any, arguments: Any, embeddings: Any) -> Any:
        return embeddings.nextafter(embeddings.new_tensor(float("inf")))

    with model.get_input_embeddings().register_forward_hook(nudge):
        return _difference(_logits(model, ids, None), expected)


def _difference(logits: Any, expected: Any) -> float:
    """Over the last tokens that both have. Equal infinities, which mask a token, do not differ."""
    expected = expected[:, -logits.shape[1] :]
    return float((logits.float() - expected.float()).masked_fill(logits == expected, 0).abs().max())


def _logits(model: Any, ids: Any, cache: Any) -> Any:
    """Prefill what the cache lacks but for the last few tokens, and decode those one by one."""
    import torch

    from ..engine.hf.probe import cache_argument

    model(ids[:, :1], use_cache=False)  # A short input resets dynamic RoPE, which remembers the longest one so far.
    start, argument, logits = 0 if cache is None else cache.get_seq_length(), cache_argument(model), []
    for stop in range(max(start + 1, ids.shape[1] - _DECODED), ids.shape[1] + 1):
        output = model(ids[:, start:stop], use_cache=True, **{argument: cache})
        logits.append(output.logits)
        start, cache = stop, output[argument]
    return torch.cat(logits, 1)


def _through_the_engine(model: Any, ids: Any, folder: str) -> Iterator[tuple[str, Any]]:
    from ..engine import CacheConfig, CacheEngine
    from ..engine.hf.probe import probe_model

    block_tokens = ids.shape[1] // 16
    facts = probe_model(model, block_tokens)
    block = facts.layout.page_bytes * len(facts.layout.groups)
    # Past the length at which its RoPE rescales, a model takes its prompt whole, and so in memory.
    host = 3 if facts.rope_limit is None or ids.shape[1] <= facts.rope_limit else 20
    roomy = CacheConfig(device_budget=20 * block, block_tokens=block_tokens)
    tiered = CacheConfig(
        device_budget=4 * block,
        host_budget=host * block,
        disk_budget=80 * block,
        disk_path=folder,
        block_tokens=block_tokens,
    )
    runs = [
        (roomy, ["everything on the device"]),
        (tiered, ["spread over device, host and disk", "the same prompt again"]),
        (tiered, ["after a restart"]),
    ]
    for config, checks in runs:
        with CacheEngine(model, config) as engine:
            for check in checks:
                with engine.cache_for(ids[:, :-_DECODED]) as cache:
                    yield f"{check} ({cache.get_seq_length()} tokens reused)", _logits(model, ids, cache)
