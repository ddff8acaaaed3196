"""The ``kvgauge`` command."""

import contextlib
import errno
import importlib
import os
import sys
from typing import Any

import click

# Each command is the function of its name in the module of its name, imported only when it is asked for.
COMMANDS = ("serve", "doctor", "size", "demo", "generate", "serve-model", "verify")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Commands(click.Group):
    """The group of commands. Each is imported only when it is used, so that ``serve`` never loads PyTorch."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        """Run a command, and end with a message if it has no room to write."""
        try:
            try:
                return super().main(*arguments, **options)
            finally:
                if sys.stdout:
                    sys.stdout.flush()
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            problem = f"cannot write {error.filename or 'the output'}: {error.strerror}"
            with contextlib.suppress(OSError):  # The message may be bound for the same disk.
                click.ClickException(f"{problem}; make room, or write it somewhere else").show()
            # Python flushes both streams again as it exits, which would fail too.
            for stream in filter(None, (sys.stdout, sys.stderr)):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            sys.exit(1)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(importlib.import_module(f".{name}", __name__), name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="kvgauge", message="kvgauge %(version)s")
def main() -> None:
    """Metrics for the KV caches of LLM inference."""
