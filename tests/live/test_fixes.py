"""The status page's fixes, copied with their buttons and pasted after the commands of real engines and the sidecar."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.live.engines import Ports
from tests.live.test_engines import ENGINES, TOKENS
from tests.live.workloads import WORKLOADS
from tests.support.browser import chromium, copy, open_row
from tests.support.fleet import scrape_when
from tests.support.sidecar import SidecarProcess
from tests.support.tools import KVGAUGE

pytestmark = pytest.mark.timeout(3600)


class PastedDeployment(contextlib.ExitStack):
    """Engines on one host behind one sidecar. They start with nothing turned on, and get only what is pasted."""

    def __init__(self, names, folder):
        super().__init__()
        self._folder, self._ports = folder, {name: Ports() for name in names}
        self.pasted = {name: [] for name in (*names, "kvgauge")}
        self.running = {}

    def restart(self, names):
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._restart, names))

    def _restart(self, name):
        if name in self.running:
            self.running[name].stop()
        pasted = " ".join(self.pasted[name])
        if name == "kvgauge":
            flags = [f"--upstream={engine}={ports.url}/metrics" for engine, ports in self._ports.items()]
            program = ["sh", "-c", f'exec "$@" {pasted}', "sh", KVGAUGE]
            process = SidecarProcess(*flags, "--upstream.interval=1s", program=program)
        else:
            (folder := self._folder / name).mkdir(exist_ok=True)
            environment = os.environ[f"LIVE_{name.upper()}"]
            process = ENGINES[name](environment, folder, self._ports[name], TOKENS, None, pasted=pasted)
        self.running[name] = self.enter_context(process)

    def paste_from(self, page):
        """Copy every flag that the page offers, and return the programs that got one."""
        changed = set()
        page.goto(self.running["kvgauge"].web)
        for name in self._ports:
            for command in open_row(page, name).locator(".command").all():
                label = command.locator("span").inner_text()
                if label.startswith("Add to "):
                    program, text = label.split()[2].rstrip(":").lower(), copy(page, command)
                    assert text not in self.pasted[program], f"this did not work: {text}"
                    print(f"\n{label} {text}", end="")
                    self.pasted[program].append(text)
                    changed.add(program)
        return changed


def test_pasting_every_fix_turns_every_signal_on(tmp_path):
    names = [name for name in ENGINES if os.environ.get(f"LIVE_{name.upper()}")]
    with PastedDeployment(names, tmp_path) as live, chromium() as browser:
        page, changed = browser.new_context().new_page(), set(live.pasted)
        while changed:
            live.restart(changed)
            for name in names:
                live.running[name].complete(list(range(3, 103)), 2)
            time.sleep(8)
            changed = live.paste_from(page)

        sidecar = live.running["kvgauge"]
        for name in names:
            before = sidecar.scrape().value("kvcache_forecast_query_tokens_total", source=name)
            tokens, _ = WORKLOADS["saturated"].run(live.running[name], 0)
            found = scrape_when(
                sidecar,
                lambda page, name=name, due=before + tokens: (
                    page.value("kvcache_forecast_query_tokens_total", source=name) == due
                ),
            )
            assert set(found.by("signal", "kvcache_signal_absent", source=name)) <= {"gpu"}
            assert found.value("kvcache_miss_tokens_total", source=name, cause="changed_prefix") is not None
