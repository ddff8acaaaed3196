"""``kvgauge serve`` as a real process, on free loopback ports."""

import json
import os
import re

from tests.support.processes import Process
from tests.support.tools import KVGAUGE, KVGAUGE_ENVIRONMENT
from tests.support.web import Scrape, request


class SidecarProcess(Process):
    """``web`` and ``push_url`` are its two listeners; ``address`` is the first as HOST:PORT."""

    def __init__(self, *flags, web="127.0.0.1:0", push="127.0.0.1:0", env=None, program=(KVGAUGE,), **options):
        command = [*program, "serve", "--web.listen-address", web, "--push.listen-address", push, *flags]
        super().__init__(command, env={**os.environ, **KVGAUGE_ENVIRONMENT, **(env or {})}, **options)
        found = self.wait_until(lambda: re.search(r'metrics on (\S+) and takes reports on ([^"]+)"', self.log()))
        self.address, push = found.groups()
        self.web = f"http://{self.address}"
        self.push_url = push if push.startswith("unix:") else f"http://{push}"
        self.reports_url = f"{self.push_url}/api/v1/reports"

    def push(self, report, **headers):
        body = json.dumps(report) if isinstance(report, dict) else report
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return request("POST", self.reports_url, body, {"Content-Type": "application/json", **headers})

    def reports(self):
        return request("GET", self.reports_url).json()

    def get(self, path, **headers):
        return request("GET", self.web + path, headers={name.replace("_", "-"): text for name, text in headers.items()})

    def detail(self, name):
        """The HTML of a source's open row on the status page."""
        key = next(row[0] for row in self.get("/?refresh").json()["rows"] if row[1] == name)
        return self.get(f"/?refresh&open={key}").json()["details"][key]

    def scrape(self, **headers):
        answer = self.get("/metrics", **headers)
        assert answer.status == 200
        return Scrape(answer.text)
