"""Prompt caches: a prefix's KV as safetensors shards and a manifest, in a folder that can go to another machine."""

import logging
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import safetensors
import safetensors.torch
import torch

from ..common.files import decode_text
from .blocks.block_table import BlockTable
from .blocks.keys import POSITIONS_PART, chain, root_key
from .blocks.page import KVPage
from .blocks.store import PageStore
from .errors import BudgetError, StorageError, UnsupportedError
from .hashing import checksum, tensor_bytes
from .layout.groups import Layout
from .telemetry.counters import Counters

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # Format 2 adds checkpoints, and layers that differ in shape or store nothing.
_MANIFEST = "manifest.json"
_SHARD_BYTES = 64 << 20


class _Heading(msgspec.Struct):
    """The part of a manifest that every version of the format has."""

    format: Literal["kvgauge-prompt-cache"]
    version: int


class _Manifest(_Heading):
    """The contents of ``manifest.json``. ``model`` has the parts of the model's fingerprint."""

    model: dict[str, str]
    tokens: list[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]]
    # The checksums, by file and then by tensor. The pattern keeps a manifest from naming a file outside its folder.
    shards: dict[Annotated[str, msgspec.Meta(pattern=r"\Ashard-[0-9]{5}\.safetensors\Z")], dict[str, str]]


def _parts(layout: Layout, group: int) -> list[int | str]:
    """What a page is stored as: a tensor for each of its layers, or one for its piece of a checkpoint."""
    return [f"state.{layout.pieces.index(group)}"] if group in layout.pieces else [*layout.groups[group].layers]


def _tensor_name(index: int, part: int | str) -> str:
    return f"block.{index}.layer.{part}"


def _tensor_of(layout: Layout, page: torch.Tensor, part: int | str) -> torch.Tensor:
    return layout.block_of(part, page) if isinstance(part, int) else page


def _checksum(key: bytes, part: int | str, block: torch.Tensor) -> str:
    """The checksum covers the block's unsalted key, which ties the bytes to the manifest's tokens and model."""
    return checksum(f"{key.hex()}/{part}", tensor_bytes(block)).hex()


def check_target(path: Path) -> None:
    """Raise if saving as ``path`` would replace anything."""
    if path.is_symlink() or (path.exists() and (not path.is_dir() or any(path.iterdir()))):
        raise StorageError(f"cannot save a prompt cache as {path}: it exists. Remove it, or choose another name")


def save(path: Path, row: BlockTable, fingerprint: Mapping[str, str], store: PageStore) -> None:
    """Write a row's full blocks and the points at which it can resume. Hold the store's lock."""
    layout = store.layout
    found = [
        (n, store.catalog.find(key, group)) for n, key in enumerate(row.keys) for group in range(len(layout.groups))
    ]
    if not all(store.catalog.find(row.keys[-1], group) for group in layout.pieces):
        raise BudgetError("the tiers have no room for this prompt's checkpoint of recurrent state: raise a budget")
    with ExitStack() as holding:
        pages = []
        for index, page in found:
            if page:
                store.hold(page, index)
                holding.callback(store.release, page)
                pages.append(page)
        _save_pages(path, row.tokens, pages, fingerprint, store)
    size = sum(layout.content_bytes(page.group, page.tokens) for page in pages)
    store.counters.count_total(prompt_cache_saves=1, prompt_cache_bytes=size)


def _save_pages(
    path: Path, tokens: list[int], pages: list[KVPage], fingerprint: Mapping[str, str], store: PageStore
) -> None:
    """The folder appears whole or not at all. It keeps to format 1 if that can hold the model."""
    layout = store.layout
    keys = chain(root_key(fingerprint), tokens, layout.block_tokens)
    version = 1 if layout.format_1_groups else FORMAT_VERSION
    manifest = _Manifest("kvgauge-prompt-cache", version, dict(fingerprint), tokens, {})
    per_shard = max(1, _SHARD_BYTES // layout.page_bytes)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=f".{path.name}.", dir=path.parent))
    try:
        for start in range(0, len(pages), per_shard):
            tensors, sums = {}, {}
            for page in pages[start : start + per_shard]:
                blocks = torch.empty(layout.depth, *layout.block_shape, dtype=layout.dtype, device="cpu")
                with store.reading_live(page):
                    store.tiers.read(page, blocks)
                for part in _parts(layout, page.group):
                    name = _tensor_name(page.index, part)
                    tensors[name] = _tensor_of(layout, blocks, part).clone(memory_format=torch.contiguous_format)
                    sums[name] = _checksum(keys[page.index], part, tensors[name])
            file = f"shard-{len(manifest.shards):05}.safetensors"
            _write(draft / file, safetensors.torch.save(tensors))
            manifest.shards[file] = sums
        _write(draft / _MANIFEST, msgspec.json.encode(manifest) + b"\n")
        draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write(path: Path, data: bytes) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@dataclass(eq=False)
class _Shard:
    """One file of a loaded prompt cache."""

    path: Path
    checksums: dict[str, str]
    imported: bool = False
    bad: bool = False


class LoadedPromptCaches:
    """The pages of loaded prompt caches. A shard is read when a prompt first needs it."""

    def __init__(self, layout: Layout, counters: Counters) -> None:
        self._layout, self._counters = layout, counters
        # For each page: the shard of each of its parts, its block's number, and its unsalted key.
        self._pages: dict[tuple[bytes, int], tuple[list[_Shard], int, bytes]] = {}

    def load(self, path: Path, fingerprint: Mapping[str, str], salt: str) -> list[int]:
        """Read a manifest, make its blocks known, and return its tokens."""
        layout, manifest = self._layout, _read_manifest(path)
        without_positions = {part: value for part, value in fingerprint.items() if part != POSITIONS_PART}
        if POSITIONS_PART in fingerprint and manifest.model == without_positions:
            logger.warning(
                "the prompt cache %s was saved by a kvgauge that could store wrong positions for this model. Its "
                "tokens will be computed again: save it anew to reuse them",
                path,
            )
            return manifest.tokens
        if differences := [
            f"{part} ({manifest.model.get(part, 'unset')} there, {fingerprint.get(part, 'unset')} here)"
            for part in sorted({*manifest.model, *fingerprint})
            if manifest.model.get(part) != fingerprint.get(part)
        ]:
            raise UnsupportedError(
                f"the prompt cache {path} was made for another model or layout. It differs in {'; '.join(differences)}"
            )
        shards = [_Shard(path.absolute() / file, sums) for file, sums in manifest.shards.items()]
        if lost := [shard.path for shard in shards if not shard.path.is_file()]:
            raise StorageError(f"{lost[0]} is missing: copy the whole prompt cache, or save it again")
        shard_of = {name: shard for shard in shards for name in shard.checksums}
        plain, salted = (chain(root_key(fingerprint, s), manifest.tokens, layout.block_tokens) for s in ("", salt))
        size = 0
        for index, key in enumerate(plain):
            for group in range(len(layout.groups)):
                names = [_tensor_name(index, part) for part in _parts(layout, group)]
                if all(name in shard_of for name in names):
                    self._pages[salted[index], group] = [shard_of[name] for name in names], index, key
                    size += layout.content_bytes(group, layout.block_tokens)
        self._counters.count_total(prompt_cache_loads=1, prompt_cache_bytes=size)
        return manifest.tokens

    def has(self, key: bytes, group: int) -> bool:
        return (key, group) in self._pages and not self.is_damaged(key, group)

    def is_damaged(self, key: bytes, group: int) -> bool:
        return (key, group) in self._pages and any(shard.bad for shard in self._pages[key, group][0])

    def read(self, key: bytes, group: int, target: torch.Tensor) -> None:
        """Fill a page, checked. A shard that is damaged or gone is not tried again."""
        shards, index, plain_key = self._pages[key, group]
        for shard, parts in groupby(zip(shards, _parts(self._layout, group), strict=True), itemgetter(0)):
            try:
                with safetensors.safe_open(shard.path, "pt") as file:
                    for _, part in parts:
                        name, place = _tensor_name(index, part), _tensor_of(self._layout, target, part)
                        block = file.get_tensor(name)
                        fits = (block.shape, block.dtype) == (place.shape, place.dtype)
                        if not fits or _checksum(plain_key, part, block) != shard.checksums.get(name):
                            raise ValueError(f"{name} does not match its checksum")
                        place.copy_(block)
            except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
                self._counters.count(group, failures=1)
                # safetensors and torch raise these when they cannot open or map a file, whatever the cause.
                if isinstance(error, OSError | RuntimeError) and shard.path.is_file():
                    raise StorageError(f"cannot read {shard.path}: {error}") from None
                shard.bad = True
                raise StorageError(f"{shard.path} is damaged: {error}") from None
            self._counters.count_total(imported_buffered_shards=int(not shard.imported))
            shard.imported = True


def _read_manifest(path: Path) -> _Manifest:
    file = path / _MANIFEST
    try:
        if not file.is_file():
            raise StorageError(f"{path} is not a prompt cache: it has no {_MANIFEST}")
        data = decode_text(file.read_bytes())
        if (version := msgspec.json.decode(data, type=_Heading).version) not in (1, FORMAT_VERSION):
            raise StorageError(f"{path} has format {version}, and this kvgauge reads 1 and 2: upgrade kvgauge")
        return msgspec.json.decode(data, type=_Manifest)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise StorageError(f"{file} is damaged ({error}): save the prompt cache again") from None
