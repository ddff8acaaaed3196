"""The protocol that every tier fills."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import torch

from ..layout.groups import Layout
from .device_copy import Completion

_MAX_READ_THREADS = 4
_MIN_BYTES_PER_THREAD = 1 << 20  # Below this, handing a read to another thread costs more than it saves.

# Where a page is within one tier, in that tier's own terms: a slot number, a file name and so on.
Address = Any


class StoredPage(NamedTuple):
    """A page that a tier kept from an earlier process."""

    address: Address
    group: int
    key: bytes


class TierBackend(ABC):
    """A fixed number of slots, each holding the bytes of one page: a tensor ``[level, token, number]``.

    A backend only stores bytes. The engine decides what goes where, and counts it. The five abstract members are all
    that a tier needs; the others have defaults for a tier that keeps nothing between processes.

    ``read`` and ``write`` may be called from any thread. They raise ``LostCopyError`` when the copy is known to be
    missing or damaged, and ``StorageError`` for any other failure.
    """

    def __init__(self, budget: int, layout: Layout) -> None:
        self.budget, self.layout = budget, layout
        self._slot_bytes = self.slot_bytes(layout)
        self.slots = budget // self._slot_bytes

    @property
    @abstractmethod
    def free(self) -> int:
        """How many more pages fit."""

    @abstractmethod
    def allocate(self, group: int, key: bytes | None, after: Address = None) -> Address:
        """Take a free slot for a page. ``key`` is ``None`` for a private page; ``after`` is its predecessor's slot."""

    @abstractmethod
    def release(self, address: Address) -> None:
        """Free a slot, whether or not it was ever written."""

    @abstractmethod
    def write(self, address: Address, blocks: torch.Tensor) -> Completion | None:
        """Store a page. A memory tier returns the running copy; a storage tier returns when it has finished."""

    @abstractmethod
    def read(self, address: Address, targets: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Copy the block at each level into the tensor beside it. After an error, the tensors hold rubbish."""

    @classmethod
    def slot_bytes(cls, layout: Layout) -> int:
        """How much of the budget one page takes."""
        return layout.page_bytes

    @property
    def foreign_bytes(self) -> int:
        """How much of the budget other models' data takes. ``allocate`` may reclaim it, so it counts as free."""
        return 0

    @property
    def has_spare_slot(self) -> bool:
        """Whether a page fits without reclaiming anything."""
        return (self.free - 1) * self._slot_bytes >= self.foreign_bytes

    def has(self, address: Address) -> bool:
        """A cheap check that a written page is still there. It does not read the page."""
        return True

    def read_page(self, address: Address, target: torch.Tensor) -> None:
        self.read(address, enumerate(target))

    def check(self, address: Address) -> None:
        """Raise as ``read`` would, using only one block of memory."""
        block = torch.empty(self.layout.block_shape, dtype=self.layout.dtype, device="cpu")
        self.read(address, ((level, block) for level in range(self.layout.depth)))

    def restore(self) -> list[StoredPage]:
        """The pages kept from an earlier process, least recently used first. Their slots count as taken."""
        return []

    def read_ahead(self, address: Address) -> None:  # noqa: B027
        """A hint that this page will be read soon."""

    def record_last_use(self, address: Address, nanoseconds: int) -> None:  # noqa: B027
        """Keep the time by which ``restore`` orders this page."""

    def close(self) -> None:  # noqa: B027
        """Give back memory, threads and locks."""


class ThreadedBackend(TierBackend):
    """A tier that reads a page with several threads. Copying into new memory is often slower than the storage is."""

    def __init__(self, budget: int, layout: Layout) -> None:
        super().__init__(budget, layout)
        self._readers = ThreadPoolExecutor(_MAX_READ_THREADS - 1, thread_name_prefix="kvgauge-read")

    def read_page(self, address: Address, target: torch.Tensor) -> None:
        blocks = list(enumerate(target))
        useful = min(_MAX_READ_THREADS, torch.get_num_threads(), len(blocks), target.nbytes // _MIN_BYTES_PER_THREAD)
        # Another thread's copy to a GPU would not be on the caller's stream.
        threads = max(1, useful) if target.is_cpu else 1
        others = [self._readers.submit(self.read, address, blocks[first::threads]) for first in range(1, threads)]
        try:
            self.read(address, blocks[::threads])
        finally:
            wait(others)
        for other in others:
            other.result()

    def close(self) -> None:
        self._readers.shutdown()
