"""The status page, when its server freezes, goes away or refuses the token."""

import signal

import pytest
from playwright.sync_api import expect

from support import corpus
from support.browser import chromium, panel, visit
from support.rows import save
from support.servers import FREE_PORTS, free_port, get, serve, serve_all

TOKEN = "correct-horse-battery-staple"


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "t.parquet", {"image": [corpus.png(0)]})


@pytest.fixture
def start(tmp_path, path):
    """Starts a server with a token, always at the same URL."""
    ports = ["--port", "0", "--http-port", free_port()]
    return lambda token: serve(tmp_path, path, *ports, env={"BATCHWIRE_TOKEN": token})


def test_a_frozen_server_is_stale_and_then_its_panels_try_again(browser, tmp_path, path):
    with (
        serve(tmp_path, path, *FREE_PORTS) as server,
        visit(browser, server, failures=True) as page,
    ):
        # A failure that is not tried again at each poll.
        page.route("**/status/sample?*", lambda route: route.fulfill(status=504), times=1)
        page.reload()
        expect(panel(page, "t").locator(".sample")).to_contain_text("status 504")
        given_up = []
        page.on("requestfailed", lambda request: given_up.append(request))
        server.process.send_signal(signal.SIGSTOP)
        expect(page.locator("#state")).to_have_text("not answering")
        assert not given_up
        expect(page).to_have_title("stale · not answering · batchwire")
        expect(page.locator("#problem")).to_contain_text("These figures are stale")
        expect(page.locator(".charts")).not_to_have_css("opacity", "1")
        expect(page.locator("img")).to_have_count(0)
        server.process.send_signal(signal.SIGCONT)
        expect(page).to_have_title("batchwire")
        expect(page.locator("#problem")).to_be_hidden()
        expect(page.locator("img")).to_have_count(1)


def test_the_token_is_the_password_and_the_page_follows_restarts(browser, start):
    credentials = {"username": "anyone", "password": TOKEN}
    with browser.new_context(http_credentials=credentials) as context:
        page = context.new_page()
        with start(TOKEN) as server:
            for route in ("/", "/status/now", "/status/sample", "/status/batch", "/metrics"):
                assert get(server, route).status_code == 401
            page.goto(server.url)
            expect(page.locator("img")).to_have_count(1)
        expect(page).to_have_title("stale · unreachable · batchwire")
        page.get_by_label("batch_size").fill("1")
        page.get_by_role("button").click()
        expect(page.locator("#batch")).to_contain_text("cannot be reached")
        with start(TOKEN):
            expect(page.locator("#batch img")).to_have_count(1)
        with start(TOKEN[::-1]):
            expect(page.locator("#state")).to_have_text("token refused")
            expect(page.locator("#problem")).to_contain_text(
                "as the password in the browser's prompt. The user name is ignored"
            )


def test_a_token_in_the_url_stays_out_of_links_and_a_prompt_is_explained(browser, start):
    with browser.new_context() as context:
        page = context.new_page()
        with start(TOKEN) as server:
            page.goto(server.url.replace("//", f"//anyone:{TOKEN}@"))
            expect(page.locator("img")).to_have_count(1)
            page.get_by_label("batch_size").fill("1")
            page.get_by_role("button").click()
            expect(page.get_by_role("link", name="Link to this batch")).to_have_js_property(
                "href", f"{server.url}/#dataset=t&batch_size=1"
            )
        # Nothing answers this browser's prompt, so the poll waits on it.
        with start(TOKEN[::-1]):
            expect(page.locator("#problem")).to_contain_text("the token was refused: type")


def test_an_open_batch_is_read_again_from_a_server_with_other_data(browser, tmp_path):
    arguments = tmp_path / "t.parquet", "--port", "0", "--http-port", free_port()
    with browser.new_context() as context:
        page = context.new_page()
        for word in ("before", "after"):
            save(tmp_path / "t.parquet", {"word": [word]})
            with serve(tmp_path, *arguments) as server:
                if word == "before":
                    page.goto(f"{server.url}/#dataset=t&batch_size=1")
                    expect(panel(page, "t").locator("td")).to_have_text(word)
                expect(page.locator("#batch td:not(.origin)").last).to_have_text(word)


def test_a_dataset_that_the_page_cannot_read_is_marked(browser, tmp_path, path):
    with serve_all(tmp_path, {"t": {"path": path, "mode": "stream"}}) as server:
        path.unlink()
        with visit(browser, server, failures=True) as page:
            expect(panel(page, "t").locator(".badge")).to_have_text(["ready", "1 serving error"])
            expect(page.locator(".ready")).to_have_count(0)
        assert get(server, "/datasets/t/batch?batch_size=1").status_code == 409
        assert get(server, "/datasets/t").json()["serving_errors"] == 2
