"""Seeded multi-turn chats, sent to live engines by several clients at once."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.live.engines import CONTEXT, VOCABULARY

STAMP_POSITION = 40


class ChatTurn(NamedTuple):
    """One request. ``stamp`` is the tokens that were put into its prompt at ``STAMP_POSITION``."""

    replica: int
    prompt: list[int]
    stamp: list[int]
    reply: list[int]
    cached: int
    sent: float
    done: float

    @property
    def stamped_prompt(self):
        return self.prompt[:STAMP_POSITION] + self.stamp + self.prompt[STAMP_POSITION:]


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
        turns = self.send([engine], seed)
        return sum(len(each.prompt) for each in turns), sum(each.cached for each in turns)

    def send(self, engines, seed=0, sticky=True, stamped_chats=0):
        """The turns. Unless routing is ``sticky``, each goes to any engine. Some chats get a new stamp each time."""
        chance, router = random.Random(seed), random.Random(f"routing {seed}")

        def text(tokens, chance=chance):
            return chance.choices(range(3, VOCABULARY), k=tokens)

        def turn(before, beginning, question, reply_tokens, replica, stamp):
            prompt = (before.result().prompt + before.result().reply if before else beginning) + question
            request = ChatTurn(replica, prompt, stamp, [], 0, time.time(), 0)
            reply, cached = engines[replica].complete(request.stamped_prompt, reply_tokens)
            return request._replace(reply=reply, cached=cached, done=time.time())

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
                replica = chat % len(engines) if sticky else router.randrange(len(engines))
                stamp = text(router.randint(3, 8), router) if chat < stamped_chats else []
                turns.append(clients.submit(turn, before, beginning, question, reply_tokens, replica, stamp))
                chats[chat] = turns[-1], length + added
        return [each.result() for each in turns]


# On a cache of 3,072 tokens, the first leaves room to spare. The others make requests queue, and vLLM preempt them.
WORKLOADS = {
    "light": ChatWorkload(200, 4, open_chats=24, system_prompts=(100, 70), question=(20, 90), reply=(10, 40)),
    "saturated": ChatWorkload(200, 14, open_chats=28, system_prompts=(130, 64, 90), question=(15, 70), reply=(40, 110)),
    "long replies": ChatWorkload(110, 16, open_chats=22, system_prompts=(96,), question=(20, 60), reply=(100, 220)),
    "many chats": ChatWorkload(220, 16, open_chats=50, system_prompts=(64,), question=(60, 160), reply=(30, 80)),
}
