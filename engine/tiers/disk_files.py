"""The files of the disk tier: their names, and their bytes in each format.

A file is a header, then each level of a page followed by a checksum that also covers the file's name. In format 1, a
level is one layer's block. In format 2 it may also hold several narrow layers or a part of a checkpoint, and a page's
empty levels are left out.
"""

import errno
import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch

from ..errors import LostCopyError, StorageError
from ..hashing import CHECKSUM_BYTES, KEY_BYTES, checksum, tensor_bytes
from ..layout.groups import Layout
from .device_copy import host_side, send

# The layout's tag, the layer group, the key, whether the page can be shared, and whether it is still being written.
NAME = re.compile(rf"([0-9a-f]{{16}})-(\d+)-([0-9a-f]{{{2 * KEY_BYTES}}})\.(kv|live)(\.part)?", re.ASCII)
READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
# What the system says when a file is gone, or when something else has taken its place.
_NOT_OUR_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENXIO, errno.ESPIPE)
_HEADER = struct.Struct("<8sIIQ")  # Magic, format version, number of levels, bytes in a level.


def file_name(tag: str, group: int, key: bytes | None) -> str:
    """A private page's file ends in ``.live``, since it is of no use to the next process."""
    if key is None:
        return f"{tag}-{group}-{os.urandom(KEY_BYTES).hex()}.live"
    return f"{tag}-{group}-{key.hex()}.kv"


class FileFormat:
    """Reads and writes pages of one size. Files are not synced: one that a power cut has torn fails its checksum."""

    def __init__(self, version: int, levels: int, level_bytes: int) -> None:
        self._header = _HEADER.pack(b"KVGAUGE\0", version, levels, level_bytes)
        self._levels, self._level_bytes = levels, level_bytes
        self.file_bytes = _HEADER.size + levels * (level_bytes + CHECKSUM_BYTES)

    def parts(self, name: str, blocks: torch.Tensor) -> Iterator[bytes | memoryview]:
        """The bytes of a page's file."""
        yield self._header
        for level, block in enumerate(blocks[: self._levels]):
            yield (data := tensor_bytes(block.cpu()))
            yield checksum(f"{name}/{level}", data)

    def levels_in(self, name: str, file: bytes | bytearray) -> list[memoryview] | None:
        """The bytes of each level in a whole file, or ``None`` unless it is the intact file of that name."""
        if len(file) != self.file_bytes or not file.startswith(self._header):
            return None
        whole, step = memoryview(file), self._level_bytes + CHECKSUM_BYTES
        levels = []
        for level, start in enumerate(range(_HEADER.size, len(file), step)):
            levels.append(data := whole[start : start + self._level_bytes])
            if checksum(f"{name}/{level}", data) != whole[start + self._level_bytes : start + step]:
                return None
        return levels

    def write(self, path: Path, blocks: torch.Tensor) -> None:
        """The file appears whole or not at all. If the write fails, an older file of that name stays."""
        part = path.with_name(f"{path.name}.part")
        try:
            with os.fdopen(create(part), "wb") as file:
                file.writelines(self.parts(path.name, blocks))
            part.replace(path)
        except OSError as error:
            unlink(part)
            raise StorageError(f"cannot write to {path.parent}: {cause(error)}") from None

    def read(self, folder: Path, name: str, targets: Iterable[tuple[int, torch.Tensor]]) -> None:
        path = f"{folder}/{name}"
        try:
            descriptor = os.open(path, READ_FLAGS)
            try:
                intact = os.pread(descriptor, _HEADER.size, 0) == self._header and all(
                    self._read_level(descriptor, name, level, target) for level, target in targets
                )
            finally:
                os.close(descriptor)
        except OSError as error:
            kind = LostCopyError if error.errno in _NOT_OUR_FILE else StorageError
            raise kind(f"cannot read {path}: {cause(error)}") from None
        if not intact:
            raise LostCopyError(f"{path} is damaged: it does not match its checksum")

    def _read_level(self, descriptor: int, name: str, level: int, target: torch.Tensor) -> bool:
        """Returns whether the level is intact."""
        if level >= self._levels:
            target.zero_()
            return True
        buffer = host_side(target)
        data, stored_checksum = tensor_bytes(buffer), bytearray(CHECKSUM_BYTES)
        size = len(data) + CHECKSUM_BYTES
        if os.preadv(descriptor, [data, stored_checksum], _HEADER.size + level * size) != size:
            return False
        send(buffer, target)
        return checksum(f"{name}/{level}", data) == stored_checksum


def formats_of(layout: Layout) -> list[FileFormat]:
    """The format of each group's files."""
    version = 1 if layout.fits_format_1 else 2
    return [FileFormat(version, layout.levels(group), layout.block_bytes) for group in range(len(layout.groups))]


def cause(error: OSError) -> str:
    fix = " (close some, or raise the limit with ulimit -n)" if error.errno == errno.EMFILE else ""
    return f"{error.strerror}{fix}"


def create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)


def unlink(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
