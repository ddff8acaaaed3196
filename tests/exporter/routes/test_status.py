"""The status page, in a real browser."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.reports import AWKWARD_NAMES, full_report
from tests.support.sidecar import SidecarProcess
from tests.support.tools import tool

OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tool("chromium", "chromium-browser"), args=OFFLINE)


@pytest.fixture
def sidecar():
    with SidecarProcess("--push.ttl", "10m") as sidecar:
        yield sidecar


@pytest.fixture
def page(browser, sidecar):
    page, requested, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", complaints.append)
    page.on("dialog", complaints.append)
    page.on("console", lambda line: "ERR_CONNECTION" in line.text or complaints.append(line.text))
    yield page
    page.close()
    assert (set(requested), complaints) == ({sidecar.web + "/"}, [])


def share(page, part, whole, side):
    measure = "([part, whole, side]) => [part, whole].map(s => document.querySelector(s).getBoundingClientRect()[side])"
    part, whole = page.evaluate(measure, [part, whole, side])
    return pytest.approx(part / whole, abs=0.02)


def test_fill_hits_and_layers_are_drawn_to_scale(sidecar, page):
    layers = [
        {"global_layer": 0, "stats": {"current_device_bytes": 1024, "current_disk_bytes": 3072}},
        {"global_layer": 1},
    ]
    sidecar.push(
        {
            "source": "w",
            "residency": {"current_device_bytes": 2**29, "per_layer": layers},
            "tiers": {
                "device": {"capacity_bytes": 2**30, "pinned_ratio": 0.25, "resident_ratio": 0.5},
                "host": {"capacity_tokens": 8192},
            },
            "prefix_cache": {"query_tokens": 1000, "hit_tokens": {"device": 600, "host": 200}},
        }
    )
    page.goto(sidecar.web)
    expect(page.locator("[data-tier=device]")).to_contain_text("50% resident · 25% pinned · 512 MiB of 1 GiB")
    assert share(page, "[data-tier=device] .resident", "[data-tier=device] .bar", "width") == 0.5
    assert share(page, "[data-tier=device] .pinned", "[data-tier=device] .bar", "width") == 0.25
    expect(page.locator("[data-tier=host]")).to_contain_text("fill not reported")
    assert share(page, "[data-hits=host] i", "[data-hits=host] .bar", "width") == 0.2
    expect(page.locator("[data-signal=prefix_hits]")).to_contain_text("80% of 1,000 tokens")
    assert share(page, ".layers .disk", ".layers", "height") == 0.75
    expect(page.locator(".layers .unknown")).to_have_attribute("title", "layer 1: not reported")


def test_it_refreshes_itself_and_never_shows_an_old_or_invented_value(sidecar, page):
    page.goto(sidecar.web)
    expect(page.locator("main")).to_contain_text("No source has reported yet")
    usage = page.locator("[data-signal=usage]")
    for value, text in ((0.95, "95%"), (None, "not reported not_reported"), (0, "0%")):
        sidecar.push({"source": "w", "schedule": {"cache_usage": value}})
        expect(usage).to_contain_text(text)
        assert ("%" in page.inner_text("main")) == (value is not None)
    sidecar.kill()
    expect(page.get_by_role("alert")).to_be_visible()
    expect(usage).to_be_hidden()


def test_names_stay_text(sidecar, page):
    for name in AWKWARD_NAMES:
        names = {"model": name, "dp_rank": name, "backend": name, "gpus": {name: {"memory_used_bytes": 1}}}
        sidecar.push(full_report(name) | names)
    page.goto(sidecar.web)
    assert page.locator("h2").all_text_contents() == sorted(AWKWARD_NAMES)
    assert page.locator("main script").count() == 0
