"""A real Chromium that can reach nothing but loopback, and ways to read the status page in it."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from tests.support.tools import tool

OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
    # A page from plain.test is on loopback too, but is no secure context.
    "--host-resolver-rules=MAP plain.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=20_000)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tool("chromium", "chromium-browser"), args=OFFLINE)


def row(page, name):
    return page.locator("tr.row").filter(has=page.get_by_role("button", name=name, exact=True))


def open_row(page, name):
    """Open a row, and return its detail."""
    toggle = row(page, name).locator(".toggle")
    if toggle.get_attribute("aria-expanded") == "false":
        toggle.click()
    detail = page.locator(f'tr[data-key="{row(page, name).get_attribute("data-key")}"] + tr.detail')
    expect(detail).to_be_visible()
    return detail


def copy(page, command):
    """Press a command's button, and return what a paste then gives."""
    command.get_by_role("button").click()
    expect(command.get_by_role("button")).to_have_text("Copied")
    other = page.context.new_page()
    other.set_content("<textarea></textarea>")
    other.locator("textarea").press("Control+V")
    text = other.locator("textarea").input_value()
    other.close()
    return text
