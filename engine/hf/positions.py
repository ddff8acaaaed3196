"""Token positions for models with multimodal RoPE, such as Qwen-VL.

An image takes fewer positions than it has tokens. These models keep the difference in ``rope_deltas``, on the model
itself, and add it to every later call that has a filled cache and no ``position_ids``, whichever request that call
belongs to. The engine splits and resumes prompts, so it passes the positions itself.
"""

from typing import Any

import torch

from .call import ForwardCall
from .patch import CACHE_ARGUMENTS


class RequestPositions:
    """Gives one request's calls the positions that they would have on a freshly loaded model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._first_image_call: int | None = None  # The column at which that call began.

    def images_before(self, column: int) -> bool:
        """Whether the request has images in its first ``column`` columns."""
        return self._first_image_call is not None and self._first_image_call < column

    def fill_in(self, call: ForwardCall, reused_ids: torch.Tensor | None) -> None:
        """Add ``position_ids`` to ``call`` where needed. ``reused_ids`` is a prefix that the model has not seen."""
        if self.images_before(call.start):
            return  # The model's offset is this request's own, and nothing after an image is shared.
        self._first_image_call = call.start if call.has_images else None
        if call.has_positions:
            return
        if not call.has_images:
            positions = torch.arange(call.start, call.stop, device=call.device)
            call.arguments["position_ids"] = positions.expand(call.rows, -1)
        elif reused_ids is not None and call.ids is not None:
            whole_prompt = torch.cat([reused_ids.to(call.device).expand(call.rows, -1), call.ids], 1)
            call.arguments["position_ids"] = self._positions_with_images(call, whole_prompt)[..., call.start :]

    def _positions_with_images(self, call: ForwardCall, whole_prompt: torch.Tensor) -> torch.Tensor:
        """Ask the model, as ``generate`` does. It also stores the offset that the following calls need."""
        left_out = ("input_ids", "position_ids", *CACHE_ARGUMENTS)
        arguments = {name: value for name, value in call.arguments.items() if name not in left_out}
        if (types := arguments.get("mm_token_type_ids")) is not None:
            arguments["mm_token_type_ids"] = torch.nn.functional.pad(types[:, -call.width :], (call.start, 0))
        positions: torch.Tensor = self._model._prepare_position_ids_for_generation(whole_prompt, arguments)
        return positions
