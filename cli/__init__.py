"""The ``kvgauge`` command."""

import importlib

import click

# Each command is the function of its name in the module of its name, imported only when it is asked for.
COMMANDS = ("serve", "doctor", "size", "demo", "generate", "verify")


class _Commands(click.Group):
    """The group of commands. Each is imported only when it is used, so that ``serve`` never loads PyTorch."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f".{cmd_name}", __name__), cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="kvgauge", message="kvgauge %(version)s")
def main() -> None:
    """Metrics for the KV caches of LLM inference."""
