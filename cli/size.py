"""The ``kvgauge size`` command, which shows a trace's hit ratio against cache size."""

import math
from pathlib import Path
from typing import Any

import click
import msgspec

from ..common.units import format_size
from ..forecast.curve import Curve, hit_curve
from ..forecast.model_size import DTYPE_BYTES, token_bytes
from ..forecast.traces.mooncake import read_trace
from .options import FILE, flag

ENOUGH_PERCENT = 90
_PLOT_WIDTH, _PLOT_HEIGHT = 64, 10


@click.command()
@click.argument("trace", type=FILE)
@flag("--capacity", type=click.IntRange(min=0), multiple=True, metavar="BLOCKS", help="A size to show. Repeatable.")
@flag(
    "--block-tokens",
    type=click.IntRange(min=1),
    default=512,
    metavar="COUNT",
    help="The tokens that one id stands for.",
)
@flag("--model-config", type=FILE, metavar="FILE", help="A model's config.json, to show sizes in bytes too.")
@flag("--kv-dtype", type=click.Choice(list(DTYPE_BYTES)), help="The cache's dtype, if it is not the model's.")
@flag("--json", "as_json", is_flag=True, help="Print JSON.")
def size(
    trace: Path,
    capacity: tuple[int, ...],
    block_tokens: int,
    model_config: Path | None,
    kv_dtype: str | None,
    as_json: bool,
) -> None:
    """Show the hit ratio against cache size for a request trace.

    TRACE is in Mooncake's format, plain or gzip: one JSON object a line, with input_length and hash_ids. The cache is
    one LRU cache, empty at first. Give - to read standard input.
    """
    if kv_dtype and not model_config:
        raise click.UsageError("--kv-dtype needs --model-config")
    try:
        block_bytes = block_tokens * token_bytes(model_config, kv_dtype) if model_config else None
        curve = hit_curve(read_trace(trace, block_tokens), block_tokens)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    if not curve.tokens:
        raise click.ClickException(f"{trace} has no request with a prompt")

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
        "requests": curve.requests,
        "block_references": curve.blocks,
        "distinct_blocks": curve.distinct_blocks,
        "prompt_tokens": curve.tokens,
        "block_tokens": block_tokens,
        "curve": [point(blocks) for blocks in sorted(set(capacity)) or _round_sizes(curve)],
        "unlimited": point(None),
        f"smallest_for_{ENOUGH_PERCENT}_percent": point(enough) if enough else None,
    }
    click.echo(msgspec.json.format(msgspec.json.encode(result)) if as_json else _describe(result, curve))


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
