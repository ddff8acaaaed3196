"""What the readers of all formats share while they read one trace."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .prefix_tree import PrefixTree
from .records import Record

#: A request as the cache sees it: a key for each block of its prompt, and the prompt's length in tokens.
Blocks = tuple[Sequence[Hashable], int]


class Arrival(NamedTuple):
    """A request that waits to be put in order of time. ``last`` is the key of the last of its ``blocks``."""

    time: float
    last: Hashable
    blocks: int
    tokens: int

    @classmethod
    def of(cls, time: float, keys: Sequence[Hashable], tokens: int) -> "Arrival":
        return cls(time, keys[-1] if keys else None, len(keys), tokens)


@dataclass
class TraceContext:
    """The user's settings for a trace, and what reading it has shown.

    Readers fill in ``format`` and ``block_tokens`` where the user gave none, before they give their first request.
    ``progress`` is given a stage, how much of it is done, and the whole if that is known.
    """

    format: str | None = None
    block_tokens: int | None = None
    load_tokenizer: Callable[[], Any] | None = None
    progress: Callable[[str, int, int | None], None] = lambda stage, done, whole: None

    def __post_init__(self) -> None:
        self.format_is_named = self.format is not None
        self.tree = PrefixTree()
        self.tokenizer: Any = None
        self._notes: dict[str, Record | None] = {}
        self._counts: Counter[str] = Counter()

    def note(self, sentence: str, record: Record | None = None) -> None:
        """Tell the user of an assumption. With a record, the note also says how often it applied, and where first."""
        self._notes.setdefault(sentence, record and record._replace(fields={}))
        self._counts[sentence] += 1

    @property
    def notes(self) -> list[str]:
        return [
            f"{sentence} (found {self._counts[sentence]:,}, the first at {first.place})." if first else f"{sentence}."
            for sentence, first in self._notes.items()
        ]

    def block_size(self, default: int) -> int:
        """The tokens in a block, for a format that does not state it."""
        self.block_tokens = self.block_tokens or default
        return self.block_tokens

    def require_block_size(self, stated: int, record: Record) -> None:
        """Take the block size that a record states. Ids cannot be cut to another size, so all must agree."""
        if self.block_size(stated) != stated:
            raise record.error(
                f"its blocks have {stated} tokens, not {self.block_tokens}. "
                "Leave --block-tokens out, and give only traces with the same block size"
            )

    def require_tokenizer(self, record: Record) -> Any:
        """The tokenizer, which is loaded only once a record holds text."""
        if self.load_tokenizer is None:
            raise record.error(
                "this trace holds text, so give --tokenizer with the model's Hugging Face name or its folder"
            )
        if self.tokenizer is None:
            self.tokenizer = self.load_tokenizer()
        return self.tokenizer

    def note_models(self, models: set[str]) -> None:
        if len(models) > 1:
            self.note(f"The requests name {len(models):,} models, and are replayed as if one model served them all")

    def replay(self, arrivals: list[Arrival]) -> Iterator[Blocks]:
        """The requests in order of time. Those of the same time stay in the order given."""
        arrivals.sort(key=lambda arrival: arrival.time)
        for done, arrival in enumerate(arrivals):
            self.progress("Replaying", done, len(arrivals))
            yield self.tree.ending_in(arrival.last, arrival.blocks), arrival.tokens
