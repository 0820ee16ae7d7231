"""The status page's form for the batch at a step."""

import numpy as np
import pytest
from playwright.sync_api import expect

from batchwire import Dataset, Loader
from batchwire_service.api.http import batch
from support import corpus
from support.browser import MARKUP, PHONE, chromium, scrolls_sideways, visit
from support.rows import as_is, save
from support.servers import get, serve_all

NAME = f"x/{MARKUP}"
CLASSES = sorted(["ant", "bee", MARKUP])


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    rows = range(200)
    columns = {
        "id": rows,
        "a, b": [CLASSES[row % 3] for row in rows],
        "image": list(map(corpus.png, rows)),
    }
    ids = save(folder / "ids.parquet", {"id": np.arange(2000)})
    noise = [corpus.png(0, (100, 100))] * 200
    documents = save(folder / "documents/<b>&amp;.parquet", {"input_ids": [[1]] * 72}).parent
    datasets = {
        "raising": {"path": ids, "transform": "user_transforms:faulty"},
        NAME: {"path": save(folder / "animals.parquet", columns), "encode": ["a, b"]},
        "wide": save(folder / "wide.arrow", {f"c{i}": np.arange(30) for i in range(203)}),
        "packed": {"path": documents, "pack": {"length": 140, "end_token": 0}},
        "noise": save(folder / "noise.parquet", {"image": noise}),
    }
    with serve_all(folder, datasets) as server:
        yield server


def field(page, name):
    return page.locator(f"form [name={name}]")


def submit(page, **arguments):
    for name, value in arguments.items():
        field(page, name).fill(str(value))
    page.get_by_role("button", name="Show the batch").click()


def test_the_form_and_its_link_show_what_a_loader_gets(browser, site):
    seed = 2**64 - 1
    dataset = Dataset(site.address, NAME, filters=[("id", ">=", 50)], row_ids=True)
    with Loader(
        dataset, 20, shuffle=True, seed=seed, rank=1, world_size=2, collate_fn=as_is
    ) as loader:
        expected = list(loader)[2].to_pydict()
    codes = [f"{code} ({CLASSES[code]})" for code in expected["a, b"]]

    def check(page):
        shown = page.locator("#batch")
        expect(shown.locator("td:first-child")).to_have_text(list(map(str, expected["row_id"][:5])))
        expect(shown.locator("td:nth-child(2)")).to_have_text(codes[:5])
        expect(shown.locator("td:nth-child(3) img").last).to_have_js_property("naturalWidth", 12)
        origins = [f"animals.parquet, row {row}" for row in expected["id"][:5]]
        expect(shown.locator("td.origin")).to_have_text(origins)
        expect(shown).to_contain_text("Showing 5 of 20 rows: 15 omitted. Raise limit")
        expect(shown).not_to_contain_text("no effect")
        expect(shown.locator(".ids")).to_have_text(", ".join(map(str, expected["row_id"])))

    with visit(browser, site) as page:
        offered = page.locator("form [name]").evaluate_all("all => all.map((each) => each.name)")
        assert sorted(offered) == sorted(["dataset", *batch.Query.model_fields])
        field(page, "dataset").select_option(NAME)
        field(page, "shuffle").check()
        page.get_by_text("More arguments").click()
        rare = {"filters": '[["id", ">=", 50]]', "columns": "a, b\nimage", "limit": 5}
        submit(page, batch_size=20, step=2, seed=seed, rank=1, world_size=2, **rare)
        check(page)
        link = page.get_by_role("link", name="Link to this batch").get_attribute("href")
        as_json = page.locator("#batch").get_by_role("link", name="JSON").get_attribute("href")
        assert get(site, as_json.removeprefix(site.url)).json()["row_ids"] == expected["row_id"]
        submit(page, step=0)
        expect(page.locator("#batch")).to_contain_text("Step 0 of")
        page.go_back()
        check(page)
    with visit(browser, site, link, viewport=PHONE) as page:
        check(page)
        expect(field(page, "dataset")).to_have_value(NAME)
        expect(field(page, "shuffle")).to_be_checked()
        for name, value in rare.items():
            expect(field(page, name)).to_have_value(str(value))
        assert not scrolls_sideways(page, "html")


def test_a_packed_row_shows_its_documents_with_their_file_names_as_text(browser, site):
    lines = [f"<b>&amp;.parquet, row {row}" for row in range(72)]
    with visit(browser, site, f"{site.url}/#dataset=packed&batch_size=2") as page:
        many, few = page.locator("td.origin").first, page.locator("td.origin").last
        expect(few.locator(".value")).to_have_text(lines[70:])
        expect(many.locator(".value:visible")).to_have_text(lines[:3])
        many.get_by_text("67 more documents").click()
        expect(many.locator(".value:visible")).to_have_text(lines[:64])
        expect(many).to_contain_text("And 6 more, which Loader.origins gives.")


def test_errors_and_omissions_are_told_in_words(browser, site):
    cases = {
        "dataset=wide&batch_size=4&step=99": "There is no step 99",
        "dataset=wide&batch_size=x": "batch_size: Input should be a valid integer",
        "dataset=wide&batch_size=4&shufle=true": "shufle: Extra inputs are not permitted",
        "dataset=wide&batch_size=4&columns=<i>": "has no column '<i>'",
        "dataset=wied&batch_size=4": "Did you mean 'wide'",
        "dataset=raising&batch_size=1&step=1001": "no such thing",
        "dataset=wide&batch_size=30&limit=30": "20 of 30 rows: 10 omitted. Name fewer columns",
        "dataset=wide&batch_size=4&limit=0": "Showing 0 of 4 rows",
        "dataset=wide&batch_size=1": "And 3 more columns.",
        "dataset=wide&batch_size=1&rank=3&world_size=4&step=7": "this rank repeats a row",
        "dataset=wide&batch_size=1&seed=7": "Without shuffle, the seed has no effect",
        "dataset=wide&batch_size=1&group_rows=7": "group_rows has no effect",
        "dataset=noise&batch_size=200&limit=200": "There was no room for",
    }
    with visit(browser, site, failures=True) as page:
        for fragment, words in cases.items():
            page.goto(f"{site.url}/#{fragment}")
            expect(page.locator("#batch")).to_contain_text(words)
