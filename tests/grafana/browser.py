"""The page that draws a dashboard with Grafana's npm packages, in Chromium."""

import contextlib
import functools
import os
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from tests.grafana.history import SCRAPE_SECONDS
from tests.support.browser import chromium
from tests.support.tools import ROOT, tool

NODE_MODULES = ROOT / "build/npm/node_modules"  # make test-dashboards installs them.
# A laptop's screen. What fits here fits on a larger one.
WINDOW_WIDTH = 1440
# The window is as tall as the dashboard, since a graph goes blank for a moment when the window changes.
GRID_ROW_HEIGHT, HEADER_HEIGHT = 38, 120
PATIENCE_MS = 150_000  # On a busy machine, loading the page can take longer than Playwright's half a minute.


class QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def bundle(folder):
    environment = os.environ | {"NODE_PATH": str(NODE_MODULES)}
    subprocess.run([tool("node"), ROOT / "tests/grafana/bundle.js", folder], env=environment, check=True)


def _is_fault(message):
    """Whether a message on the console is an error, other than for one of the icons that @grafana/ui leaves out."""
    return message.type == "error" and not message.location["url"].endswith(".svg")


@contextlib.contextmanager
def drawing(folder, prometheus_url):
    """A function that draws a dashboard, and returns what it shows. ``folder`` has the bundle."""
    handler = functools.partial(QuietFiles, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, chromium() as browser:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def draw(dashboard, hour, picture=None, data_sources=None, default="Prometheus"):
            """``data_sources`` has the type of each data source that Grafana knows, by its name."""
            grafana = {
                "prometheusUrl": prometheus_url,
                "scrapeSeconds": SCRAPE_SECONDS,
                "dataSources": data_sources or {default: "prometheus"},
                "defaultDataSource": default,
            }
            rows = max(panel["gridPos"]["y"] + panel["gridPos"]["h"] for panel in dashboard["panels"])
            window = {"width": WINDOW_WIDTH, "height": HEADER_HEIGHT + GRID_ROW_HEIGHT * rows}
            thrown = []
            with browser.new_page(viewport=window, locale="en-US") as page:
                page.on("pageerror", lambda error: thrown.append(error.stack))
                page.on("console", lambda message: _is_fault(message) and thrown.append(message.text))
                page.set_default_timeout(PATIENCE_MS)
                page.goto(f"http://127.0.0.1:{server.server_port}/")
                shown = page.evaluate("draw", {"dashboard": dashboard, "period": hour._asdict(), "grafana": grafana})
                if picture:
                    page.screenshot(path=picture)
            return shown | {"thrown": thrown}

        try:
            yield draw
        finally:
            server.shutdown()
