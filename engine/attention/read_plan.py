"""Reading a sequence's blocks in bounded runs: in place where they lie side by side, else through a small buffer."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from ..blocks.page import Page
from ..blocks.store import Store
from ..tiers.device_copy import Completion

STAGED_TOKENS = 1024
_WORTH_READING_IN_PLACE = 256  # tokens; under this, one more softmax costs more than a copy


@dataclass(eq=False)
class Run:
    """Tokens that attention takes in one go, at any level of their group."""

    tokens: range
    pages: Sequence[Page]
    in_place: torch.Tensor | None = None  # [level, token, head, size]
    # Where a staged run's blocks come from. Each entry begins with its place in the buffer.
    from_device: list[tuple[slice, torch.Tensor]] = field(default_factory=list)
    from_host: list[tuple[slice, torch.Tensor]] = field(default_factory=list)
    from_disk: list[tuple[int, Page]] = field(default_factory=list)


def plan(store: Store, pages: Sequence[Page | None], tokens: range, longest: int) -> list[Run]:
    """Cut ``tokens`` of a row into runs. One read in place has ``longest`` tokens at most, or one block."""
    layout, size = store.layout, store.layout.block_tokens
    needed = [page for index in layout.span(tokens.start, tokens.stop) if (page := pages[index])]
    stretches = list(_stretches(needed))

    def direct(stretch: list[Page]) -> bool:
        return stretch[0].device is not None and (len(stretches) == 1 or len(stretch) * size >= _WORTH_READING_IN_PLACE)

    runs = []
    for in_place, neighbours in itertools.groupby(stretches, direct):
        step = max(1, (longest if in_place else STAGED_TOKENS) // size)
        for stretch in neighbours if in_place else [list(itertools.chain(*neighbours))]:
            for part in (stretch[at : at + step] for at in range(0, len(stretch), step)):
                start = part[0].index * size
                run = Run(range(max(tokens.start, start), min(tokens.stop, start + len(part) * size)), part)
                if in_place:
                    run.in_place = _cut(run, _slots(store, part).flatten(1, 2), size, dim=1)
                else:
                    _find_sources(store, run)
                runs.append(run)
    return runs


def _stretches(pages: Sequence[Page]) -> Iterator[list[Page]]:
    """Split pages wherever the next is not in the next slot of the same tier."""

    def place(page: Page) -> tuple[str, int]:
        slot = page.host if page.device is None else page.device
        return page.tier, 0 if slot is None else slot - page.index

    return (list(stretch) for _, stretch in itertools.groupby(pages, place))


def _slots(store: Store, stretch: Sequence[Page]) -> torch.Tensor:
    first = stretch[0].host if stretch[0].device is None else stretch[0].device
    assert first is not None
    return store.tiers.slab(stretch[0].tier).data[:, first : first + len(stretch)]


def _cut(run: Run, whole_blocks: torch.Tensor, size: int, dim: int) -> torch.Tensor:
    return whole_blocks.narrow(dim, run.tokens.start % size, len(run.tokens))


def _find_sources(store: Store, run: Run) -> None:
    first = run.pages[0].index

    def places(pages: list[Page]) -> slice:
        return slice(pages[0].index - first, pages[-1].index - first + 1)

    for tier, group in itertools.groupby(run.pages, lambda page: page.tier):
        pages = list(group)
        if tier == "device":
            slots = torch.tensor([page.device for page in pages], device=store.tiers.device.data.device)
            run.from_device.append((places(pages), slots))
        elif tier == "host":
            run.from_host += [(places(stretch), _slots(store, stretch)) for stretch in _stretches(pages)]
        else:
            run.from_disk += [(page.index - first, page) for page in pages]


class Reader:
    """Hands out one step's runs. Where copies run beside the computation, it fetches one staged run ahead.

    A run's tensor is good until the next is asked for.
    """

    def __init__(self, store: Store, runs: Sequence[Sequence[Run]]) -> None:
        """``runs`` has each group's runs, in the order in which every one of its layers will ask for them."""
        self._store, self._link, layout = store, store.tiers.link, store.layout
        staged = [[run for run in group if run.in_place is None] for group in runs]
        blocks = max((len(run.pages) for group in staged for run in group), default=0)
        count = 2 if self._link.asynchronous and any(run.from_host for group in staged for run in group) else 1
        self._buffers = list(store.tiers.device.data.new_empty(count, blocks, *layout.block_shape))
        self.buffer_bytes = [count * blocks * layout.block_bytes if group else 0 for group in staged]
        places = (layout.places[layer] for layer in range(len(layout.windows)))
        self._ahead = ((run, level) for group, level in places for run in staged[group])
        self._fetch: Completion | None = None
        self.waited = [0.0] * len(runs)
        if count == 2:
            self._prefetch()

    def read(self, run: Run, level: int) -> torch.Tensor:
        """``[token, head, size]``, on the device."""
        if run.in_place is not None:
            return run.in_place[level]
        store, buffer, group = self._store, self._buffers[0], run.pages[0].group
        for places, slots in run.from_device:
            torch.index_select(store.tiers.device.data[level], 0, slots, out=buffer[places])
        began = time.perf_counter()
        if self._fetch and not self._fetch.query():
            blocks = sum(source.shape[1] for _, source in run.from_host)
            store.ledger.prefetch_was_late(store.layout.groups[group].layers[level], blocks)
        self._fetch = self._fetch or self._copy_from_host(run, level)
        self.close()
        if len(self._buffers) == 2:
            self._buffers.reverse()
            self._prefetch()
        for place, page in run.from_disk:
            assert store.tiers.disk and page.file
            with store.needing(page):
                store.tiers.disk.read(page.file, [(level, buffer[place])])
        if run.from_host or run.from_disk:
            self.waited[group] += time.perf_counter() - began
        return _cut(run, buffer.flatten(0, 1), store.layout.block_tokens, dim=0)

    def _prefetch(self) -> None:
        if upcoming := next(self._ahead, None):
            self._fetch = self._copy_from_host(*upcoming)

    def _copy_from_host(self, run: Run, level: int) -> Completion:
        return self._link.copy([(self._buffers[0][places], source[level]) for places, source in run.from_host])

    def close(self) -> None:
        """Wait for the copy under way, which owns a buffer and its source until it ends."""
        if self._fetch:
            self._fetch.synchronize()
            self._fetch = None
