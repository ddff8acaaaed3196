"""The ``kvgauge generate`` command, which runs prompts through the engine."""

import json
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ..common.files import read_text
from ..reports import Report
from .engine_options import engine_errors, engine_flags, model_flags
from .engine_session import open_engine, report_flags
from .models import DEFAULT_MODEL, LEAST_TEMPERATURE, check_ids, context_limit, load_model
from .options import FILE, flag, interrupt_on_termination, number, require_engine
from .prompts import read_prompts

if TYPE_CHECKING:
    from ..engine import CacheEngine


@click.command()
@click.argument("prompts", nargs=-1, metavar="[PROMPT]...")
@flag("--model", "name", default=DEFAULT_MODEL, help="A Hugging Face name, or a folder.")
@model_flags
@flag("--prompt-file", type=FILE, help="Prompts, one a line, or as JSON or JSON Lines. - is standard input.")
@flag("--prefix-file", type=FILE, help="Text to put before every prompt, such as a document to ask about.")
@flag("--chat/--no-chat", default=True, help="Use the model's chat template, if it has one.")
@flag("--max-new-tokens", type=click.IntRange(1), default=128, help="The longest answer.")
@flag("--temperature", type=number(0, 100), default=0.0, help="0 always takes the likeliest token.")
@flag("--json", "as_json", is_flag=True, help="Print a JSON object for each prompt.")
@report_flags
@flag("--salt", default="", help="Blocks are shared only between runs with the same salt.")
@flag("--load-prompt-cache", type=FILE, multiple=True, help="A prompt cache to reuse; repeatable.")
@flag("--save-prompt-cache", type=FILE, help="Save the first prompt's KV as this new folder.")
@engine_flags
def generate(
    prompts: tuple[str, ...],
    name: str,
    dtype: str,
    adapter: str | None,
    prompt_file: Path | None,
    prefix_file: Path | None,
    chat: bool,
    max_new_tokens: int,
    temperature: float,
    as_json: bool,
    push: str | None,
    source: str | None,
    salt: str,
    load_prompt_cache: tuple[Path, ...],
    save_prompt_cache: Path | None,
    **options: Any,
) -> None:
    """Run prompts through the tiered cache, and show what each reused."""
    try:
        texts = [*prompts, *(read_prompts(prompt_file) if prompt_file else ())]
        prefix = read_text(prefix_file) if prefix_file else ""
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    if not texts:
        raise click.UsageError("Give a prompt, or --prompt-file.")
    require_engine("generate")
    from ..engine import CacheConfig
    from ..engine.prompt_cache import check_target

    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    with engine_errors(), ExitStack() as stack:
        config = CacheConfig(**options)
        if save_prompt_cache:
            check_target(save_prompt_cache)
        model, tokenizer = load_model(name, dtype, adapter)
        inputs = [_encode(model, tokenizer, prefix + text, chat, max_new_tokens, n) for n, text in enumerate(texts, 1)]
        interrupt_on_termination()
        engine = stack.enter_context(open_engine(model, config, push, source))
        console.print(f"{name} on {model.device}; prefix cache backend: {_prefix_cache(engine.report()).backend}")
        for path in load_prompt_cache:
            console.print(f"Loaded {engine.load_prompt_cache(path, salt=salt).shape[1]} tokens from {path}")

        greedy = temperature < LEAST_TEMPERATURE
        sampling = {"do_sample": False} if greedy else {"do_sample": True, "temperature": temperature}
        for place, (text, ids) in enumerate(zip(texts, inputs, strict=True), 1):
            label = f"Prompt {place} of {len(texts)}"
            answer, figures = _answer(engine, model, ids, label, console, max_new_tokens, salt=salt, **sampling)
            completion = tokenizer.decode(answer, skip_special_tokens=True)
            click.echo(json.dumps({"prompt": text, "completion": completion, **figures}) if as_json else completion)
            console.print(f"{label}: {_summary(figures)}")
            if save_prompt_cache and place == 1:
                saved = engine.save_prompt_cache(save_prompt_cache, ids, salt=salt)
                console.print(f"Saved {saved} tokens as {save_prompt_cache}")


def _encode(model: Any, tokenizer: Any, text: str, chat: bool, new_tokens: int, place: int) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise click.ClickException(f"prompt {place} is not UTF-8 text") from None
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": text}]
        try:
            encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        except Exception as error:  # A chat template is Jinja code from the model, and can raise anything.
            raise click.ClickException(f"the chat template fails on prompt {place} ({error}): try --no-chat") from None
    else:
        encoded = tokenizer(text, return_tensors="pt", verbose=False)
    length, limit = encoded["input_ids"].shape[1], context_limit(model)
    if not text or not length:
        raise click.ClickException(f"prompt {place} is empty")
    if limit and length + new_tokens > limit:
        raise click.ClickException(
            f"prompt {place} has {length} tokens, and with {new_tokens} new ones passes the model's limit of {limit}: "
            "shorten it, or lower --max-new-tokens"
        )
    check_ids(model, encoded["input_ids"])
    return encoded["input_ids"].to(model.device)


def _prefix_cache(report: Report) -> Any:
    assert report.prefix_cache
    return report.prefix_cache


def _answer(
    engine: "CacheEngine", model: Any, ids: Any, label: str, console: Console, new_tokens: int, **arguments: Any
) -> tuple[Any, dict[str, Any]]:
    """The new tokens, and the figures of this one request."""
    before, began, length = _prefix_cache(engine.report()).hit_tokens, time.perf_counter(), ids.shape[1]
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(f"{label}, tokens", total=length + new_tokens)

        def advance(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            if (cache := kwargs.get("cache", kwargs.get("past_key_values"))) is not None:
                progress.update(task, completed=cache.get_seq_length())

        # The decoder runs once for each prefill chunk and once for each new token.
        with model.get_decoder().register_forward_hook(advance, with_kwargs=True):
            output = engine.generate(
                ids, attention_mask=ids.new_ones(1, length), max_new_tokens=new_tokens, **arguments
            )
    output = getattr(output, "sequences", output)  # A model's own settings may ask for a dictionary.
    after = _prefix_cache(engine.report()).hit_tokens
    return output[0, length:], {
        "prompt_tokens": length,
        "reused_tokens": after and {tier: tokens - before.get(tier, 0) for tier, tokens in after.items()},
        "new_tokens": output.shape[1] - length,
        "seconds": round(time.perf_counter() - began, 3),
    }


def _summary(figures: dict[str, Any]) -> str:
    reuse = "reuse is off"
    if reused := figures["reused_tokens"]:
        reuse = f"{sum(reused.values())} reused ({', '.join(f'{tier} {tokens}' for tier, tokens in reused.items())})"
    return f"{figures['prompt_tokens']} tokens, {reuse}; {figures['new_tokens']} new in {figures['seconds']:.2f} s"
