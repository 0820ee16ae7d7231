import contextlib
import functools
import gc
import os
import threading
from pathlib import Path

import filelock
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, settings

import batchwire
from support import corpus, object_store
from support.processes import ROOT
from support.rows import remove_large_files, save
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

# These start first, in this order, so that a run does not end with one worker and a long file. The
# first four run beside mypy, and mind a busy machine least.
LONGEST_FILES = """
    integration/test_frameworks integration/test_install integration/test_releases
    integration/test_floors
    integration/test_post_training integration/test_vision_example
    client/test_budget integration/test_replicas integration/test_recipes integration/test_faults
    integration/test_manual integration/test_combined_order service/test_workers
    service/test_stream_cache service/test_storage service/test_budget integration/test_values
    readers/test_json service/test_chat_templates integration/test_growing_data service/test_parts
    client/test_frameworks_copies client/test_lifetime service/test_cli
    service/test_status_page_outages service/test_status_page service/test_status_page_batch
""".split()  # noqa: SIM905


@contextlib.contextmanager
def one_worker_first(config):
    """The first import of a module compiles it, which xdist's workers would all do at once."""
    if hasattr(config, "workerinput"):
        begun = Path(config.option.basetemp).parent / "collecting"
        with filelock.FileLock(begun.with_suffix(".lock")):
            if not begun.exists():
                begun.touch()
                yield
                return
    yield


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """The frameworks that it imports need not be searched for garbage, then or later."""
    gc.disable()
    try:
        with one_worker_first(session.config):
            return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {ROOT / f"tests/{name}.py": place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    launchers = "SLURM_", "OMPI_", "MV2_", "PMI_", "PMIX_", "PALS_", "MPI_LOCAL"
    ranks = "RANK", "WORLD_SIZE", "LOCAL_RANK", "NODE_RANK"
    inherited = [name for name in os.environ if name.startswith(launchers)]
    for name in (*inherited, *ranks, "BATCHWIRE_TOKEN", "BATCHWIRE_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def tmp_path(tmp_path):
    """The tests write tens of gigabytes in all. Logs and other small files stay."""
    yield tmp_path
    remove_large_files(tmp_path)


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
    # The client's tests also run where the server cannot be imported.
    from batchwire_service.cache.store import CacheStore
    from batchwire_service.config.loading import dataset_settings
    from batchwire_service.ingest.discovery import Recognised, discover
    from batchwire_service.ingest.prepare import Preparer

    def prepared(path, limit=2**40, progress=lambda _: None, split="", **settings):
        options = dataset_settings("data", {"path": str(path), **settings})
        store, found = CacheStore(tmp_path / ".cache", limit), discover(options, threading.Event())
        Recognised.of(found, options.path)
        return Preparer(found, options, store).prepare(progress).splits[split].rows()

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
    # The store has this machine's clock, so a new object need only wait for its second to end.
    monkeypatch.setattr("batchwire_service.storage.objects._SKEW_SECONDS", 0.05)
    return s3_server


@pytest.fixture
def s3_proxy(s3, monkeypatch):
    """A proxy through which batchwire reaches `s3`. Uploads go round it."""
    with StoreProxy(s3.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy
