"""The demo's own sidecar: a real ``kvgauge serve``, on loopback."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click

_WEB_PORT, _PUSH_PORT, _ANY_PORT = 19840, 19841, 0
# Only its own log shows that the sidecar is up. Whatever answers on the port may be another demo's.
_STARTED = re.compile(r"serves metrics on ([\d.:]+) and takes reports on ([\d.:]+)\"")


@contextlib.contextmanager
def local_sidecar(*flags: str) -> Iterator[tuple[str, str]]:
    """The web and push URLs of a sidecar with these further flags. It takes the usual ports where they are free."""
    # A port that is free now may be taken before the sidecar has started.
    for web, push in ((_if_free(_WEB_PORT), _if_free(_PUSH_PORT)), (_ANY_PORT, _ANY_PORT)):
        listeners = ["--web.listen-address", f"127.0.0.1:{web}", "--push.listen-address", f"127.0.0.1:{push}"]
        with _serve(*flags, *listeners) as log:
            if started := _STARTED.search(log):
                yield f"http://{started[1]}", f"http://{started[2]}"
                return
    raise click.ClickException(f"the demo's sidecar did not start:\n{log}")


@contextlib.contextmanager
def _serve(*flags: str) -> Iterator[str]:
    """Run ``kvgauge serve``, and give its log once it has either started or exited."""
    command = [sys.executable, "-m", "kvgauge.cli", "serve", *flags]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KVGAUGE_")}
    # In a session of its own, Ctrl-C does not end it before the final reports are in.
    with (
        tempfile.NamedTemporaryFile() as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True) as process,
    ):
        log = Path(output.name)
        try:
            while process.poll() is None and not _STARTED.search(log.read_text()):
                time.sleep(0.05)
            yield log.read_text()
        finally:
            process.terminate()


def _if_free(port: int) -> int:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return _ANY_PORT
    return port
