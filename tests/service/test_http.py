"""The HTTP routes, against real servers and real loaders."""

import asyncio
import datetime
import json
import math

import grpc
import httpx
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from batchwire import Dataset, Loader
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.channel import SERVICE
from batchwire_proto.order.plan import ORDER_VERSION
from batchwire_service.api import preview
from batchwire_service.api.http.app import make_app
from batchwire_service.config.loading import dataset_settings
from batchwire_service.config.server import Settings
from batchwire_service.serving.state import ServerState
from support import corpus
from support.processes import eventually
from support.rows import as_is, save
from support.servers import get, serve_all

HOSTILE = 'a"} 1\nbatchwire_ready{x="\\n é<b>'


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    datasets = corpus.datasets(folder)
    (folder / "bad.parquet").write_text("not parquet")
    huge = {
        "text": ["é" * 50_000, "short", None],
        "bytes": [b"", b"\xff" * 50_000, None],
        "flags": [[True], None, [False] * 50_000],
        "nested": [{"words": ["w"] * 9000}, {"words": []}, None],
    }
    datasets |= {
        "a/b": datasets["few"],
        "a/b/batch": datasets["plain"],
        "bad": folder / "bad.parquet",
        "huge": save(folder / "huge.parquet", huge),
        "long": save(folder / "long.parquet", {"text": ["x" * 10_000] * 1000}),
        "giant": save(folder / "giant.parquet", {"blob": [bytes(24 * 2**20)]}),
    }
    with serve_all(folder, datasets, "--memory-limit", "64MiB") as server:
        yield server


class Parts:
    """The application in this process, where its state can be set."""

    def __init__(self, folder, paths):
        datasets = {name: dataset_settings("data", {"path": str(p)}) for name, p in paths.items()}
        state = ServerState(Settings(cache_dir=folder / ".cache"), datasets)
        self.catalog, self.trainers, self.app = state.catalog, state.trainers, make_app(state)

    def get(self, route):
        async def ask():
            async with httpx.AsyncClient(transport=httpx.ASGITransport(self.app)) as client:
                return await client.get(f"http://127.0.0.1{route}")

        return asyncio.run(ask())


def batch(server, name, **query):
    return get(server, f"/datasets/{name}/batch", params=query)


def samples(answer, name):
    families = text_string_to_metric_families(answer.text)
    return [s for family in families for s in family.samples if s.name == f"batchwire_{name}"]


def by_dataset(answer, name):
    return {sample.labels["dataset"]: sample.value for sample in samples(answer, name)}


@pytest.mark.parametrize(
    ("name", "selection", "options"),
    [
        ("plain", {}, {}),
        ("plain", {}, {"shuffle": True, "seed": 2**64 - 1, "rank": 1, "world_size": 3}),
        ("plain", {}, {"rank": 2, "world_size": 3}),
        ("plain", {"columns": ["kind", "id"]}, {"drop_last": True}),
        ("plain", {"filters": [("kind", "in", ["ant", "cat"]), ("id", ">", 9)]}, {"shuffle": True}),
        ("coded", {"filters": [[("kind", "=", "bee")], [("id", "<", 3)]]}, {}),
        ("plain", {"split": (0.2, 0.9)}, {"shuffle": True}),
        ("plain", {}, {"shuffle": True, "group_by_length": "input_ids", "group_rows": 32}),
        ("plain", {"split": (0, 0.7)}, {"group_by_length": True, "rank": 1, "world_size": 2}),
        ("packed", {}, {"shuffle": True}),
        ("images", {"augment": True}, {"shuffle": True, "seed": 5}),
        ("noisy", {"augment": True}, {"shuffle": True}),
        ("a/b", {}, {"rank": 8, "world_size": 9}),
    ],
)
def test_a_batch_is_what_a_loader_gets(web, name, selection, options):
    dataset = Dataset(web.address, name, row_ids=True, **selection)
    loader = Loader(dataset, 10, collate_fn=as_is, **options)
    loader.set_epoch(3)
    query = {"batch_size": 10, "epoch": 3, **selection, **options}
    if "filters" in query:
        query["filters"] = json.dumps(query["filters"])
    if "split" in query:
        query["split"] = ",".join(map(str, query["split"]))
    for step, expected in enumerate(loader):
        assert batch(web, name, step=step, **query).json() == {
            "dataset": name,
            "fingerprint": dataset.fingerprint,
            "steps": len(loader),
            "row_ids": expected["row_id"].to_pylist(),
            "repeated": loader.repeated,
            "rows": preview.rows(expected.drop_columns("row_id")),
            "omitted_rows": 0,
            "summarised": [],
            "origins": loader.origins(step, 3).to_pylist(),
            "omitted_origins": [0] * len(expected),
        }
    assert batch(web, name, step=step + 1, **query).status_code == 400


def test_filters_take_tagged_values(web):
    condition = ["day", "<", {"date": datetime.date(2024, 1, 3).isoformat()}]
    for filters in ([condition], [[condition]]):
        answer = batch(web, "plain", batch_size=9, filters=json.dumps(filters))
        assert answer.json()["row_ids"] == [0, 1]


def test_a_name_may_end_in_batch(web):
    assert get(web, "/datasets/a/b/batch").json()["rows"] == corpus.ROWS
    assert batch(web, "a/b", batch_size=1).json()["dataset"] == "a/b"
    assert batch(web, "a/b/batch", batch_size=1).json()["dataset"] == "a/b/batch"


def test_every_id_is_given_and_values_are_bounded(web):
    for limit, shown in ((0, 0), (3, 3), (1024, 53)):
        answer = batch(web, "long", batch_size=1000, limit=limit)
        found = answer.json()
        assert found["row_ids"] == list(range(1000))
        assert (len(found["rows"]), found["omitted_rows"]) == (shown, 1000 - shown)
        assert len(answer.content) < 2**20


def test_huge_values_are_described_and_listed(web):
    found = batch(web, "huge", batch_size=3).json()
    places = [(place["row"], place["column"]) for place in found["summarised"]]
    assert places == [(0, "text"), (0, "nested"), (1, "bytes"), (2, "flags")]
    first, second, third = found["rows"]
    assert first["text"].startswith("100,000 bytes of text, starting: éé")
    assert second["bytes"].startswith("50,000 bytes, starting ff ff")
    assert third["flags"].startswith("a list of length 50,000, starting false")
    assert (first["flags"], second["text"], third["text"]) == ([True], "short", None)


def test_a_row_beyond_the_budget_is_refused_and_nothing_stays_claimed(web):
    def used():
        return get(web, "/memory").json()["budget"]["used_bytes"]

    answer = batch(web, "giant", batch_size=1)
    assert (answer.status_code, "--memory-limit" in answer.text) == (429, True)
    assert batch(web, "giant", batch_size=1, limit=0).json()["row_ids"] == [0]
    # Only small selections remain.
    eventually(lambda: used() < 2**16)


@pytest.mark.parametrize(
    ("name", "query", "status", "words"),
    [
        ("plian", {}, 404, "Did you mean 'plain'"),
        ("bad", {}, 409, "bad.parquet"),
        ("plain", {"step": 10**30}, 400, "has 16 steps"),
        ("plain", {"rank": 1}, 400, "world_size"),
        ("plain", {"columns": "knid"}, 400, "Did you mean 'kind'"),
        ("plain", {"split": "0.9"}, 400, "0,0.9"),
        ("plain", {"split": "nan,1"}, 400, "0,0.9"),
        ("plain", {"filters": "id > 3"}, 400, "malformed"),
        ("plain", {"filters": "[" * 3000}, 400, "malformed"),
        ("plain", {"filters": "[]"}, 400, "filters must be like"),
        ("plain", {"filters": '[["id", "=", "x"]]'}, 400, "does not fit"),
        ("plain", {"filters": '[["id", "<", 0]]'}, 400, "0 steps"),
        ("plain", {"filters": '[["\\ud800", "<", 0]]'}, 400, "surrogates"),
        ("plain", {"filters": '[["kind", "=", "\\ud800"]]'}, 400, "surrogates"),
        ("plain", {"group_by_length": "id"}, 400, "ragged"),
        ("images", {"group_by_length": "true"}, 400, "just one ragged"),
        ("plain", {"batch_size": 65_537}, 422, "65536"),
        ("plain", {"seed": 2**64}, 422, "seed"),
        ("plain", {"shufle": True}, 422, "shufle"),
    ],
)
def test_a_wrong_request_gets_a_clear_answer(web, name, query, status, words):
    answer = batch(web, name, **{"batch_size": 4, **query})
    assert answer.status_code == status
    assert words in answer.text


def test_a_dataset_being_prepared_says_to_come_back(tmp_path):
    answer = Parts(tmp_path, {"t": tmp_path / "t.parquet"}).get("/datasets/t/batch?batch_size=1")
    assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
    assert "being prepared" in answer.json()["detail"]


@settings(max_examples=60)
@given(
    st.lists(st.none() | st.lists(st.none() | st.text(max_size=30), max_size=4), min_size=1),
    st.integers(8, 100),
)
def test_abridging_changes_only_the_values_that_it_lists(values, most):
    column = pa.array([None, *values], pa.list_(pa.string()))[1:]
    whole = pa.record_batch({"a": column, "b": pa.StructArray.from_arrays([column], ["c"])})
    shown, expected = preview.abridged(whole, most, 2**30), preview.rows(whole)
    for row, name in shown.summarised:
        assert isinstance(shown.rows[row][name], str)
        expected[row][name] = shown.rows[row][name]
    assert shown.rows == expected


def test_metrics_count_what_was_sent(web):
    before = get(web, "/metrics")
    assert by_dataset(before, "sent_rows_total")["tokenized"] == 0
    request = pb.ReadRequest(
        selection=pb.Selection(dataset="tokenized"),
        order=pb.Order(version=ORDER_VERSION),
        runs=[pb.Runs(length=corpus.ROWS, count=1)],
    )
    with grpc.insecure_channel(web.address) as channel:
        frames = list(channel.unary_stream(f"/{SERVICE}/Read")(request.SerializeToString()))
    eventually(lambda: by_dataset(get(web, "/metrics"), "open_streams")["tokenized"] == 0)
    after = get(web, "/metrics")
    assert after.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert by_dataset(after, "sent_rows_total")["tokenized"] == corpus.ROWS
    bodies = [pb.Frame.FromString(frame).body for frame in frames]
    assert by_dataset(after, "sent_bytes_total")["tokenized"] == sum(map(len, bodies))
    assert by_dataset(after, "streams_total")["tokenized"] == 1
    assert by_dataset(after, "dataset_rows")["few"] == 7
    assert by_dataset(after, "dataset_skipped_rows")["few"] == 0
    assert "bad" not in by_dataset(after, "dataset_rows") | by_dataset(after, "cache_bytes")
    states = {
        s.labels["dataset"]: s.labels["state"] for s in samples(after, "dataset_state") if s.value
    }
    assert (states["bad"], states["few"]) == ("failed", "ready")
    assert [s.value for s in samples(after, "budget_limit_bytes")] == [64 * 2**20]
    assert [s.value for s in samples(after, "ready")] == [1]


def test_metrics_keep_text_as_text_and_leave_out_unknown_figures(tmp_path):
    parts = Parts(tmp_path, {HOSTILE: tmp_path / "t.parquet"})
    parts.trainers.add(
        pb.TrainerReport(
            trainer=pb.Trainer(id=HOSTILE, host=HOSTILE, rank=2),
            dataset=HOSTILE,
            device=HOSTILE,
            wait_fraction=0.25,
            rows_per_second=math.nan,
        )
    )
    answer = parts.get("/metrics")
    (waiting,) = samples(answer, "trainer_wait_fraction")
    texts = dict.fromkeys(("trainer", "host", "dataset", "device"), HOSTILE)
    assert (waiting.labels, waiting.value) == (texts | {"rank": "2"}, 0.25)
    assert by_dataset(answer, "sent_rows_total") == {HOSTILE: 0}
    assert [(s.labels, s.value) for s in samples(answer, "ready")] == [({}, 0)]
    assert "trainer_rows_per_second" not in answer.text
    assert "trainer_device_total_bytes" not in answer.text


@pytest.mark.parametrize("outcome", ["ready", "failed"])
def test_the_probes_reveal_no_name_or_path(tmp_path, outcome):
    paths = {"secret-a": tmp_path / "secret-missing.parquet"}
    if outcome == "ready":
        paths["secret-b"] = save(tmp_path / "secret.parquet", {"id": np.arange(3)})
    parts = Parts(tmp_path, paths)
    for state, then in (
        ("preparing", lambda: parts.catalog.prepare_all(lambda _: None)),
        (outcome, parts.catalog.stopping.set),
        ("stopping", parts.catalog.close),
    ):
        ready, health = parts.get("/ready"), parts.get("/health")
        assert (ready.json()["status"], ready.is_success) == (state, state == "ready")
        assert health.json() == {"status": "ok"}
        assert "secret" not in ready.text
        assert "/" not in ready.text
        then()


def test_every_answer_has_a_type_in_the_openapi_schema(web):
    paths = get(web, "/openapi.json").json()["paths"]
    datasets = {"/datasets", "/datasets/{name}", "/datasets/{name}/batch"}
    assert set(paths) == {"/", "/health", "/ready", "/memory", "/metrics", *datasets}
    for path, methods in paths.items():
        for response in methods["get"]["responses"].values():
            ((media_type, content),) = response["content"].items()
            schema = content["schema"]
            if media_type == "application/json":
                assert "$ref" in schema.get("items", schema), path
            else:
                assert schema == {"type": "string"}, path
