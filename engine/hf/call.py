"""One forward call's arguments: whether its KV can be shared, and how it is cut into chunks."""

from itertools import compress
from typing import Any

import torch

from ..errors import UnsupportedError
from .patch import CACHE_ARGUMENTS

_BY_COLUMN = ("input_ids", "inputs_embeds", "position_ids")
_PLAIN = {
    *_BY_COLUMN,
    *CACHE_ARGUMENTS,
    "attention_mask",
    "labels",
    "logits_to_keep",
    "output_hidden_states",
    "return_dict",
    "use_cache",
}


def leading(flags: torch.Tensor) -> list[int]:
    """For each row, how many columns are true before the first that is not."""
    return flags.long().cumprod(-1).sum(-1).tolist()


class ForwardCall:
    """A forward call that adds ``width`` columns to a cache that holds ``start`` columns."""

    def __init__(self, arguments: dict[str, Any], start: int, config: Any) -> None:
        self.arguments, self._config, self.start = arguments, config, start
        self.ids: torch.Tensor | None = arguments.get("input_ids")
        inputs = self.ids if self.ids is not None else arguments.get("inputs_embeds")
        if inputs is None or inputs.ndim < 2 or 0 in inputs.shape:
            raise UnsupportedError("the model needs input_ids or inputs_embeds, with a row for each sequence")
        self.rows, self.width = map(int, inputs.shape[:2])
        self.stop, self.device = start + self.width, inputs.device

        mask, self._positions = arguments.get("attention_mask"), arguments.get("position_ids")
        self.has_positions = self._positions is not None
        usual_mask = mask is None or getattr(mask, "shape", None) == (self.rows, self.stop)
        usual_positions = self._positions is None or self._positions.shape in ((1, self.width), (self.rows, self.width))
        others = any(
            name not in _PLAIN and value is not None and value is not False for name, value in arguments.items()
        )
        # With images, token types, a 4-D mask and the like, the model's own attention must see the call as it is.
        self.needs_own_attention = others or not (usual_mask and usual_positions) or self._wants("output_attentions")
        hides_tokens = usual_mask and mask is not None and not mask.all()
        self.mask: torch.Tensor | None = arguments["attention_mask"].bool() if hides_tokens else None

        keep = arguments.get("logits_to_keep", 0)
        # How many trailing columns the caller wants logits for. It is None if the caller gave a tensor of indices.
        self._keep: int | None = None
        if isinstance(keep, int):
            self._keep = min(keep, self.width) if keep else self.width
        whole_input_needed = arguments.get("labels") is not None or self._wants("output_router_logits")
        self.divisible = not (self.needs_own_attention or whole_input_needed or self._keep is None)

    @property
    def has_images(self) -> bool:
        """Whether the call has images or video, in the arguments of a model with multimodal RoPE."""
        types = self.arguments.get("mm_token_type_ids")
        has_grid = any(self.arguments.get(name) is not None for name in ("image_grid_thw", "video_grid_thw"))
        return has_grid or (types is not None and bool(types[:, -self.width :].any()))

    def _wants(self, output: str) -> bool:
        given = self.arguments.get(output)
        return bool(getattr(self._config, output, False) if given is None else given)

    def skippable(self) -> int:
        """How many leading columns the caller wants no output for."""
        if not self.divisible or self.ids is None or self._wants("output_hidden_states"):
            return 0
        return self.width - (self._keep or 0)

    def last_position(self) -> int:
        return self.stop - 1 if self._positions is None else int(self._positions.max())

    def padding(self) -> list[int]:
        """Each row's leading masked columns."""
        return [0] * self.rows if self.mask is None else leading(~self.mask)

    def tokens_from(self, columns: list[int]) -> list[tuple[int, ...]]:
        """Each row's token ids from its column in ``columns`` on, less those that the mask hides."""
        assert self.ids is not None
        rows = zip(self.ids.tolist(), columns, strict=True)
        if self.mask is None:
            return [tuple(ids[column:]) for ids, column in rows]
        masks = self.mask.tolist()
        return [tuple(compress(ids[column:], mask[column:])) for (ids, column), mask in zip(rows, masks, strict=True)]

    def prompt_tokens(self) -> int:
        """The tokens of a request's first call, without padding. Beams and samples of one prompt count once."""
        if self.ids is not None:
            return sum(map(len, set(self.tokens_from([0] * self.rows))))
        embeds = self.arguments["inputs_embeds"]
        lengths = [self.width] * self.rows if self.mask is None else self.mask.sum(-1).tolist()
        return sum(n for row, n in enumerate(lengths) if not (row and torch.equal(embeds[row], embeds[row - 1])))

    def shareable_until(self, padding: list[int]) -> list[int]:
        """For each row, the first column whose KV depends on more than token ids, through the mask or positions."""
        if self.needs_own_attention or self.ids is None:
            return [0] * self.rows
        if self._positions is None and self.mask is None:
            return [self.stop] * self.rows
        device = self.ids.device
        columns = torch.arange(self.stop if self.mask is not None else 0, device=device)
        new = torch.arange(self.start, self.stop, device=device)
        pads = torch.tensor(padding, device=device)[:, None]
        positions = new if self._positions is None else self._positions.to(device)
        until = [self.start + count for count in leading((positions == new - pads) | (new < pads))]
        if self.mask is None:
            return until
        return list(map(min, until, leading(self.mask.to(device) | (columns < pads))))

    def has_holes(self, padding: list[int]) -> bool:
        """Whether the mask hides more than the leading padding."""
        return self.mask is not None and int((~self.mask).sum()) > sum(padding)

    def shareable_tokens(self, start: int, stop: int, padding: list[int], until: list[int]) -> list[list[int]]:
        """Each row's token ids in these columns, after its padding and before its column in ``until``."""
        if self.ids is None:
            return [[]] * self.rows
        rows = zip(self.ids[:, start - self.start : stop - self.start].tolist(), padding, until, strict=True)
        return [ids[max(0, pad - start) : max(0, end - start)] for ids, pad, end in rows]

    def chunk(self, start: int, stop: int) -> dict[str, Any]:
        """The arguments for these columns alone."""
        if (start, stop) == (self.start, self.stop):
            return self.arguments
        arguments: dict[str, Any] = self.arguments | {"return_dict": True}
        for name in _BY_COLUMN:
            if arguments.get(name) is not None:
                arguments[name] = arguments[name][:, start - self.start : stop - self.start]
        if arguments.get("attention_mask") is not None:
            arguments["attention_mask"] = arguments["attention_mask"][:, :stop]
        if arguments.get("logits_to_keep"):
            arguments["logits_to_keep"] = max(1, stop - max(start, self.stop - (self._keep or 0)))
        return arguments

    def wants_output_of(self, stop: int) -> bool:
        """Whether the chunk that ends at ``stop`` has any part in the result."""
        return stop > self.stop - (self._keep or self.width) or self._wants("output_hidden_states")

    def join(self, outputs: list[Any]) -> Any:
        """The result that the whole call would have given."""
        output = outputs[-1]
        if len(outputs) > 1:
            output.logits = torch.cat([part.logits for part in outputs], 1)[:, -(self._keep or 0) :]
            if output.get("hidden_states"):
                layers = zip(*(part.hidden_states for part in outputs), strict=True)
                output.hidden_states = tuple(torch.cat(parts, 1) for parts in layers)
        return output if self._wants("return_dict") or isinstance(output, tuple) else output.to_tuple()
