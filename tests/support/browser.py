"""A real browser, for the status page."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)>&amp;\"'#?%"
PHONE = {"width": 390, "height": 844}
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("there is no chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@contextlib.contextmanager
def visit(browser, server, link=None, failures=False, **options):
    """Afterwards, checks that the page logged no error and asked no other origin.

    With `failures`, requests may fail.
    """
    errors, requests = [], []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(link or server.url)
        expect(page.locator("#state")).to_have_text("ready")
        yield page
    assert not [each for each in errors if not (failures and "Failed to load" in str(each))]
    assert all(each.startswith((f"{server.url}/", "data:")) for each in requests)


def panel(page, name):
    return page.locator("#datasets details").filter(has=page.get_by_text(name, exact=True))


def scrolls_sideways(page, selector):
    return page.locator(selector).evaluate("box => box.scrollWidth > box.clientWidth")
