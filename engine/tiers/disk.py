"""The disk tier: one file a page, in a folder that one engine owns at a time."""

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

from ..blocks.keys import CHECKSUM_BYTES, KEY_BYTES, checksum, raw, root_key
from ..errors import LostCopyError, StorageError
from ..layout.groups import Layout

FORMAT_VERSION = 1
_MOST_ENGINES = 256
_MOST_READERS = 4
_LEAST_SHARE = 1 << 20  # bytes; under this, handing a read to another thread costs more than it saves
_ADVICE_BYTES = 128 << 10  # Linux cuts a request to read ahead at the device's limit, which may be this low
_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # a pipe in a file's place must not hang us
# What the system says when a file is gone, or when something else has taken its place.
_NOT_OUR_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENXIO, errno.ESPIPE)
_HEADER = struct.Struct("<8sIIQ")  # magic, version, blocks, bytes of a block
_NAME = re.compile(rf"([0-9a-f]{{16}})-(\d+)-([0-9a-f]{{{2 * KEY_BYTES}}})\.(kv|live)(\.part)?", re.ASCII)


class DiskTier:
    """A file is a header, then each layer's block followed by its checksum, which covers the file's name too.

    ``read`` and ``write`` are safe in any thread. Files are not synced: after a power cut a torn one fails its
    checksum, and costs a recomputation.
    """

    def __init__(self, path: str | os.PathLike[str], budget: int, layout: Layout) -> None:
        self._layout = layout
        self._tag = root_key(layout.describe()).hex()[:16]
        self._header = _HEADER.pack(b"KVGAUGE\0", FORMAT_VERSION, layout.depth, layout.block_bytes)
        self.file_bytes = self.file_size(layout)
        self.slots = budget // self.file_bytes
        self.free_bytes, self.foreign_bytes = budget, 0
        self.foreign: deque[tuple[str, int]] = deque()  # the files of models with another layout, oldest first
        self._readers = ThreadPoolExecutor(_MOST_READERS - 1, thread_name_prefix="kvgauge-read")
        try:
            folder = os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
            self.folder, self._lock = _lock_folder(Path(folder).absolute())
        except OSError as error:
            raise StorageError(
                f"cannot use disk_path {path}: {error.strerror}. Name a folder you can write to"
            ) from None

    @staticmethod
    def file_size(layout: Layout) -> int:
        return _HEADER.size + layout.depth * (layout.block_bytes + CHECKSUM_BYTES)

    def adopt(self) -> list[tuple[str, int, bytes]]:
        """Clear away what a crash left and what exceeds the budget. Returns (name, group, key), oldest first."""
        found = []
        for entry in os.scandir(self.folder):
            if (match := _NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                stat = entry.stat()
                found.append((stat.st_mtime_ns, entry.name, stat.st_size, match))
        adopted = []
        for _, name, size, match in sorted(found, key=lambda file: file[:2], reverse=True):
            tag, group, key, kind, part = match.groups()
            ours = tag == self._tag
            sound = not ours or (size == self.file_bytes and name == self._fitting_name(int(group), key))
            if part or kind == "live" or not sound or size > self.free_bytes:
                self._unlink(name)
                continue
            self.free_bytes -= size
            if ours:
                adopted.append((name, int(group), bytes.fromhex(key)))
            else:
                self.foreign.appendleft((name, size))
                self.foreign_bytes += size
        return adopted[::-1]

    def _fitting_name(self, group: int, key: str) -> str | None:
        return self.name(group, bytes.fromhex(key)) if group < len(self._layout.groups) else None

    def name(self, group: int, key: bytes | None) -> str:
        """A private page's file ends in ``.live``, and is worthless to the next process."""
        return f"{self._tag}-{group}-{(key or os.urandom(KEY_BYTES)).hex()}.{'kv' if key else 'live'}"

    @property
    def has_room(self) -> bool:
        return self.free_bytes >= self.file_bytes

    def reserve(self) -> None:
        self.free_bytes -= self.file_bytes

    def remove(self, name: str) -> None:
        """Delete a file, or forget one that was never written, and refund it."""
        self._unlink(name)
        self.free_bytes += self.file_bytes

    def remove_foreign(self) -> int:
        name, size = self.foreign.popleft()
        self._unlink(name)
        self.free_bytes += size
        self.foreign_bytes -= size
        return size

    def write(self, name: str, blocks: torch.Tensor) -> None:
        """Write a page, so that the file appears whole or not at all."""
        part = self.folder / f"{name}.part"
        try:
            with os.fdopen(_create(part), "wb") as file:
                file.write(self._header)
                for level, block in enumerate(blocks):
                    data = raw(block.cpu())
                    file.write(data)
                    file.write(checksum(f"{name}/{level}", data))
            part.replace(self.folder / name)
        except OSError as error:
            self._unlink(part.name)
            raise StorageError(f"cannot write to {self.folder}: {error.strerror}") from None

    def read(self, name: str, targets: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Fill each (level, contiguous block) from a file, checked. On an error the targets hold rubbish."""
        path = f"{self.folder}/{name}"
        try:
            descriptor = os.open(path, _READING)
            try:
                sound = os.pread(descriptor, _HEADER.size, 0) == self._header and all(
                    self._read_block(descriptor, name, level, target) for level, target in targets
                )
            finally:
                os.close(descriptor)
        except OSError as error:
            kind = LostCopyError if error.errno in _NOT_OUR_FILE else StorageError
            raise kind(f"cannot read {path}: {error.strerror}") from None
        if not sound:
            raise LostCopyError(f"{path} is damaged: it does not match its checksum")

    def read_page(self, name: str, target: torch.Tensor) -> None:
        """``read`` for every level, shared among threads: copying and checking take longer than a fast disk does."""
        blocks = list(enumerate(target))
        most = min(_MOST_READERS, torch.get_num_threads(), len(blocks), target.nbytes // _LEAST_SHARE)
        # Another thread's copy to a GPU would not be on the caller's stream.
        shares = max(1, most) if target.is_cpu else 1
        others = [self._readers.submit(self.read, name, blocks[share::shares]) for share in range(1, shares)]
        try:
            self.read(name, blocks[::shares])
        finally:
            wait(others)
        for other in others:
            other.result()

    def check(self, name: str) -> None:
        """Raise as ``read`` would, with room for only one block."""
        block = torch.empty(self._layout.block_shape, dtype=self._layout.dtype)
        self.read(name, ((level, block) for level in range(self._layout.depth)))

    def _read_block(self, descriptor: int, name: str, level: int, target: torch.Tensor) -> bool:
        landing = target if target.is_cpu else torch.empty_like(target, device="cpu")
        data, stored = raw(landing), bytearray(CHECKSUM_BYTES)
        size = len(data) + CHECKSUM_BYTES
        if os.preadv(descriptor, [data, stored], _HEADER.size + level * size) != size:
            return False
        if landing is not target:
            target.copy_(landing)
        return checksum(f"{name}/{level}", data) == stored

    def read_ahead(self, name: str) -> None:
        """Have the kernel start on a file that is about to be read."""
        with suppress(AttributeError, OSError):
            descriptor = os.open(self.folder / name, _READING)
            try:
                for offset in range(0, self.file_bytes, _ADVICE_BYTES):
                    os.posix_fadvise(descriptor, offset, _ADVICE_BYTES, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)

    def stamp(self, name: str, nanoseconds: int) -> None:
        """A file's time is its place in the next process's eviction order."""
        with suppress(OSError):
            os.utime(self.folder / name, ns=(nanoseconds, nanoseconds))

    def close(self) -> None:
        self._readers.shutdown()
        fcntl.flock(self._lock, fcntl.LOCK_UN)  # A forked worker's copy of the descriptor would keep it.
        self._lock.close()

    def _unlink(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).unlink()


def _create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)


def _lock_folder(path: Path) -> tuple[Path, BinaryIO]:
    """Lock the first numbered folder that no other engine holds. The lock ends with the process, however it ends."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    for number in range(_MOST_ENGINES):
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
    raise OSError(0, f"its {_MOST_ENGINES} folders are in use, or belong to other users")
