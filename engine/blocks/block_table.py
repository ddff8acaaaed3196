"""The block table, which says which pages hold one sequence's tokens."""

from dataclasses import dataclass, field

from .page import KVPage


@dataclass(frozen=True, eq=False)
class PassedTokens:
    """Tokens that a sliding window has left behind and no page holds. Sequences share these as they share pages."""

    group: int
    tokens: int


@dataclass(eq=False)
class BlockTable:
    """One sequence's pages. Leading padding is not stored, so a padded prompt shares blocks with an unpadded one."""

    pages: list[list[KVPage | None]]  # By group of attention layers, then by block. None once it has left the window.
    padding: int = 0
    length: int = 0
    tokens: list[int] = field(default_factory=list)  # The leading tokens whose KV depends only on their ids.
    keys: list[bytes] = field(default_factory=list)
    resume_at: tuple[int, ...] = ()  # Positions at which a later prompt is likely to diverge from this one.
    passed: list[PassedTokens] = field(default_factory=list)
    checkpoint: tuple[KVPage, ...] = ()  # The pages that it resumes from, during its lookup.
    # The pages of its latest checkpoint, if the next one replaces it, each with the time at which it was last used.
    passing_checkpoint: list[tuple[KVPage, int]] = field(default_factory=list)

    def place(self, page: KVPage) -> None:
        """Enter a page that a lookup has found and holds for this sequence."""
        if page.group < len(self.pages):
            self.pages[page.group][page.index] = page
        else:
            self.checkpoint += (page,)

    def held(self) -> list[KVPage]:
        """Its pages from the last to the first, which is the order in which to release them."""
        return [page for pages in reversed(list(zip(*self.pages, strict=False))) for page in pages if page]
