import contextlib
import functools
import gc
import threading

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, settings

import batchwire
from batchwire_service.cache.store import CacheStore
from batchwire_service.config.loading import dataset_settings
from batchwire_service.ingest.discovery import Recognised, discover
from batchwire_service.ingest.prepare import prepare
from support import corpus, object_store
from support.rows import save
from support.servers import BATCHWIRE, serve_all
from support.store_proxy import StoreProxy

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SIZES = [0, 1, 2, 5, 16, 17, 23, 100, 4096, 4097, 8192, 8193]


def pytest_collection_finish():
    """The frameworks that have been imported need not be searched for garbage again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "BATCHWIRE_TOKEN", "BATCHWIRE_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def numbered_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    datasets = {f"n{n}": save(folder / f"n{n}.parquet", {"id": np.arange(n)}) for n in SIZES}
    rows = np.arange(3200)
    image = pa.FixedSizeListArray.from_arrays(np.repeat(rows.astype(np.int32), 2**14), 2**14)
    datasets["wide"] = save(folder / "wide.arrow", {"id": rows, "image": image})
    return folder, datasets


@pytest.fixture(scope="module")
def server(numbered_files):
    """Serves `n0`, `n1` and so on, whose `id` counts their rows, and 200 MiB as `wide`.

    Each module gets a new process, so that `/memory` shows nothing that another left there.
    """
    with serve_all(*numbered_files) as served:
        yield served


@pytest.fixture(scope="module")
def counting(server):
    return {n: batchwire.Dataset(server.address, f"n{n}") for n in SIZES}


@pytest.fixture(scope="module")
def wide(server):
    return batchwire.Dataset(server.address, "wide")


@pytest.fixture
def prepared(tmp_path):
    """Prepares a dataset in this process, and gives the cached table of one split."""

    def prepared(path, limit=2**40, progress=lambda _: None, split="", **settings):
        options = dataset_settings("data", {"path": str(path), **settings})
        store, stopping = CacheStore(tmp_path / ".cache", limit), threading.Event()
        found = discover(options, stopping)
        Recognised.of(found, options.path)
        return prepare(found, options, store, progress, stopping)[split]

    return prepared


@pytest.fixture(scope="session")
def replicas(tmp_path_factory):
    """Two servers, each with its own copy of the corpus and its own seed for Python's hashes."""
    with contextlib.ExitStack() as stack:
        folders = [tmp_path_factory.mktemp("replica") for _ in range(2)]
        yield [
            stack.enter_context(serve_all(folder, corpus.datasets(folder), command=BATCHWIRE))
            for folder in folders
        ]


@pytest.fixture(scope="session")
def get_dataset(replicas):
    return functools.partial(batchwire.Dataset, replicas[0].address)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    try:
        object_store.installed()
    except object_store.UnavailableError as error:
        pytest.skip(f"There is no S3 server: {error}")
    with object_store.running(tmp_path_factory.mktemp("s3")) as store:
        yield store


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The session's store, with its variables set for this process and those that it starts."""
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture
def s3_proxy(s3, monkeypatch):
    """A proxy through which batchwire reaches `s3`. Uploads go round it."""
    with StoreProxy(s3.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy
