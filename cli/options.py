"""What all commands share: flags with their variables, value types, and the check for the engine extra."""

import contextlib
import gc
import importlib.util
import re
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from ..common.units import parse_budget, parse_duration, parse_size

_Function = TypeVar("_Function", bound=Callable[..., Any])


def flag(declaration: str, name: str | None = None, **attributes: Any) -> Callable[[_Function], _Function]:
    """A ``click.option`` that has a variable: ``--push.ttl`` is ``KVGAUGE_PUSH_TTL``, and the argument ``push_ttl``."""
    words = re.sub(r"[.-]", "_", declaration.partition("/")[0].removeprefix("--"))
    attributes = {"show_default": True, "show_envvar": True, "envvar": f"KVGAUGE_{words.upper()}", **attributes}
    return click.option(declaration, name or words, **attributes)


def parsed(name: str, parse: Callable[[str], Any]) -> click.ParamType[Any]:
    """A flag's type, from a function that raises ``ValueError`` with a message for the user."""

    class Parsed(click.ParamType[Any]):
        """A parameter type that converts with ``parse``."""

        def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
            try:
                return parse(value) if isinstance(value, str) else value
            except ValueError as error:
                self.fail(str(error), param, ctx)

    kind = Parsed()
    kind.name = name
    return kind


def _positive_duration(text: str) -> float:
    seconds = parse_duration(text)
    if seconds <= 0:
        raise ValueError("it must be longer than 0")
    return seconds


def _positive_size(text: str) -> int:
    if not (size := parse_size(text)):
        raise ValueError("it must be more than 0")
    return size


def source_name(text: str) -> str:
    from ..reports.types import MAX_NAME_LENGTH  # Imported late, since kvgauge size has no use for the reports.

    if not 0 < len(text) <= MAX_NAME_LENGTH:
        raise ValueError(f"a source's name must have 1 to {MAX_NAME_LENGTH} characters")
    if text.encode(errors="ignore").decode() != text:
        raise ValueError("a source's name must be UTF-8 text")
    return text


# click does not check these files, because the code that reads each one gives a better error.
FILE = click.Path(path_type=Path, readable=False)
SOURCE_NAME = parsed("name", source_name)
BUDGET = parsed("size", parse_budget)
POSITIVE_SIZE = parsed("size", _positive_size)
DURATION = parsed("duration", parse_duration)
POSITIVE_DURATION = parsed("duration", _positive_duration)


def number(least: float, most: float) -> click.ParamType[Any]:
    """A flag's type for a number in a range. click's own ``FloatRange`` lets NaN through."""

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= float(text) <= most:
                return float(text)
        raise ValueError(f"{text!r} is not a number from {least:g} to {most:g}")

    return parsed("number", parse)


def interrupt_on_termination() -> None:
    """Let SIGTERM and SIGHUP end a command as Ctrl-C does, so that it closes its engine and sends its last report."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, signal.default_int_handler)


def require_engine(command: str, extra: str = "engine", also: tuple[str, ...] = ()) -> None:
    """Stop with the way to install ``extra``, unless the engine's packages and those in ``also`` are there."""
    needed = ("torch", "transformers", "safetensors", "xxhash", *also)
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        raise click.ClickException(
            f"kvgauge {command} needs the {extra} extra (missing: {', '.join(missing)}).\n"
            f"Install kvgauge again the same way, with [{extra}] added:\n"
            f"  pip install '.[{extra}]'                      # in a checkout\n"
            f"  pip install 'PATH/TO/WHEEL.whl[{extra}]'\n"
            f"  pip install 'kvgauge[{extra}] @ git+URL'"
        )


def import_engine() -> None:
    """Import the engine, with PyTorch and transformers. Pausing garbage collection saves a quarter of that time."""
    gc.disable()
    try:
        importlib.import_module("..engine", __package__)
    finally:
        gc.freeze()
        gc.enable()
