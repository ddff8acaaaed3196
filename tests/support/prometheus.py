"""A real Prometheus on loopback."""

import subprocess
from urllib.parse import urlencode

import yaml

from tests.support.processes import Process, free_port
from tests.support.tools import tool
from tests.support.web import request


def job(*targets, name="kvgauge", **settings):
    return {"job_name": name, "static_configs": [{"targets": list(targets)}], **settings}


def lint(page):
    """What ``promtool check metrics`` has against a page."""
    result = subprocess.run([tool("promtool"), "check", "metrics"], input=page.encode(), capture_output=True)
    return result.returncode, (result.stdout + result.stderr).decode()


class Prometheus(Process):
    """Scrapes every second. Its first sample comes some six seconds after it starts."""

    def __init__(self, folder, *jobs, **config):
        every_second = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        path = folder / "prometheus.yml"
        path.write_text(yaml.safe_dump({"global": every_second, "scrape_configs": list(jobs), **config}))
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        flags = [f"--config.file={path}", f"--storage.tsdb.path={folder / 'data'}", f"--web.listen-address={address}"]
        super().__init__([tool("prometheus"), *flags])
        self.wait_until(lambda: "Server is ready to receive web requests" in self.log())

    def api(self, path, **parameters):
        answer = request("GET", f"{self.url}/api/v1/{path}?{urlencode(parameters)}").json()
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def query(self, expression, **parameters):
        """An instant query's series, as (labels, value)."""
        result = self.api("query", query=expression, **parameters)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def values(self, expression):
        return [value for _, value in self.query(expression)]
