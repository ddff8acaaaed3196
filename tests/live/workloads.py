"""Seeded multi-turn chats, sent to a live engine by several clients at once."""

import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.live.engines import CONTEXT, VOCABULARY


class ChatWorkload(NamedTuple):
    """``open_chats`` take turns at random. Each begins with a system prompt, and ends when the context is full."""

    requests: int
    at_once: int
    open_chats: int
    system_prompts: tuple[int, ...]  # Their lengths, in tokens.
    question: tuple[int, int]  # The fewest and the most tokens.
    reply: tuple[int, int]

    def run(self, engine, seed=0):
        """The prompt tokens that were sent, and how many of them the responses say were cached."""
        chance = random.Random(seed)

        def text(tokens):
            return chance.choices(range(3, VOCABULARY), k=tokens)

        def turn(before, beginning, question, reply_tokens):
            prompt = (before.result()[0] if before else beginning) + question
            reply, cached = engine.complete(prompt, reply_tokens)
            return prompt + reply, len(prompt), cached

        system_prompts = [text(tokens) for tokens in self.system_prompts]
        chats, turns = {}, []
        with ThreadPoolExecutor(self.at_once) as clients:
            for _ in range(self.requests):
                chat, beginning = chance.randrange(self.open_chats), chance.choice(system_prompts)
                question, reply_tokens = text(chance.randint(*self.question)), chance.randint(*self.reply)
                added = len(question) + reply_tokens
                before, length = chats.get(chat, (None, CONTEXT))
                if length + added > CONTEXT * 3 // 4:
                    before, length = None, len(beginning)
                turns.append(clients.submit(turn, before, beginning, question, reply_tokens))
                chats[chat] = turns[-1], length + added
        return sum(each.result()[1] for each in turns), sum(each.result()[2] for each in turns)


# On a cache of 3,072 tokens, the first leaves room to spare. The others make requests queue, and vLLM preempt them.
WORKLOADS = {
    "light": ChatWorkload(200, 4, open_chats=24, system_prompts=(100, 70), question=(20, 90), reply=(10, 40)),
    "saturated": ChatWorkload(200, 14, open_chats=28, system_prompts=(130, 64, 90), question=(15, 70), reply=(40, 110)),
    "long replies": ChatWorkload(110, 16, open_chats=22, system_prompts=(96,), question=(20, 60), reply=(100, 220)),
    "many chats": ChatWorkload(220, 16, open_chats=50, system_prompts=(64,), question=(60, 160), reply=(30, 80)),
}
