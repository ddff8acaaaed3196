"""The ``kvgauge doctor`` command, which says what a source reports and what it lacks."""

import os
import shutil
import textwrap
from pathlib import Path

import click
import msgspec

from ..collectors.diagnosis import Diagnosis, ModelMisses
from ..collectors.signals import SIGNALS
from .options import FILE, POSITIVE_DURATION, flag


@click.command(short_help="Say what an upstream or a sidecar reports, and what is missing.")
@click.argument("target", metavar="URL_OR_FILE")
@flag("--json", "as_json", is_flag=True, help="Print JSON.")
@flag(
    "--require", type=click.Choice(list(SIGNALS)), multiple=True, help="Exit with 1 if a source lacks this. Repeatable."
)
@flag("--token-file", type=FILE, metavar="FILE", help="A file with a bearer token.")
@flag("--ca-file", type=FILE, metavar="FILE", help="The CA that signed the server's certificate.")
@flag("--timeout", type=POSITIVE_DURATION, default="10s", help="How long the server may take.")
def doctor(
    target: str,
    as_json: bool,
    require: tuple[str, ...],
    token_file: Path | None,
    ca_file: Path | None,
    timeout: float,
) -> None:
    """Say what an upstream or a sidecar reports, what it does not, why, and the fix.

    It takes an upstream's URL, a sidecar's URL, or a saved metrics page of either, which may be gzip. With - it reads
    the page from standard input.
    """
    import asyncio

    from ..exporter.doctor import diagnose_file, diagnose_url
    from ..exporter.sources.fetch import parse_url

    try:
        if "://" in target:
            found = asyncio.run(diagnose_url(parse_url(target), timeout, token_file, ca_file))
        elif ":" in target and not os.path.lexists(target):  # It may hold a password, so it is not repeated.
            raise ValueError("there is no such file; for a server, begin with http://")
        else:
            with click.open_file(target, "rb") as file:
                found = diagnose_file(file, "standard input" if target == "-" else target)
    except (ValueError, OSError) as error:
        message = f"cannot read {target}: {error.strerror}" if isinstance(error, OSError) else str(error)
        if as_json:
            click.echo(msgspec.json.encode({"error": message}))
        raise click.ClickException(message[0].lower() + message[1:]) from None

    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(found)))
    else:
        parts = [*map(_describe, found.sources), *map(describe_model, found.models)]
        click.echo("\n\n".join(parts) or "This sidecar has no source yet.")
        for warning in found.warnings:
            click.echo(f"\n{_row('warning', warning, 'red')}")
    if unmet := _unmet(found.sources, require):
        raise click.ClickException(f"required, but absent: {'; '.join(unmet)}")


def _unmet(found: list[Diagnosis], require: tuple[str, ...]) -> list[str]:
    if not found:
        return [f"{signal} (there is no source)" for signal in require]
    return [
        f"{signal} of {_plain(each.source)} ({finding.reason})"
        for each in found
        for signal, finding in each.signals.items()
        if signal in require and finding.reason
    ]


def _plain(text: str | None) -> str:
    """Text from a server, with control characters escaped so that it cannot control the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text or "")


def _describe(found: Diagnosis) -> str:
    state = "not read in time" if found.unread else "down"
    facts = [
        " ".join(filter(None, (found.backend, found.version))) if found.up else state,
        found.model and f"model {found.model}",
        found.dp_rank and f"rank {found.dp_rank}",
        found.prefix_cache_backend and f"{found.prefix_cache_backend} prefix cache",
    ]
    lines = [click.style(_plain(f"{found.source}: {', '.join(filter(None, facts)) or 'up'}"), bold=True)]
    for signal, finding in found.signals.items():
        if finding.reason:
            lines.append(_row(signal, f"absent ({finding.reason}). {finding.text}", "yellow"))
        else:
            lines.append(_row(signal, finding.text, "green"))
        lines += [_row("", detail) for detail in finding.details]
        if finding.fix:
            lines.append(_row("", finding.fix))
    for figure in found.misleading:
        true = "" if figure.true is None else f"; the true value is {figure.true:.4g}"
        lines.append(_row("misleading", f"{figure.metric} says {figure.shown:.4g}{true}.", "red"))
        lines.append(_row("", figure.why))
    lines += [_row("warning", warning, "red") for warning in found.warnings]
    if found.next_step:
        lines.append(_row("next step", found.next_step))
    # Several signals often have one fix. A command is never wrapped, since it is there to be pasted.
    for command in dict.fromkeys([*(c for each in found.signals.values() for c in each.commands), *found.commands]):
        lines += [_row("fix", f"{command.label}:"), f"{'':15}{_plain(command.text)}"]
    return "\n".join(lines)


def describe_model(found: ModelMisses) -> str:
    name = f"model {found.model}" if found.model else "all sources"
    title = click.style(_plain(f"{name}: {found.replicas} of {found.all_replicas} replicas together"), bold=True)
    details = [_row("", detail) for detail in found.finding.details]
    details += [_row("warning", found.finding.fix, "red")] if found.finding.fix else []
    return "\n".join([title, _row("miss_causes", found.finding.text, "green"), *details])


def _row(name: str, text: str, colour: str | None = None) -> str:
    width = max(shutil.get_terminal_size((120, 24)).columns - 15, 30)
    wrapped = textwrap.wrap(_plain(text), width, break_on_hyphens=False, break_long_words=False)
    return f"  {click.style(f'{name:<13}', fg=colour)}" + f"\n{'':15}".join(wrapped)
