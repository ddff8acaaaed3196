"""The ``kvgauge verify`` command, which compares the engine's logits with the stock cache's on a user's model."""

import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import click

from .engine_options import engine_errors, model_flags
from .models import check_ids, context_limit, load_model
from .options import flag, interrupt_on_termination, number, require_engine

_DECODED = 8
_FLOAT32_TOLERANCE = 1e-4
_NOISE_ALLOWED = 4
_TEXT = "On day {0} the keeper counted {1} ships from the lighthouse, and wrote the weather beside each name. "


class _Check(NamedTuple):
    """One run through the engine. ``due`` is how many tokens it had to reuse."""

    name: str
    logits: Any
    through_generate: bool
    reused: int
    due: int


@click.command(short_help="Compare the engine's logits with the stock cache's, on your model.")
@click.argument("name", metavar="MODEL")
@model_flags
@flag("--tokens", type=click.IntRange(64), default=256, help="The prompt's length. Pass a sliding window to test it.")
@flag("--tolerance", type=number(0, 1000), help="By default 1e-4, or four times the model's own rounding.")
def verify(name: str, dtype: str, adapter: str | None, tokens: int, tolerance: float | None) -> None:
    """Check that the engine gives MODEL the logits that transformers' own cache does, and that it reuses prefixes.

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

    interrupt_on_termination()
    with engine_errors(), torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        checks = list(_through_the_engine(model, tokenizer, ids, folder))
        stock = {False: _logits(model, ids, None), True: _generated_logits(model, model.generate, tokenizer, ids)}
        if tolerance is None:
            tolerance = max(_FLOAT32_TOLERANCE, _NOISE_ALLOWED * _rounding(model, ids, stock[False]))
    click.echo(f"{name}: {ids.shape[1]} tokens, {model.dtype}, on {model.device}; tolerance {tolerance:.1e}")
    all_exact = True
    for check in checks:
        logits, expected = check.logits, stock[check.through_generate]
        difference = _difference(logits, expected)
        same = int((logits.argmax(-1) == expected[:, -logits.shape[1] :].argmax(-1)).sum())
        all_exact &= (exact := difference <= tolerance)
        reuse = f"{check.reused} tokens reused" + (f", not {check.due}" if check.reused < check.due else "")
        click.echo(
            f"{'ok  ' if exact and check.reused >= check.due else 'FAIL'} {f'{check.name} ({reuse})':<64} "
            f"largest difference {difference:.1e}; same top token at {same} of {logits.shape[1]}"
        )
    if not all_exact:
        raise click.ClickException("the engine's logits differ from the stock cache's: do not use it with this model")
    if any(check.reused < check.due for check in checks):
        raise click.ClickException(
            "the logits are right, but the engine did not reuse this prompt. If a warning above names a length, "
            "only shorter prompts are reused: check one with a lower --tokens"
        )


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

    from ..engine.hf.patch import cache_keyword
    from ..engine.hf.probe import unwrap

    model(ids[:, :1], use_cache=False)  # A short input resets dynamic RoPE, which remembers the longest one so far.
    start, argument, logits = 0 if cache is None else cache.get_seq_length(), cache_keyword(unwrap(model)), []
    for stop in range(max(start + 1, ids.shape[1] - _DECODED), ids.shape[1] + 1):
        output = model(ids[:, start:stop], use_cache=True, **{argument: cache})
        logits.append(output.logits)
        start, cache = stop, output[argument]
    return torch.cat(logits, 1)


def _generated_logits(model: Any, generate: Any, tokenizer: Any, ids: Any) -> Any:
    """The logits of the last few tokens from ``generate``, which is made to choose them."""
    import torch

    prompt = ids[:, :-_DECODED]
    model(ids[:, :1], use_cache=False)
    output = generate(
        input_ids=prompt,
        attention_mask=prompt.new_ones(prompt.shape),
        tokenizer=tokenizer,
        logits_processor=[lambda so_far, scores: _only(ids[0, so_far.shape[1]], scores)],
        max_new_tokens=_DECODED,
        do_sample=False,
        num_beams=1,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits, 1)


def _only(token: Any, scores: Any) -> Any:
    return scores.new_full(scores.shape, float("-inf")).index_fill_(1, token, 0)


def _through_the_engine(model: Any, tokenizer: Any, ids: Any, folder: str) -> Iterator[_Check]:
    from ..engine import CacheEngine

    roomy, tiered = _configs(model, ids.shape[1], folder)
    prompt = ids[:, :-_DECODED]
    reusable = (prompt.shape[1] - 1) // roomy.block_tokens * roomy.block_tokens
    runs = [
        (roomy, {"everything on the device": 0}),
        (tiered, {"spread over device, host and disk": 0, "the same prompt again": reusable}),
        (tiered, {"after a restart": reusable}),
    ]
    for config, checks in runs:
        with CacheEngine(model, config) as engine:
            for check, due in checks.items():
                with engine.cache_for(prompt) as cache:
                    reused = cache.get_seq_length()
                    yield _Check(f"cache_for, {check}", _logits(model, ids, cache), False, reused, due)
                # With a salt of its own, generate must find the blocks that it has stored itself.
                before = _hits(engine)
                logits = _generated_logits(model, partial(engine.generate, salt="generate"), tokenizer, ids)
                yield _Check(f"generate, {check}", logits, True, _hits(engine) - before, due)


def _hits(engine: Any) -> int:
    return sum(engine.report().prefix_cache.hit_tokens.values())


def _configs(model: Any, tokens: int, folder: str) -> tuple[Any, Any]:
    """One in which the prompt fits on the device, and one that spreads it over three tiers."""
    from ..engine import CacheConfig
    from ..engine.hf.probe import probe_model

    block_tokens = tokens // 16
    facts = probe_model(model, block_tokens)
    block = facts.layout.page_bytes * max(1, len(facts.layout.paged))
    checkpoints = facts.layout.page_bytes * len(facts.layout.pieces) * (4 + tokens // CacheConfig.prefill_chunk_tokens)
    # Past such a limit, a model takes its prompt whole, and so in memory.
    whole = any(limit and tokens > limit for limit in (facts.limits.rope_position, facts.limits.columns))
    roomy = CacheConfig(device_budget=20 * block + checkpoints, block_tokens=block_tokens)
    return roomy, CacheConfig(
        device_budget=4 * block,
        host_budget=(20 if whole else 3) * block,
        disk_budget=80 * block + 4 * checkpoints,
        disk_path=folder,
        block_tokens=block_tokens,
    )
