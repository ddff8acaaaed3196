"""The ``kvgauge demo`` command, which chats with a real model on three cache tiers, or plays a fleet's recording."""

import contextlib
import sys
from collections.abc import Iterator

import click
from click.core import ParameterSource

from ...reports.transport import Transport
from ..models import DEFAULT_MODEL, download_size, is_local
from ..options import DURATION, SOURCE_NAME, flag, import_engine, interrupt_on_termination, require_engine
from .sidecar import local_sidecar


@click.command(short_help="Chat with a real model, or see why a recorded fleet misses.")
@flag("--fleet", is_flag=True, help="Play a recording of three vLLM replicas instead. It needs no PyTorch.")
@flag("--model", default=DEFAULT_MODEL, metavar="NAME", help="A model on Hugging Face, or a folder that holds one.")
@flag("--tiny", is_flag=True, help="Use a small random model instead, which needs no network.")
@flag(
    "--duration",
    type=DURATION,
    default="2m",
    help="How long to chat, or to stay up after --fleet; 0 means until interrupted.",
)
@flag("--push", metavar="URL", envvar="KVGAUGE_PUSH_URL", help="Report to a running sidecar, and start none.")
@flag(
    "--source",
    type=SOURCE_NAME,
    default="demo",
    help="The source's name. A second is NAME-without-usage, and a fleet's are NAME-0 to NAME-2.",
)
def demo(fleet: bool, model: str, tiny: bool, duration: float, push: str | None, source: str) -> None:
    """Chat with a real model on three cache tiers, and watch the reports.

    With --fleet, play a recording of three vLLM replicas to a real sidecar, and rank the causes of their misses. If
    the output is not a terminal, that ends at once, unless --duration is given.
    """
    if fleet:
        _play_fleet(duration, source)
        return
    if tiny and model != DEFAULT_MODEL:
        raise click.UsageError("--tiny and --model contradict each other; give one")
    require_engine("demo")
    _check_before_loading(None if tiny else model, push)
    with _until_interrupted(), contextlib.ExitStack() as stack:
        click.echo(f"Loading {'a small random model' if tiny else model} ...")
        import_engine()
        from .chats import load_chat_model
        from .run import run_chats

        with _suggesting_tiny():
            chat_model = load_chat_model(None if tiny else model)
        page = None
        if push is None:
            page, push = stack.enter_context(local_sidecar())
            click.echo(f"Status page: {page}/\nMetrics:     {page}/metrics")
        run_chats(chat_model, duration, push, source, page)


def _play_fleet(duration: float, source: str) -> None:
    origin = click.get_current_context().get_parameter_source
    for name in ("model", "tiny", "push"):
        if origin(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--fleet runs no model and starts a sidecar of its own: leave out --{name}")
    from .fleet import run_fleet

    stays = origin("duration") is not ParameterSource.DEFAULT or sys.stdout.isatty()
    with _until_interrupted():
        run_fleet(source, duration if stays else None)


@contextlib.contextmanager
def _until_interrupted() -> Iterator[None]:
    interrupt_on_termination()
    with contextlib.suppress(KeyboardInterrupt):
        yield


def _check_before_loading(model: str | None, push: str | None) -> None:
    """Find what is wrong with the flags now, since loading PyTorch and the model takes a while."""
    try:
        if push:
            Transport(push, None).close()
        with _suggesting_tiny():
            if model is not None and not is_local(model, "config.json") and (size := download_size(model)):
                click.echo(f"{model} is a download of {size / 1e6:,.0f} MB. kvgauge demo --tiny needs none.")
    except ValueError as error:
        raise click.ClickException(str(error)) from None


@contextlib.contextmanager
def _suggesting_tiny() -> Iterator[None]:
    """Adds the way out to an error about a model that cannot be loaded."""
    try:
        yield
    except click.ClickException as error:
        raise click.ClickException(f"{error.message}\nkvgauge demo --tiny needs no download.") from None
