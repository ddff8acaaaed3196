"""Running the demo's chats on two engines that report."""

import contextlib
import functools
import tempfile
import time
from typing import Any

import click
import torch
from msgspec.structs import replace

from ...engine import CacheConfig, CacheEngine
from ...reports import Report, Reporter
from .chats import ChatModel, Messages, greetings, turns
from .view import TerminalView

BLOCK_TOKENS = 16
NEW_TOKENS = 24
# The three system prompts have about 140 tokens each, so they alone reach the disk. A chat grows to about 350.
DEVICE_TOKENS, HOST_TOKENS, DISK_TOKENS = 256, 128, 2048
# The second source has no disk, so its memory must hold a whole chat.
SECOND_HOST_TOKENS = 512
# One chat in this many goes to the second source.
SECOND_SOURCE_EVERY = 4


def run_chats(chat_model: ChatModel, duration: float, push: str, source: str, page: str | None) -> None:
    token_bytes = _token_bytes(chat_model.model)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvgauge-demo-"))
        config = functools.partial(CacheConfig, device_budget=DEVICE_TOKENS * token_bytes, block_tokens=BLOCK_TOKENS)
        configs = (
            config(host_budget=HOST_TOKENS * token_bytes, disk_budget=DISK_TOKENS * token_bytes, disk_path=folder),
            config(host_budget=SECOND_HOST_TOKENS * token_bytes),
        )
        try:
            main, second = (stack.enter_context(CacheEngine(chat_model.model, each)) for each in configs)
            sources = {source: main.report, f"{source}-without-usage": lambda: _without_usage(second.report())}
            for name, function in sources.items():
                stack.enter_context(Reporter(function, url=push, source=name))
        except ValueError as error:
            raise click.ClickException(str(error)) from None

        view = stack.enter_context(TerminalView(sources, duration, page))
        started = time.monotonic()
        for messages in greetings():  # Cache the system prompts first, as a server would.
            _answer(main, chat_model, messages, new_tokens=1)
        for number, messages in turns():
            began = time.monotonic()
            answer = _answer(main if number % SECOND_SOURCE_EVERY else second, chat_model, messages, NEW_TOKENS)
            view.turn(number, messages[-1]["content"], answer)
            messages.append({"role": "assistant", "content": answer})
            if duration and time.monotonic() - started >= duration:
                break
            time.sleep(max(0.2 - (time.monotonic() - began), 0))  # A fast model would only flood the terminal.


def _answer(engine: CacheEngine, chat_model: ChatModel, messages: Messages, new_tokens: int) -> str:
    prompt = torch.tensor([chat_model.encode(messages)], device=chat_model.model.device)
    output = engine.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new_tokens, do_sample=False)
    return chat_model.decode(output[0, prompt.shape[1] :].tolist()).strip()


def _token_bytes(model: Any) -> int:
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(2 * config.num_hidden_layers * heads * width * model.dtype.itemsize)


def _without_usage(report: Report) -> Report:
    """The report as a source that cannot measure its usage would send it."""
    return replace(
        report,
        schedule=report.schedule and replace(report.schedule, cache_usage=None),
        tiers={name: replace(tier, pinned_ratio=None) for name, tier in (report.tiers or {}).items()},
    )
