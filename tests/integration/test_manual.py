"""The README and the docs: examples run, links lead somewhere and quoted messages are real."""

import ast
import gzip
import json
import re
import shlex
import shutil
import sys

import numpy as np
import pytest

from batchwire import Dataset, Loader
from batchwire_service.config import loading
from support.manual import blocks
from support.processes import ROOT, succeed
from support.rows import save
from support.servers import FREE_PORTS, serve

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
ROWS = range(2048)
TRAIN = {
    "x": np.linspace(0, 1, len(ROWS)),
    "label": [row % 10 for row in ROWS],
    "year": [2018 + row % 5 for row in ROWS],
    "species": [["Adelie", "Gentoo", "Chinstrap"][row % 3] for row in ROWS],
    "input_ids": [[1, 2, 3, 4][: 2 + row % 3] for row in ROWS],
}


def path_of(page):
    return page.relative_to(ROOT).as_posix()


def with_blocks(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=path_of)


def commands(program):
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    # Other tests cover what needs a store, a token or a network.
    return [
        shlex.split(line.removesuffix("&"))
        for line in text.splitlines()
        if line.startswith(program) and not re.search(r"s3://|0\.0\.0\.0|TOKEN", line)
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for name in ("train", "points", "data/train", "data/test", "data/val/0"):
        save(folder / f"{name}.parquet", TRAIN)
    for name in ("shards/part-0", "corpus/0", "corpus/1", "corpus/2"):
        save(folder / f"{name}.arrow", TRAIN)
    (folder / "reviews.jsonl").write_text('{"id": 1}\n')
    (folder / "corpus.txt.gz").write_bytes(gzip.compress(b"one\ntwo\n"))
    return folder


@pytest.fixture(scope="module")
def servers(folder):
    arguments = "train.parquet", *FREE_PORTS
    with serve(folder, *arguments) as first, serve(folder, *arguments) as second:
        yield first, second


@pytest.mark.timeout(600)
def test_python_examples_run(folder, servers):
    """In one process, which imports torch once. A traceback names the page."""
    # test_recipes.py runs the recipes, each on data of its own.
    pages = [page for page in PAGES if blocks(page, "python") and page.name != "recipes.md"]
    assert pages
    addresses = [server.address for server in servers]
    script, offline = ROOT / "tests/support/manual.py", {"HF_HUB_OFFLINE": "1"}
    succeed(sys.executable, script, *addresses, *pages, cwd=folder, env=offline, timeout=500)


@with_blocks("toml")
def test_config_examples_are_valid(page, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for block in blocks(page, "toml"):
        (tmp_path / "batchwire.toml").write_text(block)
        assert loading.load([], tmp_path / "batchwire.toml", {})[1]


@pytest.mark.parametrize("command", commands("batchwire serve"), ids=" ".join)
def test_serve_examples_serve(command, folder):
    # Any connection on the machine may have been given the port that an example names.
    with serve(folder, *command[2:], *FREE_PORTS, "--socket-port", "0") as server:
        assert "ERROR" not in server.log


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize("command", commands("curl"), ids=lambda command: command[2])
def test_curl_examples_are_answered(command, tmp_path):
    path = save(tmp_path / "train.parquet", {"label": np.zeros(2_200_000, np.int8)})
    with serve(tmp_path, path, *FREE_PORTS) as server:
        words = [word.replace("http://127.0.0.1:8000", server.url) for word in command]
        assert json.loads(succeed(*words, "--fail", "--noproxy", "*"))["row_ids"]


def test_the_transform_example_is_served(tmp_path):
    page = ROOT / "docs/data/python.md"
    for name, language in ("noise.py", "python"), ("batchwire.toml", "toml"):
        [example] = (block for block in blocks(page, language) if "add_noise" in block)
        (tmp_path / name).write_text(example)
    save(tmp_path / "train.parquet", {"x": np.zeros(8)})
    with serve(tmp_path, *FREE_PORTS) as server:
        plain, noisy = (Loader(Dataset(server.address, augment=on), 8) for on in (False, True))
        assert not plain.batch_at(0)["x"].any()
        assert noisy.batch_at(0)["x"].all()


@pytest.mark.parametrize("page", PAGES, ids=path_of)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_readme_lists_every_page():
    table = PAGES[0].read_text().partition("\n## Documentation\n")[2]
    assert PAGES[1:]
    assert [path for path in map(path_of, PAGES[1:]) if f"]({path})" not in table] == []


def test_troubleshooting_quotes_real_messages():
    parts = "client", "proto", "service"
    sources = [file for part in parts for file in (ROOT / part).rglob("*.py")]
    nodes = (node for file in sources for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    page = ROOT / "docs/operating/monitoring.md"
    quotes = re.findall(r"^### `(.+)`$", page.read_text(), re.M)
    assert quotes
    assert [quote for quote in quotes if quote not in texts] == []


def test_the_architecture_page_names_real_files_and_every_folder():
    text = (ROOT / "docs/reference/architecture.md").read_text()
    packages = [ROOT / "service/batchwire_service", ROOT / "client/batchwire"]
    roots = [ROOT, ROOT / "proto/batchwire_proto", *packages]
    names = re.findall(r"`([\w/]+\.py)`", text)
    assert [name for name in names if not any((root / name).exists() for root in roots)] == []
    folders = [file.parent.name for package in packages for file in package.glob("*/__init__.py")]
    assert [folder for folder in folders if f"| `{folder}/` |" not in text] == []
