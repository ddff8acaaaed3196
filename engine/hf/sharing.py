"""Which of a call's tokens have KV that depends on token ids alone, and so may be reused and shared."""

import torch

from ..errors import UnsupportedError
from ..layout.groups import Layout
from ..requests.batch import Batch
from .call import ForwardCall, leading
from .probe import ModelFacts


def length_obstacle(call: ForwardCall, facts: ModelFacts) -> str | None:
    """Why all of the call's KV depends on how long its input is, if it does."""
    limits = facts.limits
    if limits.rope_position is not None and call.last_position() >= limits.rope_position:
        return "it is past the length at which the model's RoPE rescales"
    if limits.columns is not None and call.stop > limits.columns:
        return "it is past the length at which the model attends to only some of its keys"
    return None


def shareable_until(call: ForwardCall, padding: list[int], facts: ModelFacts) -> list[int]:
    """For each row, the first column whose KV depends on more than token ids."""
    if call.plain_until == call.start or call.ids is None:
        return [0] * call.rows
    limits = [[call.plain_until] * call.rows]
    if call.positions is None and call.mask is None:
        return limits[0]
    pads = torch.tensor(padding, device=call.device)[:, None]
    if facts.layout.attention:  # Recurrent layers know no positions.
        new = torch.arange(call.start, call.stop, device=call.device)
        positions = new if call.positions is None else call.positions.to(call.device)
        # Multimodal RoPE has a position on each of several axes. For text they are all the same.
        in_order = (positions == new - pads).reshape(-1, call.rows, call.width).all(0)
        limits.append([call.start + count for count in leading(in_order | (new < pads))])
    if call.mask is not None:
        limits.append(leading(call.mask.to(call.device) | (torch.arange(call.stop, device=call.device) < pads)))
    if (padded := facts.limits.padded_columns) is not None:
        limits.append([padded if pad else call.stop for pad in padding])
    return list(map(min, zip(*limits, strict=True)))


def why_sharing_ends(call: ForwardCall, until: list[int], facts: ModelFacts) -> str:
    """What comes at the columns that ``shareable_until`` gave, for the log."""
    if min(until) >= call.plain_until:
        return "what follows an image depends on that image"
    rows = zip(call.padding(), until, strict=True)
    if any(pad and (end == facts.limits.padded_columns or call.positions is None) for pad, end in rows):
        return "it is padded, and padding changes this model's KV"
    return "it has tokens after a hole in the attention mask or an unusual position id"


def shareable_tokens(call: ForwardCall, columns: range, padding: list[int], until: list[int]) -> list[list[int]]:
    """Each row's token ids in these columns, after its padding and before its column in ``until``."""
    if call.ids is None:
        return [[]] * call.rows
    start = columns.start
    rows = zip(call.ids[:, start - call.start : columns.stop - call.start].tolist(), padding, until, strict=True)
    return [ids[max(0, pad - start) : max(0, end - start)] for ids, pad, end in rows]


def row_padding(batch: Batch, call: ForwardCall, layout: Layout) -> list[int]:
    """Each row's leading padding. Once a row has tokens, its padding is fixed."""
    if len(batch.rows) != call.rows:
        raise UnsupportedError(
            f"the cache holds {len(batch.rows)} sequences and the call has {call.rows}: "
            "repeat them with batch_repeat_interleave, or use engine.generate"
        )
    if layout.chunked and not call.has_usual_mask:
        raise UnsupportedError("a model with chunked attention needs an attention_mask of shape (sequences, tokens)")
    # The model's own attention may look at padding. Chunks of attention count from a row's first real token, though.
    if call.plain_until == call.start and not layout.chunked:
        return [row.padding for row in batch.rows]
    masked = call.padding()
    if layout.attention and any(pad < row.padding for pad, row in zip(masked, batch.rows, strict=True)):
        raise UnsupportedError("attention_mask shows tokens that were padding before: pass the same mask, extended")
    return [row.padding if row.length else pad for pad, row in zip(masked, batch.rows, strict=True)]


def check_prefix_fits(batch: Batch, call: ForwardCall, until: list[int], kv_differs: bool) -> None:
    """The first call after ``cache_for`` must be one that would have computed the same prefix itself."""
    reused = [(row, end) for row, end in zip(batch.rows, until, strict=True) if row.length]
    if reused and kv_differs:
        raise UnsupportedError(
            "the reused prefix does not fit this call: since cache_for, the weights or adapters have changed, or "
            "the input has grown past the length at which RoPE rescales. Call cache_for again, with the whole input"
        )
    if call.plain_until == call.start or call.ids is None:
        return
    mask_differs = any(end < call.start for _, end in reused)
    positions_count_padding = call.positions is None and any(row.padding for row, _ in reused)
    if mask_differs or (positions_count_padding and batch.store.layout.attention):
        raise UnsupportedError(
            "the reused prefix does not fit this call: give cache_for the same attention_mask, and give the model "
            "position_ids that count from each row's first real token, as generate does"
        )
