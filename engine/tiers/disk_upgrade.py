"""Converting files of format 1, for models whose layers it cut into many small groups."""

import logging
import os
from pathlib import Path

import torch

from ..errors import LostCopyError, StorageError
from ..layout.groups import Layout
from .disk_files import NAME, FileFormat, file_name, formats_of, unlink

logger = logging.getLogger(__name__)


def upgrade(folder: Path, layout: Layout) -> None:
    """Regroup this layout's old files, one key at a time. A key's old files go only once its new ones are written."""
    if layout.fits_format_1 or not layout.format_1_groups:
        return
    names = (NAME.fullmatch(entry.name) for entry in os.scandir(folder))
    keys = {name[3] for name in names if name and name[1] == layout.format_1_tag and name[0].endswith(".kv")}
    if keys:
        logger.warning("converting the files of %d blocks in %s to format 2. This is done only once", len(keys), folder)
    try:
        for key in keys:
            _upgrade_block(folder, bytes.fromhex(key), layout, layout.format_1_groups)
    except (StorageError, OSError) as error:
        logger.warning("%s. The remaining files are converted at the next start", error)


def _upgrade_block(folder: Path, key: bytes, layout: Layout, old_groups: list[tuple[int, ...]]) -> None:
    old_format = FileFormat(1, len(old_groups[0]), layout.block_bytes)
    names = [file_name(layout.format_1_tag, group, key) for group in range(len(old_groups))]
    blocks: dict[int, torch.Tensor] = {}
    last_used = 0
    for name, layers in zip(names, old_groups, strict=True):
        page = torch.empty(len(layers), *layout.block_shape, dtype=layout.dtype, device="cpu")
        try:
            old_format.read(folder, name, enumerate(page))
        except LostCopyError:
            continue  # The files of sliding-window layers exist for only some blocks.
        blocks |= dict(zip(layers, page, strict=True))
        last_used = max(last_used, (folder / name).stat().st_mtime_ns)
    for number, (group, new_format) in enumerate(zip(layout.groups, formats_of(layout), strict=True)):
        if blocks.keys() >= set(group.layers):
            page = torch.stack([blocks[layer] for layer in group.layers])
            new_format.write(path := folder / file_name(layout.tag, number, key), page)
            os.utime(path, ns=(last_used, last_used))
    for name in names:
        unlink(folder / name)
