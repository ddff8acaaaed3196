"""Checkpoints of recurrent state: when they are taken, and how they go into pages and come back."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from ...common.units import format_size
from ..blocks.block_table import BlockTable
from ..blocks.page import KVPage
from ..blocks.store import PageStore
from ..errors import BudgetError, StorageError
from .batch import Batch

logger = logging.getLogger(__name__)


class LiveState(Protocol):
    """The recurrent state that one request is computing with. It is working memory, outside the budgets."""

    def pack(self, row: int) -> torch.Tensor:
        """One row's state in all layers, as bytes."""

    def unpack(self, rows: Sequence[torch.Tensor]) -> None:
        """Replace the state with these rows, each as ``pack`` gave it."""

    def stepping(self, width: int) -> AbstractContextManager[None]:
        """Wraps a forward pass of ``width`` columns. If the pass fails, the state is left as it was before."""

    def check_crop(self, columns: int) -> None:
        """Raise unless the last ``columns`` columns can be taken back."""

    def crop(self, columns: int) -> None: ...

    def select(self, rows: Sequence[int]) -> None: ...

    def reset(self) -> None: ...


def next_checkpoint(batch: Batch, padding: Sequence[int], shareable_until: Sequence[int]) -> int | None:
    """The next column at which a row is due a checkpoint. A step must end there, as state is known only at its end."""
    size, due = batch.store.layout.block_tokens, []
    for row, pad, until in zip(batch.rows, padding, shareable_until, strict=True):
        if batch.root and len(row.tokens) == row.length:
            last_boundary = (until - pad) // size * size
            positions = (*row.resume_at, batch.next_interval(row.length), last_boundary)
            due += [pad + position for position in positions if row.length < position <= last_boundary]
    return min(due, default=None)


def take_checkpoints(batch: Batch, state: LiveState) -> None:
    """Store the state of each row that has just filled a block that can be shared.

    One that was taken only because the row was passing is replaced by the next, so a long answer leaves few behind.
    """
    store = batch.store
    for number, row in enumerate(batch.rows):
        if not row.length or row.length != len(row.keys) * store.layout.block_tokens:
            continue
        for page, last_used in row.passing_checkpoint:
            if not (page.dropped or page.ref_count) and page.last_used == last_used:  # No other prompt has used it.
                store.placement.drop(page)
        new_pages = _write(store, row, state.pack(number))
        stays = row.length in row.resume_at or row.length % batch.resume_interval == 0
        row.passing_checkpoint = [] if stays else [(page, page.last_used) for page in new_pages]


def _write(store: PageStore, row: BlockTable, packed: torch.Tensor) -> list[KVPage]:
    """Returns the pages that are new. A request can do without a checkpoint, so one with no room is left out."""
    layout, key, index = store.layout, row.keys[-1], len(row.keys) - 1
    held, new_pages = [], []
    try:
        # Checked first, so that a checkpoint that cannot fit does not push everything else out.
        store.check_room(store.counters.pages["held"] + len(layout.pieces))
        for group, piece in zip(layout.pieces, torch.split(packed, layout.page_bytes), strict=True):
            known = store.catalog.find(key, group)
            if known and known.in_memory:
                store.hold(known, index, resume_point=True)
                held.append(known)
                continue
            page = store.new_page(group, index, None)
            held.append(page)
            for level, part in zip(store.tiers.view(page), torch.split(piece, layout.block_bytes), strict=False):
                level.view(-1).view(torch.uint8)[: len(part)].copy_(part)
            store.tiers.copier.drain()
            store.resize(page, layout.block_tokens)
            held[-1] = store.seal(page, key, resume_point=True)
            if not known:
                new_pages.append(page)
    except (BudgetError, StorageError):
        store.losses.record(key, layout.pieces[-1], "evicted")
        store.warn_once(
            logger,
            f"the tiers have no room for a checkpoint of recurrent state ({format_size(layout.state_bytes)}) beside "
            "the running requests, so later prompts cannot resume there: raise a budget",
        )
    finally:
        for page in reversed(held):
            store.release(page)
    return new_pages


def read_piece(store: PageStore, page: KVPage, packed: torch.Tensor) -> None:
    """Copy a held page into its place in a row's packed state. Raises ``StorageError`` if it cannot be read."""
    layout = store.layout
    if page.on_device:
        blocks = store.tiers.view(page)
    else:
        blocks = store.tiers.device.data.new_empty(layout.depth, *layout.block_shape)
        store.counters.waited(page.group, store.tiers.read(page, blocks))
        store.counters.promoted(page.group, page.tier, 1, page.tokens)
    place = packed[layout.pieces.index(page.group) * layout.page_bytes :][: layout.page_bytes]
    place.copy_(blocks.reshape(-1).view(torch.uint8)[: len(place)])
