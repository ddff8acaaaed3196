"""The kinds of layer. Each says what it stores, from where a prefix can resume, and what it may drop."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

_Position = TypeVar("_Position", int, torch.Tensor)


class KVShape(NamedTuple):
    """One token's KV in one layer. In a ``latent`` (MLA) layer, the value part holds the rotary part of the key."""

    heads: int
    key_size: int
    value_size: int
    latent: bool = False

    @property
    def width(self) -> int:
        return self.heads * (self.key_size + self.value_size)

    def describe(self) -> str:
        return f"{self.heads}x({self.key_size}+{self.value_size}){' latent' if self.latent else ''}"


@dataclass(frozen=True)
class Attention(ABC):
    """A layer that stores KV for each token. ``window`` is the most tokens that a query sees, or ``None`` for all."""

    shape: KVShape
    window: int | None = None

    @abstractmethod
    def reach(self, position: _Position) -> _Position:
        """The earliest position that a query at ``position`` attends to. It may be negative."""

    @abstractmethod
    def describe(self) -> str: ...

    def first_visible(self, position: int) -> int:
        return max(0, self.reach(position))

    def resumes_at(self, tokens: int, block_tokens: int) -> bool:
        return True

    def needed(self, tokens: int, block_tokens: int) -> range:
        """The blocks that a sequence needs in order to go on from ``tokens`` tokens. It may drop the earlier ones.

        The last block is always among them, so that no prefix counts as cached without having been computed.
        """
        if tokens <= 0:
            return range(0)
        return range(min(self.first_visible(tokens), tokens - 1) // block_tokens, -(-tokens // block_tokens))


class FullAttention(Attention):
    """A query sees every token before it, so nothing can be dropped."""

    def reach(self, position: _Position) -> _Position:
        return position * 0

    def describe(self) -> str:
        return "full"


@dataclass(frozen=True)
class SlidingWindow(Attention):
    """A query sees the last ``window`` tokens."""

    window: int = 1

    def reach(self, position: _Position) -> _Position:
        return position - self.window + 1

    def describe(self) -> str:
        return str(self.window)


@dataclass(frozen=True)
class ChunkedAttention(Attention):
    """The sequence is cut into chunks of ``window`` tokens, and a query sees only its own chunk."""

    window: int = 1

    def reach(self, position: _Position) -> _Position:
        return position - position % self.window

    def describe(self) -> str:
        return f"chunks of {self.window}"


@dataclass(frozen=True)
class RecurrentState:
    """Tensors of a fixed size that sum up all tokens so far. ``tensors`` has the shape and type of each, for one row.

    They are stored as checkpoints at block boundaries. A prefix resumes only at a checkpoint, and needs no earlier one.
    """

    tensors: tuple[tuple[torch.Size, torch.dtype], ...]

    @property
    def nbytes(self) -> int:
        return sum(shape.numel() * dtype.itemsize for shape, dtype in self.tensors)

    def resumes_at(self, tokens: int, block_tokens: int) -> bool:
        return tokens % block_tokens == 0

    def needed(self, tokens: int, block_tokens: int) -> range:
        """A checkpoint goes by the number and the key of the block that it follows."""
        return range(max(0, tokens // block_tokens - 1), tokens // block_tokens)

    def describe(self) -> str:
        return "+".join(f"{str(dtype).removeprefix('torch.')}{list(shape)}" for shape, dtype in self.tensors)


class LayerSpec(NamedTuple):
    """What one layer keeps: KV, recurrent state, both, or nothing. ``borrows`` is the layer whose KV it reads."""

    attention: Attention | None = None
    state: RecurrentState | None = None
    borrows: int | None = None
