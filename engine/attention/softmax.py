"""Attention over keys that arrive in runs, joined by their log-sum-exp."""

from dataclasses import dataclass

import torch

from .kernels import FUSED, Partial, plain
from .masks import LEAST_SCORE, Mask

# Joining takes the same few operations for any number of runs, so small results wait for each other.
_MAX_WAITING = 8
_MAX_WAITING_BYTES = 1 << 20


@dataclass(frozen=True)
class Scoring:
    """How a layer turns a query and a key into a score."""

    scale: float
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # For each head, a score that takes attention weight and adds no value.


class RunningSoftmax:
    """One layer's attention for rows of equal length. Tensors are ``[row, head, token, size]``."""

    def __init__(self, query: torch.Tensor, scoring: Scoring) -> None:
        self._query, self._scoring = query, scoring
        self._rows, self._heads, self._queries, _ = query.shape
        self._waiting: list[Partial] = []
        self._waiting_bytes = self.scratch_bytes = 0
        self.fell_back = False  # Whether a run had to do without a fused kernel.

    def add(self, key: torch.Tensor, value: torch.Tensor, mask: Mask | None, causal: bool = False) -> None:
        """Add a run. ``causal`` says that its keys are the queries' own tokens, which a mask already allows for."""
        if self._queries == 1 and self._query.shape[1] != key.shape[1]:
            # Heads that share a key head become several queries of it, so that it is read once.
            self._query = self._query.reshape(self._rows, key.shape[1], -1, key.shape[3])
        bias, scale, softcap = mask.bias if mask else None, self._scoring.scale, self._scoring.softcap
        arguments = (self._query, key, value, bias, causal and not mask and self._queries > 1, scale)
        fused = FUSED.get(key.device.type)
        whole = fused(*arguments) if fused and not softcap else None
        self.fell_back |= whole is None
        for part in [whole] if whole else plain(*arguments, softcap):
            if mask:
                part.log_sum.masked_fill_(mask.blind, LEAST_SCORE)
            self._waiting.append(part)
            self._waiting_bytes += part.output.nbytes + part.log_sum.nbytes
            self._note_scratch(part.other_bytes)
            if len(self._waiting) >= (2 if self._waiting_bytes > _MAX_WAITING_BYTES else _MAX_WAITING):
                output, log_sums = self._join()
                self._waiting = [Partial(output, log_sums.logsumexp(0).squeeze(-1))]
                self._waiting_bytes = output.nbytes

    def _note_scratch(self, other_bytes: int) -> None:
        self.scratch_bytes = max(self.scratch_bytes, self._waiting_bytes + other_bytes)

    def _join(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The output for all keys so far, and the log-sum-exp of each of its parts."""
        shape = self._query.shape[:3]
        log_sums = torch.cat([part.log_sum for part in self._waiting]).view(-1, *shape, 1)
        outputs = torch.cat([part.output for part in self._waiting]).view(len(log_sums), *shape, -1).to(log_sums.dtype)
        output = outputs.mul_(log_sums.softmax(0)).sum(0)
        self._note_scratch(outputs.nbytes + output.nbytes)
        return output, log_sums

    def result(self) -> torch.Tensor:
        """The output, as ``[row, token, head, size]``."""
        output, sinks = self._waiting[0].output, self._scoring.sinks
        if len(self._waiting) > 1 or output.shape[0] > self._rows or sinks is not None:
            output, log_sums = self._join()
            if sinks is not None:
                output *= torch.sigmoid(log_sums.logsumexp(0) - sinks.view(output.shape[1], -1, 1))
        output = output.to(self._query.dtype)
        return output.reshape(self._rows, 1, self._heads, -1) if self._queries == 1 else output.transpose(1, 2)
