"""Turning prompts that are text, chats or token ids into blocks."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import Any, NamedTuple

from .chat import ChatRequest, render
from .context import Blocks, TraceContext
from .records import Record

#: vLLM's block size.
BLOCK_TOKENS = 16
# The tokenizer spreads a batch over the processor's cores.
_BATCH = 64


class LoggedPrompt(NamedTuple):
    """A request's prompt as a log has it. Requests share blocks only if they have the same ``salt``."""

    record: Record
    content: ChatRequest | str | list[int]
    salt: str | None = None


def text_blocks(prompts: Iterable[LoggedPrompt], context: TraceContext) -> Iterator[Blocks]:
    """Each prompt's full blocks and length. Servers do not keep a last, partial block for later requests."""
    size = context.block_size(BLOCK_TOKENS)
    for prompt, ids in tokenized(prompts, context):
        tokens = array("I", ids)
        # Each digest covers all that came before it, so it stands for the whole prefix.
        prefix, keys = hashlib.blake2b(repr(prompt.salt).encode(), digest_size=12), []
        for end in range(size, len(tokens) + 1, size):
            prefix.update(tokens[end - size : end])
            keys.append(prefix.digest())
        yield keys, len(tokens)


def tokenized(prompts: Iterable[LoggedPrompt], context: TraceContext) -> Iterator[tuple[LoggedPrompt, list[int]]]:
    """Each prompt with its token ids. Those that a server would refuse are left out, with a note."""
    for kind, run in groupby(prompts, lambda prompt: type(prompt.content)):
        while batch := list(islice(run, _BATCH)):
            if kind is list:
                yield from ((prompt, prompt.content) for prompt in batch if isinstance(prompt.content, list))
                continue
            tokenizer = context.require_tokenizer(batch[0].record)
            if texts := [(each, text) for each in batch if (text := _text(each, tokenizer, context)) is not None]:
                # A chat template writes its own special tokens.
                encoded = tokenizer([text for _, text in texts], add_special_tokens=kind is str, verbose=False)
                yield from zip((prompt for prompt, _ in texts), encoded["input_ids"], strict=True)


def _text(prompt: LoggedPrompt, tokenizer: Any, context: TraceContext) -> str | None:
    record, content, _ = prompt
    text = render(content, tokenizer, record, context) if isinstance(content, ChatRequest) else str(content)
    try:
        if text:
            text.encode()
    except UnicodeEncodeError as error:
        if "\udc80" <= error.object[error.start] <= "\udcff":  # The reader's mark for a byte that is not UTF-8.
            raise record.error("this is not UTF-8 text: save the file as UTF-8") from None
        context.note("A request with half of a Unicode character is left out, as no tokenizer takes it", record)
        return None
    return text
