"""The disk tier: one file for each page, in a folder that one engine owns at a time."""

import logging
import os
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress

import torch

from ..config import CacheConfig
from ..layout.groups import Layout
from .base import StoredPage, ThreadedBackend
from .disk_files import NAME, READ_FLAGS, FileFormat, file_name, formats_of, unlink
from .disk_folder import LockedFolder
from .disk_upgrade import upgrade

logger = logging.getLogger(__name__)

_READ_AHEAD_STEP = 128 << 10  # Linux cuts a read-ahead request at the device's limit, which may be this low.


class DiskTier(ThreadedBackend):
    """A tier of files. An address is a file name: the layout's tag, the layer group and the key.

    A slot is the room for the largest file. The budget is kept in bytes, so smaller files can outnumber the slots.
    """

    def __init__(self, config: CacheConfig, budget: int, layout: Layout) -> None:
        super().__init__(budget, layout)
        self._formats = formats_of(layout)
        self._used_bytes = 0
        # The slots that bear each name. There are two while a page leaves memory during its copy in the background.
        self._names: Counter[str] = Counter()
        self._foreign: deque[tuple[str, int]] = deque()  # Files of models with another layout, oldest first.
        self._foreign_bytes = 0
        assert config.disk_path
        self._folder = LockedFolder(config.disk_path)

    @classmethod
    def slot_bytes(cls, layout: Layout) -> int:
        return max(each.file_bytes for each in formats_of(layout))

    def _format(self, address: str) -> FileFormat:
        return self._formats[int(address.split("-")[1])]

    @property
    def free(self) -> int:
        return (self.budget - self._used_bytes) // self._slot_bytes

    @property
    def foreign_bytes(self) -> int:
        return self._foreign_bytes

    def _unused_bytes(self) -> int:
        return self.budget - self._used_bytes - self._foreign_bytes

    def restore(self) -> list[StoredPage]:
        """Also deletes what a crash left behind, and the oldest files that exceed the budget."""
        upgrade(self._folder.path, self.layout)
        found = []
        for entry in os.scandir(self._folder.path):
            if (match := NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                stat = entry.stat()
                found.append((stat.st_mtime_ns, entry.name, stat.st_size, match))
        restored = []
        for _, name, size, match in sorted(found, key=lambda file: file[:2], reverse=True):
            tag, group, key, kind, part = match.groups()
            page = StoredPage(name, int(group), bytes.fromhex(key))
            ours, left_by_a_crash = tag == self.layout.tag, part or kind == "live"
            if left_by_a_crash or size > self._unused_bytes() or (ours and not self._is_well_formed(page, size)):
                self._unlink(name)
            elif ours:
                self._used_bytes += size
                self._names[name] += 1
                restored.append(page)
            else:
                self._foreign.appendleft((name, size))
                self._foreign_bytes += size
        return restored[::-1]

    def _is_well_formed(self, page: StoredPage, size: int) -> bool:
        known_group = page.group < len(self.layout.groups)
        return (
            known_group
            and size == self._formats[page.group].file_bytes
            and page.address == file_name(self.layout.tag, *page[1:])
        )

    def allocate(self, group: int, key: bytes | None, after: str | None = None) -> str:
        self._used_bytes += self._formats[group].file_bytes
        while self._unused_bytes() < 0:
            name, size = self._foreign.popleft()
            self._unlink(name)
            self._foreign_bytes -= size
        self._names[name := file_name(self.layout.tag, group, key)] += 1
        return name

    def release(self, address: str) -> None:
        self._used_bytes -= self._format(address).file_bytes
        self._names[address] -= 1
        if not self._names[address]:
            del self._names[address]
            self._unlink(address)

    def has(self, address: str) -> bool:
        return os.path.lexists(self._folder.path / address)

    def write(self, address: str, blocks: torch.Tensor) -> None:
        if self._folder.renew():
            logger.warning("the disk tier's folder was deleted. It has been made again, as %s", self._folder.path)
        self._format(address).write(self._folder.path / address, blocks)

    def read(self, address: str, targets: Iterable[tuple[int, torch.Tensor]]) -> None:
        self._format(address).read(self._folder.path, address, targets)

    def read_ahead(self, address: str) -> None:
        with suppress(AttributeError, OSError):  # macOS has no posix_fadvise.
            descriptor = os.open(self._folder.path / address, READ_FLAGS)
            try:
                for offset in range(0, self._slot_bytes, _READ_AHEAD_STEP):
                    os.posix_fadvise(descriptor, offset, _READ_AHEAD_STEP, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)

    def record_last_use(self, address: str, nanoseconds: int) -> None:
        with suppress(OSError):
            os.utime(self._folder.path / address, ns=(nanoseconds, nanoseconds))

    def close(self) -> None:
        super().close()
        self._folder.close()

    def _unlink(self, name: str) -> None:
        unlink(self._folder.path / name)


BACKEND = DiskTier
