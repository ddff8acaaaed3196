"""The demo's own sidecar: a real ``kvgauge serve``, on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import click

_WEB_PORT, _PUSH_PORT = 19840, 19841


@contextlib.contextmanager
def local_sidecar(*flags: str) -> Iterator[tuple[str, str]]:
    """The web and push URLs of a sidecar with these further flags. It takes the usual ports where they are free."""
    web, push = _ports(_WEB_PORT, _PUSH_PORT)
    command = [sys.executable, "-m", "kvgauge.cli", "serve", *flags]
    command += ["--web.listen-address", f"127.0.0.1:{web}", "--push.listen-address", f"127.0.0.1:{push}"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KVGAUGE_")}
    # In a session of its own, Ctrl-C does not end it before the final reports are in.
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True) as process,
    ):
        try:
            while not _listening(push):
                if process.poll() is not None:
                    log.seek(0)
                    raise click.ClickException(f"the demo's sidecar did not start:\n{log.read()}")
                time.sleep(0.05)
            yield f"http://127.0.0.1:{web}", f"http://127.0.0.1:{push}"
        finally:
            process.terminate()


def _ports(*wanted: int) -> list[int]:
    with contextlib.ExitStack() as held:
        ports = []
        for port in wanted:
            try:
                probe = socket.create_server(("127.0.0.1", port))
            except OSError:
                probe = socket.create_server(("127.0.0.1", 0))
            ports.append(held.enter_context(probe).getsockname()[1])
        return ports


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
