"""One request's recurrent state. It lives in transformers' own cache layers, where the model reads and writes it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import LinearAttentionLayer

from ..errors import UnsupportedError
from .probe.recurrent import CONVOLUTIONS, RECURRENCES, StateFacts, state_tensors

_HISTORY = "recurrent_states_history"


class RequestState:
    """Fills the ``LiveState`` protocol. ``layers`` are those of the request's cache."""

    def __init__(self, facts: StateFacts, layers: Sequence[Any]) -> None:
        self._facts = facts
        self._layers = {index: layers[index] for index in facts.templates}
        self._has_recurrences = any(
            t == RECURRENCES for each in facts.templates.values() for t, *_ in state_tensors(each)
        )
        self._width = 0  # That of the running pass, if it goes on from an earlier one.
        self._recorded = 0  # How many of the latest columns can be taken back.

    def pack(self, row: int) -> torch.Tensor:
        parts = []
        for index, layer in self._layers.items():
            for table, number, template in state_tensors(self._facts.templates[index]):
                tensor = vars(layer)[table][number][row]
                if table == CONVOLUTIONS:  # While the past is recorded, this has a column for each token so far.
                    tensor = torch.nn.functional.pad(tensor, (template.shape[-1] - tensor.shape[-1], 0))
                parts.append(tensor.to(template.dtype).contiguous().view(-1).view(torch.uint8))
        return torch.cat(parts)

    def unpack(self, rows: Sequence[torch.Tensor]) -> None:
        self.reset()
        offset = 0
        for index, layer in self._layers.items():
            attributes = self._facts.templates[index]
            empty_tables = {table: dict.fromkeys(attributes[table]) for table in (CONVOLUTIONS, RECURRENCES)}
            vars(layer).update(_copied(attributes | empty_tables))
            for table, number, template in state_tensors(attributes):
                raw = torch.stack([row[offset : offset + template.nbytes] for row in rows])
                vars(layer)[table][number] = raw.view(template.dtype).view(len(rows), *template.shape[1:])
                offset += template.nbytes

    @contextmanager
    def stepping(self, width: int) -> Iterator[None]:
        before = [(layer, _copied(vars(layer))) for layer in self._layers.values()]  # The model writes in place.
        layer = before[0][0]
        self._width = width if state_tensors(vars(layer)) else 0
        try:
            yield
        except BaseException:
            for layer, attributes in before:
                vars(layer).update(attributes)
            raise
        if not layer.record_past:
            self._recorded = 0
        elif not self._has_recurrences:
            self._recorded += width
        elif hasattr(layer, _HISTORY):
            kept = max(1, self.stepwise_tokens(), layer.recurrent_states_to_keep)
            self._recorded = self._recorded + width if width <= kept else layer.recurrent_states_to_keep

    def stepwise_tokens(self) -> int:
        """How many tokens of this pass the layers must take one by one, in order to go on from their state."""
        return self._width if self._facts.stepwise else 0

    def check_crop(self, columns: int) -> None:
        if columns > self._recorded:
            raise UnsupportedError(
                f"cannot take back {columns} tokens: the recurrent state is known for only the last {self._recorded}. "
                f"Call activate_past_recording(recurrent_states_to_keep={columns}) on the cache before adding them"
            )

    def crop(self, columns: int) -> None:
        for layer in self._layers.values():
            if layer.record_past:
                LinearAttentionLayer.crop(layer, -columns)
        self._recorded = 0

    def select(self, rows: Sequence[int]) -> None:
        for layer in self._layers.values():
            tables = {name: vars(layer)[name] for name in (CONVOLUTIONS, RECURRENCES, _HISTORY) if name in vars(layer)}
            vars(layer).update(tree_map_only(torch.Tensor, lambda tensor: tensor[list(rows)], tables))

    def reset(self) -> None:
        for layer in self._layers.values():
            vars(layer).update(vars(LinearAttentionLayer(layer.number_of_states)), record_past=layer.record_past)
            for history in vars(layer).get(_HISTORY, {}).values():
                history.clear()
        self._recorded = 0


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    copy: dict[str, Any] = tree_map_only(torch.Tensor, torch.clone, attributes)
    return copy
