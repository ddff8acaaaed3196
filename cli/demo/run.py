"""Running the demo's chats on two engines that report."""

import contextlib
import dataclasses
import tempfile
import time
from typing import Any

import click
import torch
from msgspec.structs import replace

from ...engine import CacheConfig, CacheEngine
from ...reports import Report, Reporter
from .chats import ChatModel, turns
from .view import TerminalView

BLOCK_TOKENS = 16
NEW_TOKENS = 24
# A chat is 150 to 350 tokens, so the device holds about one, and the six that are open need every tier.
TIER_TOKENS = {"device": 384, "host": 384, "disk": 2048}
# One chat in this many goes to the second source.
SECOND_SOURCE_EVERY = 4


def run_chats(chat_model: ChatModel, duration: float, push: str, source: str, page: str | None) -> None:
    token_bytes = _token_bytes(chat_model.model)
    device, host, disk = (tokens * token_bytes for tokens in TIER_TOKENS.values())
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvgauge-demo-"))
        small = CacheConfig(device_budget=device, host_budget=host, block_tokens=BLOCK_TOKENS)
        try:
            main, second = (
                stack.enter_context(CacheEngine(chat_model.model, config))
                for config in (dataclasses.replace(small, disk_budget=disk, disk_path=folder), small)
            )
            sources = {source: main.report, f"{source}-without-usage": lambda: _without_usage(second.report())}
            for name, function in sources.items():
                stack.enter_context(Reporter(function, url=push, source=name))
        except ValueError as error:
            raise click.ClickException(str(error)) from None

        view = stack.enter_context(TerminalView(sources, duration, page))
        started = time.monotonic()
        for number, messages in turns():
            engine = main if number % SECOND_SOURCE_EVERY else second
            prompt = torch.tensor([chat_model.encode(messages)], device=chat_model.model.device)
            began = time.monotonic()
            output = engine.generate(
                prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKENS, do_sample=False
            )
            answer = chat_model.decode(output[0, prompt.shape[1] :].tolist()).strip()
            view.turn(number, messages[-1]["content"], answer)
            messages.append({"role": "assistant", "content": answer})
            if duration and time.monotonic() - started >= duration:
                break
            time.sleep(max(0.2 - (time.monotonic() - began), 0))  # A fast model would only flood the terminal.


def _token_bytes(model: Any) -> int:
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(2 * config.num_hidden_layers * heads * width * model.dtype.itemsize)


def _without_usage(report: Report) -> Report:
    """What an engine that cannot measure its usage would send."""
    return replace(
        report,
        schedule=report.schedule and replace(report.schedule, cache_usage=None),
        tiers={name: replace(tier, pinned_ratio=None) for name, tier in (report.tiers or {}).items()},
    )
