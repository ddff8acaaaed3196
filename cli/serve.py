"""The ``kvgauge serve`` command, which runs the sidecar."""

import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from .options import DURATION, FILE, POSITIVE_DURATION, POSITIVE_SIZE, SOURCE_NAME, flag, parsed, source_name


def _named(kind: str, parse: Callable[[str], object]) -> click.ParamType[Any]:
    def parse_pair(text: str) -> tuple[str, object]:
        name, equals, value = text.partition("=")
        if not equals or not value or "://" in name:
            raise ValueError(f"write it as NAME={kind.upper()}, where NAME is the upstream's, such as main")
        return source_name(name), parse(value)

    return parsed(f"name={kind}", parse_pair)


def _url(text: str) -> object:
    from ..exporter.sources.fetch import parse_url

    return parse_url(text)


def _endpoint(text: str) -> str:
    tcp = re.fullmatch(r"tcp://[^/\s]+:([0-9]{1,5})", text)
    if not (0 < int(tcp[1]) < 65536 if tcp else re.fullmatch(r"ipc://.+", text)):
        raise ValueError(f"{text!r} is not an endpoint: write it like tcp://127.0.0.1:5557 or ipc:///run/kv.sock")
    return text


def _peer(text: str) -> str:
    if text.startswith("tcp://*"):
        raise ValueError("* is for the upstream's side; give the upstream's address, like tcp://127.0.0.1:5557")
    return _endpoint(text)


def _selector(text: str) -> str:
    if not text.strip():
        raise ValueError("give the labels of the engines' pods, such as app=vllm")
    return text


def _namespace(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", text):
        raise ValueError(f"{text!r} is not the name of a namespace; for several, repeat the flag")
    return text


def _pod_port(text: str) -> int | str:
    if re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) < 65536:
        return int(text)
    if not re.fullmatch(r"(?=.*[a-z])[a-z0-9-]{1,15}", text):
        raise ValueError(f"{text!r} is not a port: give a number such as 8000, or a container port's name such as http")
    return text


_PEER = _named("endpoint", _peer)


@click.command(short_help="Run the sidecar.")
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
    type=FILE,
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
@flag("--push.max-body-size", type=POSITIVE_SIZE, default="4MiB", help="The largest report, also once decompressed.")
@flag("--push.token-file", type=FILE, metavar="FILE", help="A file with the bearer token that senders must show.")
@flag(
    "--upstream",
    type=_named("url", _url),
    multiple=True,
    help="The metrics page of vLLM, SGLang or the like, read at each scrape. NAME becomes the source. Repeatable.",
)
@flag("--upstream.timeout", type=POSITIVE_DURATION, default="3s", help="How long an upstream may take over its page.")
@flag(
    "--upstream.interval",
    type=POSITIVE_DURATION,
    default="5s",
    help="Read an upstream for the status page if no scrape has for this long.",
)
@flag("--upstream.max-size", type=POSITIVE_SIZE, default="16MiB", help="The largest page, also once decompressed.")
@flag(
    "--upstream.token-file",
    type=_named("file", Path),
    multiple=True,
    help="A file with the bearer token for upstream NAME. Repeatable.",
)
@flag(
    "--upstream.ca-file",
    type=_named("file", Path),
    multiple=True,
    help="The CA that signed upstream NAME's certificate. Repeatable.",
)
@flag(
    "--events",
    type=_PEER,
    multiple=True,
    help="Connect to the KV events of upstream NAME. Rank N is at the port plus N. Repeatable.",
)
@flag(
    "--events.bind",
    type=_named("endpoint", _endpoint),
    multiple=True,
    help="The same for an upstream that connects to us, as it does to tcp://127.0.0.1:PORT. Repeatable.",
)
@flag(
    "--events.replay",
    type=_PEER,
    multiple=True,
    help="The upstream's replay socket, to catch up after a late start or a gap. Repeatable.",
)
@flag(
    "--events.max-blocks",
    type=click.IntRange(min=1),
    default=1_000_000,
    metavar="COUNT",
    help="The most blocks to track over all upstreams, at up to 200 bytes each. Past it, a sample is tracked.",
)
@flag(
    "--events.inspect-tokens",
    is_flag=True,
    help="Fingerprint the token ids in KV events, to find prompts whose beginning changes. No token id is kept.",
)
@flag(
    "--discovery.file",
    type=FILE,
    metavar="FILE",
    help="Engines to follow, in Prometheus's file_sd format. It is read again when it changes.",
)
@flag(
    "--discovery.kubernetes.selector",
    type=parsed("selector", _selector),
    help="Follow the running pods that have these labels, such as app=vllm.",
)
@flag(
    "--discovery.kubernetes.namespace",
    type=parsed("name", _namespace),
    multiple=True,
    help="Where to look for those pods, if not in kvgauge's own namespace. Repeatable.",
)
@flag(
    "--discovery.kubernetes.port",
    type=parsed("port", _pod_port),
    default="8000",
    help="The port of each pod's metrics page, by number or by name.",
)
@flag(
    "--discovery.interval", type=POSITIVE_DURATION, default="5s", help="How often to read a discovered engine's page."
)
@flag("--collector.layers/--no-collector.layers", default=True, show_default="on", help="Export each layer's series.")
@flag("--collector.nvml/--no-collector.nvml", default=True, show_default="on", help="Export GPU readings.")
@flag(
    "--log.level",
    type=click.Choice(["debug", "info", "warn", "error"], case_sensitive=False),
    default="info",
    help="The least severe messages to log.",
)
@flag("--log.format", type=click.Choice(["logfmt", "json"]), default="logfmt", help="How to write log lines.")
def serve(log_level: str, log_format: str, **settings: Any) -> None:
    """Run the sidecar: take reports, read upstreams, and serve Prometheus."""
    # A container's first process ignores SIGTERM without a handler. This one serves until the sidecar sets its own.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    import asyncio

    from ..exporter.app import Sidecar
    from ..exporter.logs import configure_logging
    from ..exporter.settings import Settings

    configure_logging(log_level, log_format)
    try:
        sidecar = Sidecar(Settings(**settings))
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    asyncio.run(sidecar.run())
