"""Commands that talk to this sidecar's push listener."""

import json
import shlex
from pathlib import Path
from urllib.parse import quote

from ...collectors.signal import Command
from ...reports.transport import REPORTS_PATH

_WILDCARDS = ("0.0.0.0", "[::]")


class PushCommands:
    """Writes curl commands for the listener at ``address``, to be run where the sidecar runs."""

    def __init__(self, address: str, token_file: Path | None) -> None:
        self._curl = "curl"
        if address.startswith("unix:"):
            self._curl += f" --unix-socket {shlex.quote(str(Path(address.removeprefix('unix:')).absolute()))}"
            address = "localhost"
        elif (host := address.rpartition(":")[0]) in _WILDCARDS:
            address = address.replace(host, "127.0.0.1")
        if token_file:
            self._curl += f' -H "Authorization: Bearer $(cat {shlex.quote(str(token_file.absolute()))})"'
        self._url = f"http://{address}{REPORTS_PATH}"

    def send_example(self) -> Command:
        """The report is final, so that its source goes away instead of reading down."""
        body = json.dumps({"source": "example", "final": True})
        return Command("Try the push listener", f"{self._curl} {shlex.join(['-d', body, self._url])}")

    def list_reports(self) -> Command:
        return Command("See the names under which reports arrive", f"{self._curl} {shlex.quote(self._url)}")

    def forget(self, name: str) -> Command:
        url = f"{self._url}/{quote(name, safe='')}"
        return Command("If it has gone for good", f"{self._curl} {shlex.join(['-X', 'DELETE', url])}")
