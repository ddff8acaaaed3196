"""The remote tier: a store that replicas share, and that evicts by its own policy."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy
import torch

from ...config import CacheConfig
from ...errors import LostCopyError
from ...hashing import tensor_bytes
from ...layout.groups import Layout
from ..base import ThreadedBackend
from ..device_copy import host_side, send
from ..disk_files import FileFormat, file_name, formats_of
from .link import Link, Patience, Store

_BATCH_BYTES = 16 << 20


@dataclass(eq=False)
class RemoteCopy:
    """A page's address: the name and the format of its file on disk. ``levels`` is set by a fetch that succeeds."""

    name: str
    format: FileFormat
    levels: list[memoryview] | None = None


class RemoteTier(ThreadedBackend):
    """A value may vanish at any moment, so this tier has no slots: no page relies on it, and it makes room for none.

    Each call raises ``StorageError`` if the store fails, or keeps it waiting for longer than ``remote_timeout``.
    """

    def __init__(self, config: CacheConfig, layout: Layout) -> None:
        super().__init__(0, layout)
        self._formats, self._timeout = formats_of(layout), config.remote_timeout
        self._store, self._closed = _open_store(config), threading.Event()
        self.reads = Link(self._store, "read from", "prompts are computed without it", self._closed)
        self.writes = Link(self._store, "write to", "new blocks are not shared", self._closed)

    @property
    def free(self) -> int:
        return 0

    def allocate(self, group: int, key: bytes | None, after: RemoteCopy | None = None) -> RemoteCopy:
        return RemoteCopy(file_name(self.layout.tag, group, key), self._formats[group])

    def release(self, address: RemoteCopy) -> None:
        """Free the fetched bytes. The value stays in the store, for other replicas."""
        address.levels = None

    def patience(self) -> Patience:
        return Patience(self._timeout)

    def find(self, addresses: Sequence[RemoteCopy], link: Link, patience: Patience) -> list[bool]:
        """Which of the pages the store has. Asking counts as a use, so the store keeps them longer."""
        return link.wait(link.start(self._store.find, [address.name for address in addresses]), patience)

    def fetch(self, addresses: Sequence[RemoteCopy], patience: Patience) -> Iterator[Sequence[RemoteCopy]]:
        """Give the addresses back in batches, ready for ``read``. The next batch is on its way meanwhile."""
        size = max(1, _BATCH_BYTES // self.layout.page_bytes)
        batches = [addresses[at : at + size] for at in range(0, len(addresses), size)]
        calls = (self.reads.start(self._fetch, batch) for batch in batches)
        call = next(calls)
        for batch in batches:
            self.reads.wait(call, patience)
            call = next(calls, call)
            yield batch

    def _fetch(self, batch: Sequence[RemoteCopy]) -> None:
        values = self._store.get({address.name: address.format.file_bytes for address in batch})
        for address, value in zip(batch, values, strict=True):
            address.levels = address.format.levels_in(address.name, value or b"")

    def read(self, address: RemoteCopy, targets: Iterable[tuple[int, torch.Tensor]]) -> None:
        if (levels := address.levels) is None:
            raise LostCopyError(f"{address.name} in {self._store.name} is damaged, or has just been evicted")
        for level, target in targets:
            if level < len(levels):  # Empty levels are not stored.
                buffer = host_side(target)
                # Unlike a memoryview, numpy lets go of the GIL, so the next batch keeps arriving during this copy.
                numpy.asarray(tensor_bytes(buffer))[:] = levels[level]
                send(buffer, target)

    def write(self, address: RemoteCopy, blocks: torch.Tensor) -> None:
        value = b"".join(address.format.parts(address.name, blocks))
        self.writes.wait(self.writes.start(self._store.put, address.name, value), self.patience())
        self.writes.succeeded()

    def close(self) -> None:
        super().close()
        self._closed.set()
        self.reads.start(self._store.close).wait(self._timeout)


def _open_store(config: CacheConfig) -> Store:
    if config.lmcache_adapter:
        os.environ["LMCACHE_TRACK_USAGE"] = "false"  # Otherwise parts of LMCache report to its makers' server.
        os.environ.setdefault("LMCACHE_LOG_LEVEL", "WARNING")  # It reads this when it is imported.
        from .lmcache import LMCacheStore

        return LMCacheStore(config)
    from .valkey import ValkeyStore

    return ValkeyStore(config)
