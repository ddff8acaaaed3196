"""The demo's workload: several conversations at a time, over a few shared system prompts."""

import itertools
import random
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ..models import load_model

Messages = list[dict[str, str]]

OPEN_CHATS = 6
TURNS = 4

_RULES = (
    "Answer in one or two short sentences, in plain words that a newcomer would follow. If you do not know something, "
    "say so, and do not make up names, dates or figures. Keep to the subject that you were given, and be polite when "
    "you turn down a question about anything else. Where a small example would help, give exactly one. Do not repeat "
    "the question, do not apologise, and do not end by offering more help. Use metric units, and spell out an "
    "abbreviation the first time that it appears. If two answers are equally good, choose the simpler."
)
_SUBJECTS = {
    "a guide at an observatory": ("the Moon", "Jupiter", "a comet", "the Sun", "a black hole", "the Milky Way"),
    "a teacher at a cookery school": ("bread", "rice", "olive oil", "tomato soup", "a pancake", "green tea"),
    "a ranger in a national park": ("an oak", "a beaver", "a glacier", "an owl", "a waterfall", "a wolf"),
}
_QUESTIONS = (
    "What should I know about {}?",
    "How would you explain {} to a child?",
    "What do people often get wrong about {}?",
    "Tell me something surprising about {}.",
    "Why does {} matter?",
)


@dataclass(frozen=True)
class ChatModel:
    """A model, and how its conversations become token ids and back."""

    model: Any
    encode: Callable[[Messages], list[int]]
    decode: Callable[[list[int]], str]


def load_chat_model(name: str | None) -> ChatModel:
    """The named model, or for ``None`` a small random one."""
    if name is None:
        return _tiny_chat_model()
    model, tokenizer = load_model(name)

    def encode(messages: Messages) -> list[int]:
        if tokenizer.chat_template:
            # Some templates have no system role, so the instructions open the first question.
            opening = {"role": "user", "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
            text = tokenizer.apply_chat_template([opening, *messages[2:]], add_generation_prompt=True, tokenize=False)
        else:
            text = _transcript(messages)
        return list(tokenizer.encode(text, add_special_tokens=False))

    return ChatModel(model, encode, lambda ids: str(tokenizer.decode(ids, skip_special_tokens=True)))


def _tiny_chat_model() -> ChatModel:
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
    config = transformers.AutoConfig.for_model("llama", num_attention_heads=4, name_or_path="tiny-random", **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]

    def encode(messages: Messages) -> list[int]:
        return [zlib.crc32(word.encode()) % config.vocab_size for word in _transcript(messages).split()]

    model = model.eval().to("cuda" if torch.cuda.is_available() else "cpu")
    return ChatModel(model, encode, lambda ids: " ".join(map(str, ids)))


def _transcript(messages: Messages) -> str:
    return "".join(f"{message['role']}: {message['content']}\n" for message in messages) + "assistant:"


def _opening(role: str) -> Messages:
    return [{"role": "system", "content": f"You are {role}. {_RULES}"}]


def greetings() -> list[Messages]:
    """One short chat for each system prompt."""
    return [[*_opening(role), {"role": "user", "content": "Hello."}] for role in _SUBJECTS]


def turns() -> Iterator[tuple[int, Messages]]:
    """Endless turns: a chat's number, and its messages up to a new question. The caller adds the answer."""
    rng = random.Random(0)
    numbers = itertools.count(1)
    chats: dict[int, tuple[str, Messages]] = {}
    while True:
        while len(chats) < OPEN_CHATS:
            role = rng.choice(list(_SUBJECTS))
            chats[next(numbers)] = (role, _opening(role))
        number = rng.choice(list(chats))
        role, messages = chats[number]
        messages.append({"role": "user", "content": rng.choice(_QUESTIONS).format(rng.choice(_SUBJECTS[role]))})
        yield number, messages
        if len(messages) > 2 * TURNS:
            del chats[number]
