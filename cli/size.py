"""The ``kvgauge size`` command, which shows a trace's hit ratio against cache size."""

import contextlib
import gc
import math
import sys
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click
import msgspec
from click.core import ParameterSource

from ..common.units import format_size
from ..forecast.curve import Curve, hit_curve
from ..forecast.model_size import DTYPE_BYTES, token_bytes
from ..forecast.traces import mooncake
from ..forecast.traces.formats import FORMATS, read_requests
from ..forecast.traces.shared.context import TraceContext
from .options import FILE, flag
from .progress import ProgressLine

ENOUGH_PERCENT = 90
_PLOT_WIDTH, _PLOT_HEIGHT = 64, 10


@click.command()
@click.argument("trace", type=FILE, nargs=-1, required=True)
@flag("--format", "format_name", type=click.Choice(sorted(FORMATS)), help="The format, if it is not found by itself.")
@flag("--tokenizer", metavar="NAME", help="A Hugging Face model or a folder, for a trace that holds text.")
@flag("--capacity", type=click.IntRange(min=0), multiple=True, metavar="BLOCKS", help="A size to show. Repeatable.")
@flag(
    "--block-tokens",
    type=click.IntRange(min=1, max=2**32),
    default=mooncake.BLOCK_TOKENS,
    show_default="the trace's own; else 512, or 16 for text and for bailian",
    metavar="COUNT",
    help="The tokens in a block.",
)
@flag("--model-config", type=FILE, metavar="FILE", help="A model's config.json, to show sizes in bytes too.")
@flag("--kv-dtype", type=click.Choice(list(DTYPE_BYTES)), help="The cache's dtype, if it is not the model's.")
@flag("--json", "as_json", is_flag=True, help="Print JSON.")
def size(
    trace: tuple[Path, ...],
    format_name: str | None,
    tokenizer: str | None,
    capacity: tuple[int, ...],
    block_tokens: int,
    model_config: Path | None,
    kv_dtype: str | None,
    as_json: bool,
) -> None:
    """Show the hit ratio against cache size for a request trace.

    TRACE is one or more files or folders of JSON or JSON Lines, plain or gzip, or - for standard input. Its format is
    found from its content. The cache is one LRU cache, empty at first.
    """
    if kv_dtype and not model_config:
        raise click.UsageError("--kv-dtype needs --model-config")
    size_is_given = click.get_current_context().get_parameter_source("block_tokens") is not ParameterSource.DEFAULT
    context = TraceContext(format_name, block_tokens if size_is_given else None)
    if tokenizer:
        from .tokenizer import load_tokenizer

        context.load_tokenizer = partial(load_tokenizer, tokenizer)
    try:
        bytes_per_token = token_bytes(model_config, kv_dtype, context.note) if model_config else None
        curve, block_tokens = _replay(trace, context)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    if tokenizer and context.tokenizer is None:
        context.note("The trace holds no text, so --tokenizer is not used")
    block_bytes = bytes_per_token and bytes_per_token * block_tokens

    def point(blocks: int | None) -> dict[str, Any]:
        hit_blocks, hit_tokens = curve.at(blocks)
        return {
            "capacity_blocks": blocks,
            "capacity_tokens": blocks and blocks * block_tokens,
            "capacity_bytes": None if blocks is None or block_bytes is None else blocks * block_bytes,
            "hit_blocks": hit_blocks,
            "hit_tokens": hit_tokens,
            "hit_ratio": hit_tokens / curve.tokens,
        }

    enough = curve.smallest_for(ENOUGH_PERCENT)
    result = {
        "format": context.format,
        "requests": curve.requests,
        "block_references": curve.blocks,
        "distinct_blocks": curve.distinct_blocks,
        "prompt_tokens": curve.tokens,
        "block_tokens": block_tokens,
        "curve": [point(blocks) for blocks in sorted(set(capacity)) or _round_sizes(curve)],
        "unlimited": point(None),
        f"smallest_for_{ENOUGH_PERCENT}_percent": point(enough) if enough else None,
        "notes": [note.encode(errors="backslashreplace").decode() for note in context.notes],
    }
    click.echo(msgspec.json.format(msgspec.json.encode(result)) if as_json else _describe(result, curve))


def _replay(paths: tuple[Path, ...], context: TraceContext) -> tuple[Curve, int]:
    """The trace's curve, and the tokens in its blocks."""
    # The tables of blocks grow large and hold no cycles, so it does not pay to search them often.
    gc.set_threshold(100_000)
    with contextlib.closing(ProgressLine(sys.stderr)) as progress:
        context.progress = progress.show
        requests = read_requests(paths, context)
        # The block size is known once a request has been read.
        if (first := next(requests, None)) and (block_tokens := context.block_tokens):
            curve = hit_curve(chain([first], requests), block_tokens)
            if curve.tokens:
                return curve, block_tokens
    raise ValueError("\n".join([f"{', '.join(map(str, paths))} has no request with a prompt", *context.notes]))


def _round_sizes(curve: Curve) -> list[int]:
    """1, 3, 10, 30 and so on, over the four powers of ten below the size at which the curve stops rising."""
    top = curve.sizes[-1] if curve.sizes else 1
    return [blocks for power in range(20) for blocks in (10**power, 3 * 10**power) if top / 10**4 <= blocks <= top]


def _describe(result: dict[str, Any], curve: Curve) -> str:
    in_bytes = any(point["capacity_bytes"] is not None for point in result["curve"])
    rows = [["Blocks", "Tokens", *["Bytes"] * in_bytes, "Hit blocks", "Hit tokens", "Hit ratio"]]
    for point in (*result["curve"], result["unlimited"]):
        sizes = ["unlimited", "", ""]
        if point["capacity_blocks"] is not None:
            sizes = [f"{point['capacity_blocks']:,}", f"{point['capacity_tokens']:,}"]
            sizes += [format_size(point["capacity_bytes"])] if in_bytes else []
        hits = [f"{point['hit_blocks']:,}", f"{point['hit_tokens']:,}", f"{point['hit_ratio']:.4f}"]
        rows.append(sizes[: 2 + in_bytes] + hits)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "\n".join("   ".join(map(str.rjust, row, widths)) for row in rows)

    head = f"{curve.requests:,} requests, {curve.tokens:,} prompt tokens, {curve.distinct_blocks:,} distinct blocks"
    head += f"\nFormat: {result['format']}, with {result['block_tokens']:,} tokens in a block"
    head += "".join(f"\nNote: {note}" for note in result["notes"])
    if (enough := result[f"smallest_for_{ENOUGH_PERCENT}_percent"]) is None:
        return f"{head}\n\n{table}\n\nNo request repeats a prefix, so no cache would hit."
    amount = f"{enough['capacity_tokens']:,} tokens" + (
        f", {format_size(enough['capacity_bytes'])}" if in_bytes else ""
    )
    verdict = f"{enough['capacity_blocks']:,} blocks ({amount}) get {ENOUGH_PERCENT}% of the possible hits."
    return f"{head}\n\n{table}\n\n{_plot(curve)}\n\n{verdict}"


def _plot(curve: Curve) -> str:
    """The hit ratio over a logarithmic axis of capacity."""
    last = max(math.ceil(math.log10(curve.sizes[-1])), 1)
    first = max(last - 4, 0)
    step = (last - first) / _PLOT_WIDTH
    best = curve.at(None)[1]
    heights = [
        curve.at(round(10 ** (first + step * column)))[1] / best * _PLOT_HEIGHT for column in range(_PLOT_WIDTH + 1)
    ]
    lines = ["Hit ratio"]
    for row in reversed(range(_PLOT_HEIGHT)):
        label = f"{best / curve.tokens * (row + 1) / _PLOT_HEIGHT:.1%}" if row % 2 else ""
        cells = "".join(" ▁▂▃▄▅▆▇█"[round(min(max(height - row, 0), 1) * 8)] for height in heights)
        lines.append(f"{label:>6} │{cells}".rstrip())
    axis = ""
    for power in range(first, last + 1):
        axis = axis.ljust(round((power - first) / step)) + f"{10**power:,}"
    return "\n".join([*lines, f"{'':6} └{'─' * (_PLOT_WIDTH + 1)}", f"{'':8}{axis}", f"{'':8}Blocks"])
