"""The disk tier: one file for each page, in a folder that one engine owns at a time."""

import errno
import fcntl
import os
import re
import struct
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import torch

from ..config import CacheConfig
from ..errors import LostCopyError, StorageError
from ..hashing import CHECKSUM_BYTES, KEY_BYTES, checksum, tensor_bytes
from ..layout.groups import Layout
from .base import StoredPage, TierBackend

FORMAT_VERSION = 1
_MAX_ENGINES = 256
_MAX_READ_THREADS = 4
_MIN_BYTES_PER_THREAD = 1 << 20  # Below this, handing a read to another thread costs more than it saves.
_READ_AHEAD_STEP = 128 << 10  # Linux cuts a read-ahead request at the device's limit, which may be this low.
_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
# What the system says when a file is gone, or when something else has taken its place.
_NOT_OUR_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENXIO, errno.ESPIPE)
_HEADER = struct.Struct("<8sIIQ")  # Magic, format version, number of blocks, bytes in a block.
_NAME = re.compile(rf"([0-9a-f]{{16}})-(\d+)-([0-9a-f]{{{2 * KEY_BYTES}}})\.(kv|live)(\.part)?", re.ASCII)


class DiskTier(TierBackend):
    """A tier of files. An address is a file name: the layout's tag, the layer group and the key.

    A file is a header, then each layer's block followed by a checksum that also covers the file's name. Files are not
    synced: after a power cut, a torn file fails its checksum and is computed again.
    """

    def __init__(self, config: CacheConfig, budget: int, layout: Layout) -> None:
        super().__init__(budget, layout)
        self._header = _HEADER.pack(b"KVGAUGE\0", FORMAT_VERSION, layout.depth, layout.block_bytes)
        self._file_bytes = self.slot_bytes(layout)
        self._used_slots = 0
        self._foreign: deque[tuple[str, int]] = deque()  # Files of models with another layout, oldest first.
        self._foreign_bytes = 0
        self._readers = ThreadPoolExecutor(_MAX_READ_THREADS - 1, thread_name_prefix="kvgauge-read")
        assert config.disk_path
        try:
            folder = os.path.expanduser(config.disk_path)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
            self.folder, self._lock = _lock_folder(Path(folder).absolute())
        except OSError as error:
            fix = "" if error.errno == errno.EMFILE else ". Name a folder you can write to"
            raise StorageError(f"cannot use disk_path {config.disk_path}: {_cause(error)}{fix}") from None

    @classmethod
    def slot_bytes(cls, layout: Layout) -> int:
        return _HEADER.size + layout.depth * (layout.block_bytes + CHECKSUM_BYTES)

    @property
    def free(self) -> int:
        return self.slots - self._used_slots

    @property
    def foreign_bytes(self) -> int:
        return self._foreign_bytes

    def _unused_bytes(self) -> int:
        return self.budget - self._used_slots * self._file_bytes - self._foreign_bytes

    def restore(self) -> list[StoredPage]:
        """Also deletes what a crash left behind, and the oldest files that exceed the budget."""
        found = []
        for entry in os.scandir(self.folder):
            if (match := _NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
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
                self._used_slots += 1
                restored.append(page)
            else:
                self._foreign.appendleft((name, size))
                self._foreign_bytes += size
        return restored[::-1]

    def _is_well_formed(self, page: StoredPage, size: int) -> bool:
        known_group = page.group < len(self.layout.groups)
        return known_group and size == self._file_bytes and page.address == self._name(page.group, page.key)

    def _name(self, group: int, key: bytes | None) -> str:
        """A private page's file ends in ``.live``, since it is of no use to the next process."""
        if key is None:
            return f"{self.layout.tag}-{group}-{os.urandom(KEY_BYTES).hex()}.live"
        return f"{self.layout.tag}-{group}-{key.hex()}.kv"

    def allocate(self, group: int, key: bytes | None, after: str | None = None) -> str:
        self._used_slots += 1
        while self._unused_bytes() < 0:
            name, size = self._foreign.popleft()
            self._unlink(name)
            self._foreign_bytes -= size
        return self._name(group, key)

    def release(self, address: str) -> None:
        self._unlink(address)
        self._used_slots -= 1

    def write(self, address: str, blocks: torch.Tensor) -> None:
        """The file appears whole or not at all. If the write fails, an older file of that name stays."""
        part = self.folder / f"{address}.part"
        try:
            with os.fdopen(_create(part), "wb") as file:
                file.write(self._header)
                for level, block in enumerate(blocks):
                    data = tensor_bytes(block.cpu())
                    file.write(data)
                    file.write(checksum(f"{address}/{level}", data))
            part.replace(self.folder / address)
        except OSError as error:
            self._unlink(part.name)
            raise StorageError(f"cannot write to {self.folder}: {_cause(error)}") from None

    def read(self, address: str, targets: Iterable[tuple[int, torch.Tensor]]) -> None:
        path = f"{self.folder}/{address}"
        try:
            descriptor = os.open(path, _READ_FLAGS)
            try:
                intact = os.pread(descriptor, _HEADER.size, 0) == self._header and all(
                    self._read_block(descriptor, address, level, target) for level, target in targets
                )
            finally:
                os.close(descriptor)
        except OSError as error:
            kind = LostCopyError if error.errno in _NOT_OUR_FILE else StorageError
            raise kind(f"cannot read {path}: {_cause(error)}") from None
        if not intact:
            raise LostCopyError(f"{path} is damaged: it does not match its checksum")

    def read_page(self, address: str, target: torch.Tensor) -> None:
        """Several threads share the levels, because copying and checking take longer than a fast disk does."""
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

    def _read_block(self, descriptor: int, name: str, level: int, target: torch.Tensor) -> bool:
        """Returns whether the block is intact."""
        buffer = target if target.is_cpu else torch.empty_like(target, device="cpu")
        data, stored_checksum = tensor_bytes(buffer), bytearray(CHECKSUM_BYTES)
        size = len(data) + CHECKSUM_BYTES
        if os.preadv(descriptor, [data, stored_checksum], _HEADER.size + level * size) != size:
            return False
        if buffer is not target:
            target.copy_(buffer)
        return checksum(f"{name}/{level}", data) == stored_checksum

    def read_ahead(self, address: str) -> None:
        with suppress(AttributeError, OSError):  # macOS has no posix_fadvise.
            descriptor = os.open(self.folder / address, _READ_FLAGS)
            try:
                for offset in range(0, self._file_bytes, _READ_AHEAD_STEP):
                    os.posix_fadvise(descriptor, offset, _READ_AHEAD_STEP, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)

    def record_last_use(self, address: str, nanoseconds: int) -> None:
        with suppress(OSError):
            os.utime(self.folder / address, ns=(nanoseconds, nanoseconds))

    def close(self) -> None:
        self._readers.shutdown()
        # Closing alone would not unlock the folder while a forked worker has a copy of the descriptor.
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        self._lock.close()

    def _unlink(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).unlink()


def _cause(error: OSError) -> str:
    fix = " (close some, or raise the limit with ulimit -n)" if error.errno == errno.EMFILE else ""
    return f"{error.strerror}{fix}"


def _create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)


def _lock_folder(path: Path) -> tuple[Path, BinaryIO]:
    """Lock the first numbered folder that no other engine holds. The lock ends with the process, however it ends."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    for number in range(_MAX_ENGINES):
        folder = path / f"blocks-v{FORMAT_VERSION}-{number}"
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.stat().st_uid != os.geteuid():
            continue
        lock = os.fdopen(_create(folder / "lock"), "wb")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
        else:
            return folder, lock
    raise OSError(0, f"its {_MAX_ENGINES} folders are in use, or belong to other users")


BACKEND = DiskTier
