"""The unit that the engine places and moves."""

import itertools
from dataclasses import dataclass, field

from ..config import Tier


@dataclass(eq=False, slots=True)
class KVPage:
    """The blocks that hold one stretch of tokens, one for each layer of a group.

    A page is open (a mutable tail, always in memory) until it is full, and sealed from then on. It is in one memory
    tier at most, but for the time of a demotion, and may have a file as well. Only ``Catalog.changing`` alters it.
    """

    group: int
    index: int  # its place in its sequence
    tokens: int = 0
    sealed: bool = False
    key: bytes | None = None  # None: private to the requests that hold it
    device: int | None = None  # slot
    host: int | None = None  # slot
    file: str | None = None
    file_unchecked: bool = False  # the file may be bad, so it is written again before the page leaves memory
    moving_to: Tier | None = None
    ref_count: int = 0
    pins: int = 0  # requests that have it among their protected recent blocks
    last_used: int = 0
    resume_point: bool = False  # a later prompt may resume here, so it outlives the attention window
    dropped: bool = False  # forgotten, though a transfer may still hold its slots
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def tier(self) -> Tier:
        """The fastest tier that has it."""
        return "device" if self.device is not None else "host" if self.host is not None else "disk"

    @property
    def in_memory(self) -> bool:
        return self.device is not None or self.host is not None

    @property
    def protected(self) -> bool:
        return self.pins > 0 and self.device is not None and self.moving_to is None
