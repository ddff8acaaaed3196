"""One forward call's arguments, and how it is cut into chunks and rows."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch.utils._pytree import tree_map

from ..errors import UnsupportedError
from .arguments import BY_COLUMN, TOKEN_TYPES, extra_arguments, first_image_column, types_of_new_columns
from .probe import ModelFacts


def leading(flags: torch.Tensor) -> list[int]:
    """For each row, how many columns are true before the first that is not."""
    return flags.long().cumprod(-1).sum(-1).tolist()


class ForwardCall:
    """A forward call that adds ``width`` columns to a cache that holds ``start`` columns.

    The columns before ``plain_until`` are plain text. The rest have images, token types, a 4-D mask or the like, and
    the model's own attention must see them together. ``unusual`` then says what they have.
    """

    def __init__(self, arguments: dict[str, Any], start: int, facts: ModelFacts, outputs_from: int = 0) -> None:
        """``outputs_from`` is the first column whose logits the caller is known to use."""
        self.arguments, self._facts, self.start = arguments, facts, start
        self.ids: torch.Tensor | None = arguments.get("input_ids")
        inputs = self.ids if self.ids is not None else arguments.get("inputs_embeds")
        if inputs is None or inputs.ndim < 2 or 0 in inputs.shape:
            raise UnsupportedError("the model needs input_ids or inputs_embeds, with a row for each sequence")
        self.rows, self.width = map(int, inputs.shape[:2])
        self.stop, self.device = start + self.width, inputs.device

        mask, self.positions = arguments.get("attention_mask"), arguments.get("position_ids")
        if not facts.layout.attention and start and getattr(mask, "shape", None) == (self.rows, self.width):
            mask = torch.nn.functional.pad(arguments["attention_mask"], (start, 0), value=1)
            self.arguments = arguments = arguments | {"attention_mask": mask}
        self.has_usual_mask = mask is None or getattr(mask, "shape", None) == (self.rows, self.stop)
        hides_tokens = self.has_usual_mask and mask is not None and not mask.all()
        self.mask: torch.Tensor | None = arguments["attention_mask"].bool() if hides_tokens else None

        keep = arguments.get("logits_to_keep", 0)
        # How many trailing columns the caller wants logits for. It is None if the caller gave a tensor of indices.
        self._keep: int | None = None
        if isinstance(keep, int):
            self._keep = min(keep, self.width) if keep else min(self.width, max(1, self.stop - outputs_from))
        labelled = arguments.get("labels") is not None
        self._divisible = not (labelled or self._wants("output_router_logits") or self._keep is None)

        self._extra = extra_arguments(arguments, facts, range(start, self.stop))
        self.unusual, self.plain_until = self._unusual_throughout(), self.stop
        self._first_image = first_image_column(arguments, self._extra, facts) if self._divisible else None
        if self.unusual:
            self.plain_until = start
        elif self._extra:
            self.unusual = f"images, token types or other arguments that KV may depend on ({', '.join(self._extra)})"
            self.plain_until = start + (self._first_image or 0)

    def _unusual_throughout(self) -> str | None:
        shape = (1, self.width) if self.positions is None else self.positions.shape
        if not self.has_usual_mask:
            return "an attention_mask that does not have one value for each token"
        if len(shape) > 3 or shape[-2:] not in ((1, self.width), (self.rows, self.width)):
            return "position_ids that do not have one value for each token"
        if self.mask is not None and self._facts.limits.sees_padding:
            return "padding, which this model attends to"
        return "output_attentions" if self._wants("output_attentions") else None

    @property
    def divisible_until(self) -> int:
        return self.plain_until if self._divisible else self.start

    @property
    def has_images(self) -> bool:
        """Whether the call has images or video, in the arguments of a model with multimodal RoPE."""
        types = self.arguments.get("mm_token_type_ids")
        has_grid = any(self.arguments.get(name) is not None for name in ("image_grid_thw", "video_grid_thw"))
        return has_grid or (types is not None and bool(types[:, -self.width :].any()))

    def _wants(self, output: str) -> bool:
        given = self.arguments.get(output)
        return bool(getattr(self._facts.config, output, False) if given is None else given)

    def skippable(self) -> int:
        """How many leading columns the caller wants no output for."""
        if self.ids is None or self._wants("output_hidden_states"):
            return 0
        return min(self.divisible_until - self.start, self.width - (self._keep or 0))

    def last_position(self) -> int:
        return self.stop - 1 if self.positions is None else int(self.positions.max())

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

    def sequences(self) -> list[tuple[int, ...]]:
        """Each row's tokens without its padding. Where they are not known, rows count as equal."""
        padding = self.padding()
        if self.start or self.ids is None:
            return [(0,) * (self.stop - pad) for pad in padding]
        return [tuple(ids[pad:]) for ids, pad in zip(self.ids.tolist(), padding, strict=True)]

    def prompt_tokens(self) -> int:
        """The tokens of a request's first call, without padding. Beams and samples of one prompt count once."""
        if self.ids is not None:
            return sum(map(len, set(self.tokens_from([0] * self.rows))))
        embeds = self.arguments["inputs_embeds"]
        lengths = [self.width] * self.rows if self.mask is None else self.mask.sum(-1).tolist()
        return sum(n for row, n in enumerate(lengths) if not (row and torch.equal(embeds[row], embeds[row - 1])))

    def has_holes(self, padding: list[int]) -> bool:
        """Whether the mask hides more than the leading padding."""
        return self.mask is not None and int((~self.mask).sum()) > sum(padding)

    def chunk(self, start: int, stop: int) -> dict[str, Any]:
        """The arguments for these columns alone."""
        plain = stop <= self.plain_until
        left_out = {*self._extra, *TOKEN_TYPES, "cache_position"} if plain else set()
        arguments = {name: value for name, value in self.arguments.items() if name not in left_out}
        if self._facts.limits.counts_positions_from_zero and self.positions is None:
            arguments["position_ids"] = torch.arange(self.start, self.stop, device=self.device)[None]
        # A model that builds masks from token types looks them up by column, counting the cached ones too.
        types_from = 0 if "create_masks_for_generate" in vars(type(self._facts.model)) else start
        for name in TOKEN_TYPES:
            if arguments.get(name) is not None and start and self._first_image is not None:
                types = types_of_new_columns(arguments[name], self.width)
                arguments[name] = torch.nn.functional.pad(types, (self.start - types_from, 0))
        if self.has_usual_mask and arguments.get("attention_mask") is not None:
            # A model without attention takes a mask for the new columns alone.
            first = 0 if self._facts.layout.attention else start
            arguments["attention_mask"] = arguments["attention_mask"][:, first:stop]
        if (start, stop) == (self.start, self.stop):
            return arguments
        arguments["return_dict"] = True
        for name in BY_COLUMN:
            if arguments.get(name) is not None:
                along = -1 if name == "position_ids" else 1
                arguments[name] = arguments[name].narrow(along, start - self.start, stop - start)
        if arguments.get("logits_to_keep"):
            arguments["logits_to_keep"] = max(1, stop - max(start, self.stop - (self._keep or 0)))
        return arguments

    def distinct_rows(self) -> tuple[list[int], list[int]]:
        """The first row of each distinct input, and for every row the number of its input among those."""
        assert self.ids is not None
        parts = [self.ids] if self.mask is None else [self.ids, self.mask]
        if self.positions is not None:
            parts += self.positions.expand(*self.positions.shape[:-2], self.rows, -1).reshape(-1, *self.ids.shape)
        inputs = list(map(tuple, torch.cat([part.to(self.ids) for part in parts], 1).tolist()))
        firsts = sorted(map(inputs.index, set(inputs)))
        return firsts, [firsts.index(inputs.index(each)) for each in inputs]

    def of_rows(self, rows: Sequence[int]) -> "ForwardCall":
        """The same call with only these rows. It must be plain text throughout."""
        arguments = self.chunk(self.start, self.stop)
        for name in ("input_ids", "attention_mask", "position_ids"):
            if (value := arguments.get(name)) is not None and value.shape[-2] == self.rows:
                arguments[name] = value[..., list(rows), :]
        return ForwardCall(arguments | {"return_dict": True}, self.start, self._facts, self.stop - (self._keep or 0))

    def before(self, column: int) -> "ForwardCall":
        """The part of this call before ``column``, which is to be run only for its KV."""
        return ForwardCall(self.chunk(self.start, column), self.start, self._facts)

    def wants_output_of(self, stop: int) -> bool:
        """Whether the chunk that ends at ``stop`` has any part in the result."""
        return stop > self.stop - (self._keep or self.width) or self._wants("output_hidden_states")

    def join(self, outputs: list[Any], rows: Sequence[int] | None = None) -> Any:
        """The result that the whole call would have given. ``rows`` maps its rows to those of ``outputs``."""
        output = outputs[-1]
        if len(outputs) > 1:
            output.logits = torch.cat([part.logits for part in outputs], 1)[:, -(self._keep or 0) :]
            if output.get("hidden_states"):
                layers = zip(*(part.hidden_states for part in outputs), strict=True)
                output.hidden_states = tuple(torch.cat(parts, 1) for parts in layers)
        if rows:
            for name in output.keys() & {"logits", "hidden_states"}:
                output[name] = tree_map(lambda tensor: tensor[list(rows)], output[name])
        return output if self._wants("return_dict") or isinstance(output, tuple) else output.to_tuple()
