"""``kvgauge serve``."""

from pathlib import Path
from typing import Any

import click

from .options import DURATION, POSITIVE_DURATION, SIZE, SOURCE_NAME, flag

_FILE = click.Path(path_type=Path, readable=False)


@click.command()
@flag(
    "--web.listen-address",
    default=[":19840"],
    multiple=True,
    metavar="ADDRESS",
    help="Where to serve metrics, probes and the status page. Repeatable.",
)
@flag("--web.telemetry-path", default="/metrics", metavar="PATH", help="The path of the metrics page.")
@flag(
    "--web.config.file",
    type=_FILE,
    metavar="FILE",
    help="TLS and basic auth for the web listener, in exporter-toolkit's format.",
)
@flag(
    "--web.shutdown-wait",
    type=DURATION,
    default="0s",
    help="On SIGTERM, wait up to this long for one more scrape, so that a last report is not lost.",
)
@flag(
    "--push.listen-address",
    default="127.0.0.1:19841",
    metavar="ADDRESS",
    help="Where to take reports: HOST:PORT or unix:PATH.",
)
@flag("--push.ttl", type=POSITIVE_DURATION, default="30s", help="The age at which a pushed report stops being served.")
@flag(
    "--push.expect",
    type=SOURCE_NAME,
    multiple=True,
    help="A source that must report: it reads down until it does, and is never forgotten. Repeatable.",
)
@flag(
    "--push.max-sources",
    type=click.IntRange(min=1),
    default=256,
    metavar="COUNT",
    help="The most sources that may report at once; each dp_rank counts.",
)
@flag("--push.max-body-size", type=SIZE, default="4MiB", help="The largest report, also once decompressed.")
@flag("--push.token-file", type=_FILE, metavar="FILE", help="A file with the bearer token that senders must show.")
@flag("--collector.layers/--no-collector.layers", default=True, help="Export each layer's series.")
@flag("--collector.nvml/--no-collector.nvml", default=True, help="Export GPU readings.")
@flag(
    "--log.level",
    type=click.Choice(["debug", "info", "warn", "error"], case_sensitive=False),
    default="info",
    help="The least severe messages to log.",
)
@flag("--log.format", type=click.Choice(["logfmt", "json"]), default="logfmt", help="How to write log lines.")
def serve(log_level: str, log_format: str, **settings: Any) -> None:
    """Run the sidecar: take reports, read engines, and serve Prometheus."""
    import asyncio

    from ..exporter.logs import configure_logging
    from ..exporter.server import Settings, Sidecar

    configure_logging(log_level, log_format)
    try:
        sidecar = Sidecar(Settings(**settings))
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    asyncio.run(sidecar.run())
