"""The numbered folder under ``disk_path`` that one engine owns."""

import errno
import fcntl
import os
import shutil
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import StorageError
from .disk_files import NAME, cause, create

_MAX_ENGINES = 256


class LockedFolder:
    """The first numbered folder that no other engine holds. The lock ends with the process, however that ends."""

    def __init__(self, disk_path: str | os.PathLike[str]) -> None:
        self._given = disk_path
        self._parent = Path(os.path.expanduser(disk_path)).absolute()  # noqa: PTH111 (Path's raises on an unknown user)
        self.path, self._lock = self._acquire(None)

    def _acquire(self, preferred: Path | None) -> tuple[Path, BinaryIO]:
        numbered = (self._parent / f"blocks-v1-{number}" for number in range(_MAX_ENGINES))
        try:
            self._parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            for folder in filter(None, (preferred, *numbered)):
                if lock := _lock(folder):
                    return folder, lock
            raise OSError(0, f"its {_MAX_ENGINES} folders are in use, or belong to other users")
        except OSError as error:
            fix = "" if error.errno == errno.EMFILE else ". Name a folder you can write to"
            raise StorageError(f"cannot use disk_path {self._given}: {cause(error)}{fix}") from None

    def renew(self) -> bool:
        """Make and lock the folder again if someone has deleted it. Returns whether that was needed."""
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._lock.fileno()), (self.path / "lock").stat()):
                return False
        old_lock, (self.path, self._lock) = self._lock, self._acquire(self.path)
        old_lock.close()
        return True

    def close(self) -> None:
        # Closing alone would not unlock the folder while a forked worker has a copy of the descriptor.
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        self._lock.close()


def _lock(folder: Path) -> BinaryIO | None:
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        return None
    lock = os.fdopen(create(folder / "lock"), "wb")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


def usable_bytes(disk_path: str | os.PathLike[str]) -> int:
    """The free space, with that of the files which the next engine takes over, so that it is the same at each start."""
    with closing(LockedFolder(disk_path)) as folder:
        ours = sum(entry.stat().st_size for entry in os.scandir(folder.path) if NAME.fullmatch(entry.name))
        return ours + shutil.disk_usage(folder.path).free
