"""An engine for the length of one command, with its reports."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ..reports import Reporter
from .options import SOURCE_NAME, flag

if TYPE_CHECKING:
    from ..engine import CacheConfig, CacheEngine

_Function = TypeVar("_Function", bound=Callable[..., Any])


def report_flags(command: _Function) -> _Function:
    command = flag("--source", type=SOURCE_NAME, help="The name that reports are sent under.")(command)
    help_ = "Report to a sidecar, such as http://127.0.0.1:19841."
    return flag("--push", metavar="URL", envvar="KVGAUGE_PUSH_URL", help=help_)(command)


@contextmanager
def open_engine(model: Any, config: "CacheConfig", push: str | None, source: str | None) -> Iterator["CacheEngine"]:
    """An engine that reports to the sidecar at ``push``, if there is one."""
    from ..engine import CacheEngine

    with CacheEngine(model, config) as engine, ExitStack() as stack:
        if push:
            try:
                stack.enter_context(Reporter(engine.report, url=push, source=source))
            except ValueError as error:
                raise click.ClickException(f"--push: {error}") from None
            stack.callback(engine.close)  # before the final report, so that it has the last writes
        yield engine
