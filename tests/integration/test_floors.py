"""The client and the server, each on the oldest dependencies that its `pyproject.toml` allows."""

import ssl
import sys
from decimal import Decimal

import grpc
import numpy as np
import pyarrow as pa
import pytest
import soundfile
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from packaging.version import Version

from batchwire import Arrays, Dataset, Loader
from support.environments import CLIENT, PINS, Environment, floors
from support.processes import ROOT, run, succeed
from support.releases import RELEASES, Code, comparable
from support.rows import save
from support.servers import get, serve_all

pytestmark = pytest.mark.timeout(600)

# Those of the container image.
EXTRAS = "audio", "images", "text"

# What needs neither torch nor the server's modules, and is most likely to depend on a version.
CLIENT_TESTS = """
    client/test_collate_seeds.py client/test_connections.py client/test_loader.py
    client/test_mixture.py service/test_access.py
    integration/test_values.py::test_cutting_lists_of_deeply_nested_fixed_size_lists
    integration/test_values.py::test_a_batch_over_many_frames_and_a_row_in_pieces
    integration/test_values.py::test_dense_frames_that_are_made_from_earlier_ones
    integration/test_values.py::test_many_narrow_columns_in_any_selection
    client/test_transports.py::test_batches_are_the_same[None-large]
    client/test_transports.py::test_batches_are_the_same[lz4-plain]
    client/test_transports.py::test_a_trainer_that_waits_holds_the_server_back_and_a_break_ends_the_read
    client/test_transports.py::test_an_error_comes_with_its_own_words
    integration/test_replicas.py::test_it_reads_from_all_and_routes_round_a_frozen_one
    integration/test_replicas.py::test_a_full_replica_is_passed_over
    integration/test_replicas.py::test_sigterm_turns_ready_off_and_hands_streams_over
    integration/test_replicas.py::test_with_no_other_replica_it_goes_on_or_gives_up[silence-grpc]
    integration/test_shard_order.py::test_draws_and_grouping_are_those_of_one_server
""".split()  # noqa: SIM905
CLIENT_TESTS += [f"integration/test_values.py::test_a_random_table[{seed}]" for seed in range(30)]
# Words from the names of tests that are slow, and then of those that name a device.
LEFT_OUT = "server_interleaves or resume_at_every_stop or any_resume or bench or device"
TEST_TOOLS = "pytest pytest-timeout hypothesis httpx trustme filelock platformdirs pillow psutil"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    return Environment.at_floors(tmp_path_factory.mktemp("client"), CLIENT, "bfloat16")


@pytest.fixture(scope="module")
def old_server(tmp_path_factory):
    return Environment.at_floors(tmp_path_factory.mktemp("server"), ROOT, *EXTRAS)


def test_the_floors_themselves_are_installed(client, old_server):
    """A floor that another package rules out would go untested. A patch release may stand in."""
    own = floors(CLIENT, "bfloat16")
    for environment, declared in (client, own), (old_server, floors(ROOT, *EXTRAS)):
        installed = environment.versions()
        for name, floor in declared.items():
            parts = floor.split(".") if "." in floor else [floor, "0"]
            assert installed[name].split(".")[: len(parts)] == parts, name
    assert client.versions().keys() == {"batchwire-client", *own}
    assert "ml-dtypes" not in floors(CLIENT)


def test_the_whole_project_asks_for_all_that_the_client_needs():
    whole = floors(ROOT, "torch")
    for name, floor in floors(CLIENT, "torch", "bfloat16").items():
        assert Version(whole[name]) >= Version(floor), name


def test_the_manual_gives_the_floors():
    page, whole = (ROOT / "docs/install.md").read_text(), floors(ROOT, "torch")
    for name, floor in floors(CLIENT, "torch", "bfloat16").items():
        assert f"| {name} | {floor} | {whole[name]} |" in page


def test_the_clients_tests_pass(client, tmp_path):
    tested = Environment.empty(tmp_path / "venv")
    tested.uv("install", *PINS, *TEST_TOOLS.split())
    version = client.versions()["grpcio"]
    probes = [f"grpcio-{name}=={version}" for name in ("health-checking", "reflection")]
    tested.uv("install", "--no-deps", "tokenizers<1", *probes)
    # The tests need a newer psutil than the client does. Nothing else may hide a floor.
    assert tested.versions().keys() & floors(CLIENT).keys() == {"psutil"}
    (tested.site / "floors.pth").write_text(str(client.site))
    succeed(
        *(tested.python, "-m", "pytest", "--basetemp", tmp_path / "tests", "--tb=short"),
        *("-p", "no:cacheprovider", "-p", "support.without_torch"),
        *("-o", "pythonpath=tests service", "-k", f"not ({LEFT_OUT})"),
        *(f"tests/{name}" for name in CLIENT_TESTS),
        env={"BATCHWIRE_TEST_SERVER_PYTHON": sys.executable},
        cwd=ROOT,
        timeout=550,
    )


TYPES = {
    "flag": pa.array([0, 1, 2], pa.int8()).cast(pa.bool8()),
    "flags": pa.ListArray.from_arrays(
        [0, 1, 1, 3], pa.array([1, 0, 5], pa.int8()).cast(pa.bool8())
    ),
    "uuid": pa.array([bytes(16), None, b"u" * 16], pa.uuid()),
    "json": pa.array(["{}", "[1]", None], pa.json_()),
    "half": np.array([1.5, 2, 65504], np.float16),
    "unsigned": pa.array([2**64 - 1, 0, None], pa.uint64()),
    "cube": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(24).reshape(3, 2, 4)),
    "view": pa.array(["a", "a long string outside the view", None], pa.string_view()),
    "list_view": pa.ListViewArray.from_arrays([1, 0, 0], [2, 1, 0], [7, 8, 9]),
    "coded": pa.array([30, 10, 30]).dictionary_encode(),
    "runs": pa.RunEndEncodedArray.from_arrays([3], [7]),
    "box": [{"x": 1, "name": "a"}, None, {"x": None, "name": "c"}],
    "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
    "time": pa.array([1500, -1, None], pa.timestamp("ns", "UTC")),
    "price": pa.array([Decimal("0.10"), Decimal("-7.25"), None], pa.decimal256(6, 2)),
}


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("types")
    narrow = {"id": [1], "cents": pa.array([Decimal("0.10")], pa.decimal32(6, 2))}
    tables = {"types": TYPES, "narrow": narrow}
    files = {name: save(folder / f"{name}.arrow", table) for name, table in tables.items()}
    with serve_all(folder, files) as server:
        yield server


def test_casts_types_seeds_and_mixtures_are_as_on_the_newest(client, typed):
    script = "-W", "error", ROOT / "tests/support/conversions.py", typed.address
    old, new = (succeed(python, *script).splitlines() for python in (client.python, sys.executable))
    assert len(new) > 1000
    assert [pair for pair in zip(old, new, strict=True) if pair[0] != pair[1]] == []


def test_a_type_that_is_too_new_for_pyarrow_is_refused_with_the_remedy(client, typed):
    script = f"""
from batchwire import Dataset
print(len(Dataset({typed.address!r}, "narrow", columns=["id"])))
Dataset({typed.address!r}, "narrow")
"""
    done = run(client.python, "-c", script)
    assert done.stdout == "1\n"
    assert "Upgrade pyarrow in the trainer" in done.stderr.splitlines()[-1]


def test_the_oldest_of_both_give_a_releases_batches(client, old_server, tmp_path):
    """It has images, text, CSV, streaming, workers and every kind of order."""
    record = RELEASES / "51425d5" / "record.json"
    with Code(ROOT).serve("51425d5", tmp_path, command=old_server.batchwire) as [server]:
        found = succeed(client.python, record.with_name("trainer.py"), server.address, record)
        assert comparable(found) == comparable(record.read_text())


def test_the_oldest_server_answers_on_every_port(old_server, tmp_path):
    authority, ca, pair = trustme.CA(), tmp_path / "ca", tmp_path / "pair"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pair)
    (tmp_path / "clips").mkdir()
    soundfile.write(tmp_path / "clips/a.flac", np.full(800, 0.5), 8000)
    datasets = {"clips": {"path": "clips", "audio": {"sample_rate": 16000}}}
    secure = "--tls-cert", pair, "--tls-key", pair
    options = {"command": old_server.batchwire, "env": {"BATCHWIRE_TOKEN": "t"}}
    with serve_all(tmp_path, datasets, *secure, **options) as server:
        dataset = Dataset(server.address, tls=ca, token="t", transport="grpc")
        assert Loader(dataset, 1, collate_fn=Arrays()).batch_at(0)["audio"].shape[-1] == 1600
        trust = ssl.create_default_context(cafile=ca)
        batch = "/datasets/clips/batch?batch_size=1"
        for route in "/", "/ready", "/memory", "/metrics", "/openapi.json", "/datasets", batch:
            assert get(server, route, verify=trust, auth=("", "t")).status_code == 200, route
        assert get(server, "/memory", verify=trust).status_code == 401
        credentials = grpc.ssl_channel_credentials(ca.read_bytes())
        with grpc.secure_channel(server.address, credentials) as channel:
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
        inspect = *old_server.batchwire, "inspect", server.address, "--tls-ca", ca
        assert "clips: 1 row" in succeed(*inspect, env=options["env"])
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "Warning" not in server.log
    assert "--memory-limit" in succeed(*old_server.batchwire, "serve", "--help")
