"""The status page, in a real browser."""

import base64
import io
import re
import sys
import zipfile

import grpc
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from playwright.sync_api import expect

from batchwire import BatchwireError, Dataset, Loader
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.channel import SERVICE
from batchwire_proto.column_stats import ColumnStats
from batchwire_service.api import preview
from batchwire_service.api.http import thumbnails
from batchwire_service.core.budget import Budget
from support import corpus
from support.browser import MARKUP, PHONE, chromium, panel, scrolls_sideways, visit
from support.processes import ROOT, eventually, succeed
from support.rows import as_is, save
from support.servers import get, serve_all

SVG = b'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(1)"/>'


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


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
    floats = {
        "single": pa.array([39.1], pa.float32()),
        "half": np.array([39.1], np.float16),
        "double": [39.099998474121094],
        "list": pa.array([[39.1, None, 1e-7]], pa.list_(pa.float32())),
        "long": pa.array([[39.1] * 99], pa.list_(pa.float32())),
        "struct": pa.array([{"x": 39.1}], pa.struct({"x": pa.float32()})),
    }
    datasets = {
        f"x/{MARKUP}": save(folder / "hostile.parquet", hostile),
        "raw": images,
        "decoded": {"path": images, "image": {"resize": [20, 30]}},
        "large": save(folder / "large.arrow", {"blob": [bytes(2**16)] * 1000}),
        "empty": save(folder / "empty.parquet", {"id": np.arange(0)}),
        "bad": folder / "bad.parquet",
        "floats": save(folder / "floats.arrow", floats),
        "long": save(
            folder / "long.arrow",
            {"id": range(4), "text": [f"{MARKUP * 999}{i}" for i in range(4)]},
        ),
        "raising": {
            "path": save(folder / "ids.parquet", {"id": np.arange(2000)}),
            "transform": "user_transforms:faulty",
        },
    }
    with serve_all(folder, datasets) as server:
        yield server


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
        expect(row.locator("td")).to_contain_text([MARKUP, "37%", "20 GiB of 80 GiB", MARKUP])
        expect(page.locator("#trainers")).to_contain_text("large")
        expect(page.locator("#streams")).to_contain_text("large")
        expect(page.locator("#rate-chart polyline")).to_have_count(1)
        expect(page.locator("#memory-chart polyline.first")).to_have_count(1)
    eventually(
        lambda: any(p["rows_per_second"] for p in get(site, "/status/now").json()["history"])
    )


def test_a_trainer_is_whole_on_a_phone(browser, site):
    verdict = (
        "The bottleneck is server, and the trainer waited 91% of the time. "
        "It has had no batch for 12 s: the server is still making the next frame."
    )
    new = pb.TrainerReport(
        trainer=pb.Trainer(id="new", host="node" * 20, world_size=1, process_id=41235),
        rows_per_second=1234567,
        wait_fraction=0.91,
        verdict=verdict,
    )
    old = pb.TrainerReport(trainer=pb.Trainer(id="old", host="older", world_size=1))

    def cell(host, heading):
        return page.locator("#trainers tbody", has_text=host).locator(f'[data-heading="{heading}"]')

    with (
        grpc.insecure_channel(site.address) as channel,
        visit(browser, site, viewport=PHONE) as page,
    ):
        for report in (new, old):
            channel.unary_unary(f"/{SERVICE}/Report")(report.SerializeToString())
        expect(page.get_by_text(verdict)).to_be_visible()
        for heading, text in (("Process", "41235"), ("Rows/s", "1,234,567"), ("Waiting", "91%")):
            expect(cell("nodenode", heading)).to_have_text(text)
            expect(cell("older", heading)).to_have_text("\N{EN DASH}")
        expect(cell("older", "Last heard")).to_have_text(re.compile(r"^[1-9]\d* s ago$"))
        assert not scrolls_sideways(page, "#trainers")
        assert not scrolls_sideways(page, "html")


def test_floats_have_no_more_digits_than_their_type(browser, site):
    with visit(browser, site) as page:
        panel(page, "floats").locator("summary").click()
        expect(panel(page, "floats").locator("td")).to_have_text(
            [
                "39.1",
                "39.1",
                "39.099998474121094",
                "[39.1, null, 1e-07]",
                f"a list of length 99, starting {', '.join(['39.1'] * 8)}",
                '{"x": 39.1}',
            ]
        )
    exact = get(site, "/datasets/floats/batch?batch_size=1").json()["rows"][0]
    assert exact["single"] == float(np.float32(39.1))


def test_a_long_value_can_be_expanded(browser, site):
    with visit(browser, site, f"{site.url}/#dataset=long&batch_size=2&step=1") as page:
        panel(page, "long").locator("summary").click()
        for grid, row in ((page.locator("#batch"), 3), (panel(page, "long"), 1)):
            cell = grid.locator("tbody").nth(1).locator("td:not(.origin)").last
            expect(cell).to_contain_text("bytes of text, starting")
            cell.get_by_role("button", name="Show all").click()
            expect(cell.locator(".whole")).to_have_text(f"{MARKUP * 999}{row}")
            cell.get_by_role("button", name="Show less").click()
            expect(cell.locator(".whole")).to_be_hidden()
    for place in ("row=4", "row=0&column=2"):
        assert get(site, f"/status/sample?dataset=long&{place}").status_code == 400


def test_a_bfloat16_is_shortened_to_digits_that_tell_it_from_all_others():
    field = ColumnStats(bfloat16=True).attach(pa.field("x", pa.uint16()))
    bits = pa.record_batch([np.arange(2**16, dtype=np.uint16)], schema=pa.schema([field]))
    shown = [row["x"] for row in preview.abridged(bits, 256, 2**30, short_floats=True).rows]
    assert (shown[0x3DCD], shown[0xC049], shown[0x7F80]) == (0.1, -3.14, "inf")
    finite = shown[:0x7F80]
    assert finite == sorted(set(finite))


def test_datasets_in_trouble_are_counted_and_not_green(browser, site):
    with visit(browser, site) as page:
        expect(page.locator("#failed")).to_have_text("1 dataset failed")
        expect(page).to_have_title("1 dataset failed · batchwire")
        raising = panel(page, "raising")
        expect(raising.locator(".badge.ready")).to_have_count(1)
        with pytest.raises(BatchwireError):
            Loader(Dataset(site.address, "raising"), 1).batch_at(1001)
        expect(raising.locator(".badge")).to_have_text(["ready", "1 serving error"])
        expect(raising.get_by_text("no such thing")).to_be_visible()
        expect(raising.locator(".ready")).to_have_count(0)
        expect(page.locator("header .ready")).to_have_count(0)
        expect(page.locator("#erring")).to_have_text("1 dataset with serving errors")
        expect(page).to_have_title("1 dataset failed · 1 dataset with serving errors · batchwire")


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
    assert picture(photo).shape == (85, 128, 3)
    banner = np.random.RandomState(0).randint(256, size=(100, 1280, 3), dtype=np.uint8)
    banner[:, :100], banner[:, -100:] = 0, 255
    Image.fromarray(banner).save(file := io.BytesIO(), "PNG")
    whole = picture(pa.array([file.getvalue()]))
    assert (whole.shape, whole[:, 0].max(), whole[:, -1].min()) == ((10, 128, 3), 0, 255)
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


def test_a_shard_says_that_it_shows_its_own_rows_alone(browser, tmp_path):
    for file in range(3):
        save(tmp_path / f"d/{file}.arrow", {"id": range(10)})
    with (
        serve_all(tmp_path, {"d": "d"}, "--shard", "1/3") as server,
        visit(browser, server) as page,
    ):
        expect(page).to_have_title("shard 1/3 · batchwire")
        expect(page.locator("#shard")).to_have_text("shard 1/3")
        expect(panel(page, "d")).to_contain_text("shard 1/3 alone: 1 of 3 files · 10 rows")
        expect(page.locator("#alone")).to_be_visible()
        expect(page.locator("#no-batch")).to_be_visible()
        expect(page.locator("#batch-form")).to_be_hidden()
