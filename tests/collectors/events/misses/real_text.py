"""Traffic in real text, through a real tokenizer and chat template. The text is the project's docs and Python's."""

import functools
import pydoc_data.topics
import random
import re

from tests.support.tools import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)


@functools.cache
def paragraphs():
    """Distinct paragraphs of prose and code."""
    texts = [*pydoc_data.topics.topics.values(), *(path.read_text() for path in sorted(ROOT.glob("docs/*.md")))]
    texts += [
        path.read_text() for folder in ("collectors", "exporter") for path in sorted(ROOT.glob(f"{folder}/**/*.py"))
    ]
    found = (part.strip() for text in texts for part in re.split(r"\n\s*\n", text))
    return list(dict.fromkeys(part for part in found if 80 < len(part) < 1500))


class RealTraffic:
    """Chats whose every message is new text. ``stamp`` and ``footer`` are added to the system and user messages."""

    def __init__(self, seed, turns_a_chat=5, paragraphs_a_message=1, footer=""):
        self._chance, self._turns, self._length, self._footer = (
            random.Random(seed),
            turns_a_chat,
            paragraphs_a_message,
            footer,
        )
        self._unused = self._chance.sample(paragraphs(), len(paragraphs()))
        self._system = self._text(1)[:150], self._text(4)

    def _text(self, count):
        return "\n\n".join(self._unused.pop() for _ in range(count))

    def turns(self, count, stamp=lambda chat, request: ""):
        """Each turn's chat, prompt and reply, as tokens."""
        chats = [[] for _ in range(12)]
        for request in range(count):
            history = chats[chat := self._chance.randrange(len(chats))]
            if len(history) >= 2 * self._turns:
                history.clear()
            system = {"role": "system", "content": stamp(chat, request).join(self._system)}
            history.append({"role": "user", "content": self._text(self._length) + self._footer})
            prompt = tokenizer().apply_chat_template([system, *history], add_generation_prompt=True, tokenize=False)
            history.append({"role": "assistant", "content": self._text(1)})
            yield chat, tokenizer().encode(prompt), tokenizer().encode(history[-1]["content"] + tokenizer().eos_token)
