"""``kvgauge demo --fleet``: playing the recording of three replicas to a real sidecar, and showing what it finds."""

import contextlib
import http.client
import re
import time
from collections.abc import Callable, Sequence

import click
import msgspec

from ...collectors.diagnosis import Status
from ...exporter.routes.status import STATUS_API
from ..doctor import describe_model
from .recording import RecordedStep, load_recording
from .replica import RecordedReplica
from .sidecar import local_sidecar

_INTRODUCTION = (
    "This is a recording, not live traffic: 300 chat requests that were routed at random to three real vLLM replicas.\n"
    "Their metrics pages and KV events are now played to a real kvgauge, which is told nothing else.\n"
)
_PATIENCE = 30.0


def run_fleet(source: str, stay: float | None) -> None:
    """Play the recording. The sidecar then stays up for ``stay`` seconds, or with 0 until it is interrupted."""
    click.echo(_INTRODUCTION)
    steps = load_recording()
    with contextlib.ExitStack() as stack:
        replicas = _start_replicas(steps, stack)
        flags = ["--events.inspect-tokens", "--no-collector.nvml"]
        for number, replica in enumerate(replicas):
            flags += [f"--upstream={source}-{number}={replica.url}", f"--events={source}-{number}={replica.endpoint}"]
        page, _ = stack.enter_context(local_sidecar(*flags))
        click.echo(f"Status page: {page}/\nMetrics:     {page}/metrics\n")
        _play(steps, replicas, page)
        for found in msgspec.json.decode(_get(page, STATUS_API), type=Status).models:
            click.echo(describe_model(found))
        if stay is None:
            click.echo("\nTo look at the status page, run this again with --duration 5m.")
            return
        click.echo(f"\nThe status page stays up{f' for {stay:g} seconds' if stay else ''}. Ctrl-C stops.")
        time.sleep(stay)
        while not stay:
            time.sleep(60)


def _start_replicas(steps: Sequence[RecordedStep], stack: contextlib.ExitStack) -> list[RecordedReplica]:
    first_pages = {step.replica: step.content for step in reversed(steps) if isinstance(step.content, str)}
    return [stack.enter_context(contextlib.closing(RecordedReplica(page))) for _, page in sorted(first_pages.items())]


def _play(steps: Sequence[RecordedStep], replicas: Sequence[RecordedReplica], page: str) -> None:
    """Play as fast as the sidecar follows. Three sockets keep no common order, so each waits for the one before."""
    sent, last_sender = 0, None

    def has_read_first_pages() -> bool:
        return len(_values(_get(page, "/metrics"), "kvcache_prefix_query_tokens_total")) == len(replicas)

    def has_caught_up() -> bool:
        return _total(_get(page, "/metrics"), "kvgauge_event_batches_total") == sent

    def has_counted_all() -> bool:
        text = _get(page, "/metrics")
        return _total(text, "kvcache_miss_query_tokens_total") == _total(text, "kvcache_prefix_query_tokens_total")

    _wait("subscribe to the replicas", lambda: all(replica.has_subscriber() for replica in replicas))
    # Lookups from before the first page that the sidecar reads would have no cause.
    _wait("read the replicas' pages", has_read_first_pages)
    for step in steps:
        replica = replicas[step.replica]
        if isinstance(step.content, str):
            replica.page = step.content
            continue
        if replica is not last_sender:
            _wait("take the KV events", has_caught_up)
        replica.publish(step.content)
        sent, last_sender = sent + 1, replica
    _wait("take the KV events", has_caught_up)
    _wait("count every lookup", has_counted_all)


def _values(metrics: str, name: str) -> list[float]:
    return [float(value) for value in re.findall(rf"^{name}{{.*}} (\S+)$", metrics, re.MULTILINE)]


def _total(metrics: str, name: str) -> float:
    return sum(_values(metrics, name))


def _wait(task: str, is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not is_done():
        if time.monotonic() > deadline:
            raise click.ClickException(f"the demo's sidecar did not {task} in {_PATIENCE:g} s: run the demo again")
        time.sleep(0.002)


def _get(page: str, path: str) -> str:
    # Not urllib, which would send a request for loopback to the proxy in the environment.
    try:
        with contextlib.closing(http.client.HTTPConnection(page.removeprefix("http://"), timeout=_PATIENCE)) as link:
            link.request("GET", path)
            return link.getresponse().read().decode()
    except (OSError, http.client.HTTPException) as error:
        raise click.ClickException(f"the demo's sidecar stopped answering ({error}): run the demo again") from None
