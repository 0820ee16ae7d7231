"""The status page, in a real browser."""

import base64
import contextlib
import io
import shutil
import sys
import zipfile

import grpc
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from batchwire import Dataset, Loader
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.channel import SERVICE
from batchwire_service.api.http import thumbnails
from batchwire_service.core.budget import Budget
from support import corpus
from support.processes import ROOT, eventually, succeed
from support.rows import as_is, save
from support.servers import FREE_PORTS, get, serve, serve_all

MARKUP = "<img src=x onerror=alert(1)>&amp;\"'#?%"
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(1)"/>'
TOKEN = "correct-horse-battery-staple"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("there is no chromium on PATH")
    return path


@pytest.fixture(scope="module")
def browser(chromium):
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "bad.parquet").write_text("not parquet")
    hostile = {
        MARKUP: [MARKUP, "</td><script>alert(1)</script>"],
        "file": [SVG, b"\x89PNG\r\n\x1a\n" + SVG],
        "big": [2**63 - 1, None],
    }
    images = save(folder / "images.parquet", {"image": [corpus.png(i) for i in range(9)]})
    datasets = {
        f"x/{MARKUP}": save(folder / "hostile.parquet", hostile),
        "raw": images,
        "decoded": {"path": images, "image": {"resize": [20, 30]}},
        "large": save(folder / "large.arrow", {"blob": [bytes(2**16)] * 1000}),
        "empty": save(folder / "empty.parquet", {"id": np.arange(0)}),
        "bad": folder / "bad.parquet",
    }
    with serve_all(folder, datasets) as server:
        yield server


@contextlib.contextmanager
def visit(browser, server, **options):
    """Afterwards, checks that the page logged no error and asked no other origin."""
    errors, requests = [], []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(server.url)
        expect(page.locator("#state")).to_have_text("ready")
        yield page
    assert not errors
    assert all(each.startswith((f"{server.url}/", "data:")) for each in requests)


def panel(page, name):
    return page.locator("details").filter(has=page.get_by_text(name, exact=True))


def test_datasets_show_their_rows_as_text_and_pictures(browser, site):
    with visit(browser, site) as page:
        hostile = panel(page, f"x/{MARKUP}")
        expect(hostile.locator("th .name")).to_have_text([MARKUP, "file", "big"])
        expect(hostile.locator("td:first-child")).to_have_text(
            [MARKUP, "</td><script>alert(1)</script>"]
        )
        expect(hostile.locator("td:last-child")).to_have_text([str(2**63 - 1), "null"])
        expect(hostile.locator("img, script, svg")).to_have_count(0)
        for name, width in (("raw", 12), ("decoded", 30)):
            pictures = panel(page, name).locator("img")
            expect(pictures).to_have_count(4)
            expect(pictures.last).to_have_js_property("naturalWidth", width)
        expect(panel(page, "decoded").locator("th code")).to_have_text("uint8[3, 20, 30]")
        expect(panel(page, "bad").locator(".error")).to_contain_text("bad.parquet")
        panel(page, "empty").locator("summary").click()
        expect(panel(page, "empty").locator("th code")).to_have_text("int64")


def test_trainers_streams_and_charts_are_live(browser, site):
    report = pb.TrainerReport(
        trainer=pb.Trainer(id="t", host=MARKUP, world_size=1),
        device="cuda:0",
        device_allocated_bytes=20 * 2**30,
        device_total_bytes=80 * 2**30,
        wait_fraction=0.37,
        verdict=MARKUP,
    )
    loader = Loader(Dataset(site.address, "large"), 4, collate_fn=as_is, prefetch_bytes=0)
    with (
        visit(browser, site, color_scheme="dark") as page,
        grpc.insecure_channel(site.address) as channel,
        loader,
    ):
        batches = iter(loader)
        next(batches)
        channel.unary_unary(f"/{SERVICE}/Report")(report.SerializeToString())
        row = page.locator("#trainers tbody", has_text="cuda:0")
        expect(row.locator("td")).to_contain_text([MARKUP, "20 GiB of 80 GiB", "37%", MARKUP])
        expect(page.locator("#trainers")).to_contain_text("large")
        expect(page.locator("#streams")).to_contain_text("large")
        expect(page.locator("#rate-chart polyline")).to_have_count(1)
        expect(page.locator("#memory-chart polyline.first")).to_have_count(1)
    eventually(
        lambda: any(p["rows_per_second"] for p in get(site, "/status/now").json()["history"])
    )


def test_the_token_is_the_password_and_a_lost_server_is_noticed(browser, tmp_path):
    path = save(tmp_path / "t.parquet", {"image": [corpus.png(0)]})
    with serve(tmp_path, path, *FREE_PORTS, env={"BATCHWIRE_TOKEN": TOKEN}) as server:
        for route in ("/", "/status/now", "/status/sample?dataset=t", "/metrics"):
            assert get(server, route).status_code == 401
        credentials = {"username": "anyone", "password": TOKEN}
        with visit(browser, server, http_credentials=credentials) as page:
            expect(page.locator("img")).to_have_count(1)
        with browser.new_context() as context:
            page = context.new_page()
            page.goto(server.url.replace("//", f"//anyone:{TOKEN}@"))
            expect(page.locator("img")).to_have_count(1)
            server.process.kill()
            expect(page.locator("#state")).to_have_text("unreachable")


def test_the_page_forbids_what_it_does_not_need(site):
    policy = get(site, "/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    for route in ("/status/index.html", "/status/..%2Fapp.py", "/status/sample?dataset=none"):
        assert get(site, route).status_code == 404


def picture(column):
    url = thumbnails.of(column, Budget(2**30))
    return url and np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


@pytest.mark.parametrize("shape", [(9, 7), (9, 7, 3), (1, 9, 7), (3, 9, 7), (4, 9, 7)])
def test_a_tensor_becomes_a_png_of_its_pixels(shape):
    pixels = np.random.RandomState(0).randint(256, size=(2, *shape), dtype=np.uint8)
    expected = pixels[1] if shape[0] == 9 else pixels[1].transpose(1, 2, 0).squeeze()
    assert np.array_equal(
        picture(pa.FixedShapeTensorArray.from_numpy_ndarray(pixels)[1:]), expected
    )


def test_files_are_shrunk_with_the_images_extra_and_shown_without_it(monkeypatch):
    photo = pa.array([{"bytes": corpus.png(0, (300, 200)), "path": "a.png"}])
    assert picture(photo).shape == (96, 96, 3)
    assert picture(pa.array([SVG])) is None
    monkeypatch.setitem(sys.modules, "batchwire_service.media.images.decoder", None)
    assert picture(photo).shape == (200, 300, 3)
    assert picture(pa.array([SVG])) is None
    assert picture(pa.array([corpus.png(0, (700, 700))])) is None


def test_the_wheel_holds_the_page(tmp_path):
    succeed(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT)
    folder = "batchwire_service/api/http/page"
    files = {f"{folder}/{file.name}" for file in (ROOT / "service" / folder).iterdir()}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert f"{folder}/index.html" in files <= set(wheel.namelist())
