"""The ``kvgauge serve-model`` command: transformers' OpenAI-compatible server, with the engine as its cache."""

import importlib.metadata
import logging
from typing import Any

import click

from ...exporter.http.addresses import address_of, bind, is_local
from ...exporter.logs import configure_logging
from ..engine_options import engine_errors, engine_flags, model_flags
from ..engine_session import open_engine, report_flags
from ..models import load_model
from ..options import DURATION, flag, import_engine, interrupt_on_termination, require_engine

logger = logging.getLogger(__name__)

# The releases whose server this package fits. The extra in pyproject.toml has the same range.
TRANSFORMERS_RELEASES = ("5.25", "5.26", "5.27")


@click.command("serve-model")
@click.argument("name", metavar="MODEL")
# Kubernetes sets KVGAUGE_PORT for a Service named kvgauge, so these two have other variables.
@flag("--host", default="127.0.0.1", envvar="KVGAUGE_LISTEN_HOST", help="The address to listen on.")
@flag("--port", type=click.IntRange(0, 65535), default=8000, envvar="KVGAUGE_LISTEN_PORT", help="0 takes a free port.")
@flag("--shutdown-timeout", type=DURATION, default="20s", help="After SIGTERM, how long requests have to finish.")
@model_flags
@report_flags
@engine_flags
def serve_model(
    name: str,
    host: str,
    port: int,
    shutdown_timeout: float,
    dtype: str,
    adapter: str | None,
    push: str | None,
    source: str | None,
    **options: Any,
) -> None:
    """Serve a model on the tiered cache, with OpenAI's API. MODEL is a Hugging Face name, or a folder."""
    require_engine("serve-model", "serve-model", also=("fastapi", "openai", "uvicorn"))
    _check_transformers()
    interrupt_on_termination()
    configure_logging("info", "logfmt")
    try:
        listener = bind(f"{host}:{port}", "--host or --port")  # First, since a model can take minutes to load.
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    import_engine()
    from ...engine import CacheConfig
    from .app import build_app
    from .served import ServedModel
    from .server import ModelServer

    with listener, engine_errors():
        config = CacheConfig(**options)
        model, tokenizer = load_model(name, dtype, adapter)
        with open_engine(model, config, push, source) as engine, ServedModel(name, model, tokenizer, engine) as served:
            address = address_of(listener)
            if not is_local(listener):
                logger.warning("anyone who can reach %s can use the model: there is no password and no TLS", address)
            if served.limit:
                logger.info("%s", served.limit.description)
            logger.info("serving %s on %s at http://%s/v1", name, model.device, address)
            ModelServer(build_app(served), shutdown_timeout, served.cancel_all).run_until_signal(listener)


def _check_transformers() -> None:
    version = importlib.metadata.version("transformers")
    if ".".join(version.split(".")[:2]) not in TRANSFORMERS_RELEASES:
        oldest, *_, newest = TRANSFORMERS_RELEASES
        raise click.ClickException(
            f"kvgauge serve-model builds on the server of transformers {oldest} to {newest}, and {version} is "
            f"installed: pip install 'transformers=={newest}.*'"
        )
