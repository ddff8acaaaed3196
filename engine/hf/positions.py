"""Token positions for models with multimodal RoPE, such as Qwen-VL.

An image takes fewer positions than it has tokens. These models keep the difference in ``rope_deltas``, on the model
itself, and add it to every later call that has a filled cache and no ``position_ids``, whichever request that call
belongs to. So the engine keeps that offset for each request, and passes the positions itself.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .call import ForwardCall
from .patch import CACHE_ARGUMENTS, rope_delta_holders


class RequestPositions:
    """Gives one request's calls the positions that its whole input would get in a single call to a fresh model."""

    def __init__(self, model: Any) -> None:
        self._model, self._holder = model, rope_delta_holders(model)[0]
        # For each call that had images: the column at which it began, and each row's offset after it.
        self._offsets: list[tuple[int, torch.Tensor]] = []

    def offset_at(self, column: int) -> torch.Tensor | None:
        """Each row's ``rope_deltas`` after ``column`` columns, or ``None`` if those have no image."""
        return next((offset for start, offset in reversed(self._offsets) if start < column), None)

    def select(self, rows: Sequence[int]) -> None:
        self._offsets = [(start, offset[list(rows)]) for start, offset in self._offsets]

    @contextmanager
    def numbering(self, call: ForwardCall) -> Iterator[None]:
        """Wraps a call. It adds ``position_ids`` where they are needed, and notes the offset that images leave."""
        self._offsets = [(start, offset) for start, offset in self._offsets if start < call.start]  # After a crop.
        has_images, models_offset = call.has_images, self._holder.rope_deltas
        if call.positions is None:
            if not has_images or call.ids is None:
                call.arguments["position_ids"] = self._text_positions(call)
            elif call.plain_until:
                call.arguments["position_ids"] = self._image_positions(call) + self._text_positions(call)[:, :1]
            # Otherwise the call goes whole into an empty cache, and the model numbers an image correctly by itself.
        yield
        if not has_images:
            return
        positions = call.arguments.get("position_ids")
        if positions is None:
            if self._holder.rope_deltas is not models_offset:
                self._offsets.append((call.start, self._holder.rope_deltas))
        elif positions.ndim == 3:
            # Of four or more axes, the first is not for RoPE: it only counts the tokens.
            axes = positions[1:] if len(positions) > 3 else positions
            last_position = axes.amax((0, 2)).unsqueeze(1).to(call.device)
            self._offsets.append((call.start, last_position - _unmasked_positions(call)[:, -1:]))

    def _text_positions(self, call: ForwardCall) -> torch.Tensor:
        offset = self.offset_at(call.start)
        if offset is None:
            return _columns(call)
        return _unmasked_positions(call) + offset.to(call.device)

    def _image_positions(self, call: ForwardCall) -> torch.Tensor:
        """The positions that ``generate`` would give this call's tokens if they were a prompt of their own."""
        left_out = ("input_ids", "position_ids", *CACHE_ARGUMENTS)
        arguments = {name: value for name, value in call.arguments.items() if name not in left_out}
        for name in ("mm_token_type_ids", "attention_mask"):
            if arguments.get(name) is not None:
                arguments[name] = arguments[name][:, -call.width :]
        if arguments.get("attention_mask") is None:  # Without a mask, it would number only one row.
            arguments["attention_mask"] = torch.ones(call.rows, call.width, dtype=torch.long, device=call.device)
        positions: torch.Tensor = self._model._prepare_position_ids_for_generation(call.ids, arguments)
        return positions


def _columns(call: ForwardCall) -> torch.Tensor:
    return torch.arange(call.start, call.stop, device=call.device).expand(call.rows, -1)


def _unmasked_positions(call: ForwardCall) -> torch.Tensor:
    """The positions of the call's columns, counting only the tokens that its mask shows."""
    if call.mask is None:
        return _columns(call)
    return (call.mask.cumsum(-1) - 1).clamp(min=0)[:, call.start :].to(call.device)
