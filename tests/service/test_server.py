"""The HTTP routes, the wire protocol and `local`."""

import signal
from concurrent.futures import ThreadPoolExecutor

import filelock
import grpc
import psutil
import pyarrow as pa
import pytest

import batchwire_service
from batchwire import BatchwireError, Dataset, Loader
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import frames
from batchwire_service.core import machine
from support.processes import eventually
from support.rows import ids, save
from support.servers import FREE_PORTS, USER_CODE, free_port, get, serve


def test_memory(server, wide):
    batches = iter(Loader(wide, 4, rank=1, world_size=2, prefetch_bytes=0))
    next(batches)
    answer = get(server, "/memory").json()
    process = answer["process"]
    assert process["rss_bytes"] == pytest.approx(
        process["anonymous_bytes"] + process["file_backed_bytes"]
    )
    assert 0 < answer["budget"]["used_bytes"] < answer["budget"]["limit_bytes"]
    assert answer["cache"]["datasets"]["n100"] == 800
    (stream,) = answer["streams"]
    assert (stream["dataset"], stream["rank"], stream["world_size"]) == ("wide", 1, 2)


def test_a_figure_that_cannot_be_read_is_null(tmp_path):
    assert machine.process_memory(tmp_path / "absent").anonymous_bytes is None
    assert machine.cgroup_limit(tmp_path, tmp_path / "absent") is None
    (tmp_path / "own").write_text("0::/pod/container\n")
    (tmp_path / "pod/container").mkdir(parents=True)
    (tmp_path / "pod/container/memory.max").write_text("max\n")
    (tmp_path / "pod/memory.max").write_text("4096\n")
    assert machine.cgroup_limit(tmp_path, tmp_path / "own") == 4096


def test_datasets(server, counting):
    (listed,) = [info for info in get(server, "/datasets").json() if info["name"] == "n5"]
    assert listed == get(server, "/datasets/n5").json()
    assert (listed["state"], listed["rows"]) == ("ready", 5)
    assert listed["fingerprint"] == counting[5].fingerprint
    assert listed["columns"] == [{"name": "id", "type": "int64"}]
    assert get(server, "/datasets/nope").status_code == 404


def test_while_preparing_health_answers_and_trainers_wait(tmp_path, caplog):
    path = save(tmp_path / "t.parquet", {"id": [1, 2]})
    with serve(tmp_path, path, *FREE_PORTS):
        (entry,) = tmp_path.glob(".cache/*.entry")
    # As if another server that shares the cache were building the entry.
    lock = filelock.FileLock(entry.with_suffix(".lock"))
    lock.acquire()
    with serve(tmp_path, path, *FREE_PORTS, ready=False) as server, ThreadPoolExecutor() as pool:
        assert get(server, "/health").status_code == 200
        answer = get(server, "/ready")
        assert (answer.status_code, answer.json()["status"]) == (503, "preparing")
        assert get(server, "/memory").json()["cache"]["datasets"] == {"t": None}
        waiting = pool.submit(Dataset, server.address)
        eventually(lambda: "still preparing 't'" in caplog.text)
        lock.release()
        assert len(waiting.result()) == 2
        assert get(server, "/ready").status_code == 200


def test_one_bad_dataset_does_not_stop_the_others(tmp_path):
    (tmp_path / "bad.parquet").write_text("not parquet")
    good = save(tmp_path / "good.parquet", {"id": [1]})
    with serve(tmp_path, "bad.parquet", good, *FREE_PORTS) as server:
        assert get(server, "/ready").status_code == 200
        assert "bad.parquet" in get(server, "/datasets/bad").json()["error"]
        assert len(Dataset(server.address, "good")) == 1
        with pytest.raises(BatchwireError, match=r"Cannot read .*bad.parquet"):
            Dataset(server.address, "bad")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_server_cleanly(tmp_path, number):
    with serve(tmp_path, save(tmp_path / "t.parquet", {"id": [1]}), *FREE_PORTS) as server:
        server.process.send_signal(number)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("wida", {}, "no dataset 'wida'. Did you mean 'wide'"),
        (None, {}, "several datasets"),
        ("wide", {"columns": ["imag"]}, "no column 'imag'. Did you mean 'image'"),
        ("wide", {"columns": ["id", "id"]}, "'id' 2 times"),
        ("wide", {"columns": []}, "columns is empty"),
        ("wide", {"timeout": 0}, "timeout"),
        pytest.param("é" * 20_000, {}, "no dataset 'ééé", id="long"),
    ],
)
def test_a_wrong_selection_is_named(server, name, options, message):
    with pytest.raises(BatchwireError, match=message):
        Dataset(server.address, name, **options)


def test_a_wrong_address_is_named(server):
    for address in (f"127.0.0.1:{free_port()}", server.url.removeprefix("http://")):
        with pytest.raises(BatchwireError, match=f"Cannot reach a batchwire server at {address}"):
            Dataset(address, timeout=0.3)
    with pytest.raises(BatchwireError, match="address must be like"):
        Dataset(server.url)


def read_with_plain_protobuf(server, name, *runs, version=1):
    request = pb.ReadRequest(
        selection=pb.Selection(dataset=name), order=pb.Order(version=version), runs=runs
    )
    with grpc.insecure_channel(server.address) as channel:
        read = channel.unary_stream(
            "/batchwire.v1.Batchwire/Read", pb.ReadRequest.SerializeToString, pb.Frame.FromString
        )
        return list(read(request))


@pytest.mark.parametrize("length", [1, 3, 200])
def test_any_protobuf_client_gets_frames_of_one_to_two_mebibytes(server, wide, length):
    runs = pb.Runs(start=7, length=length, stride=2 * length, count=600 // length)
    received = read_with_plain_protobuf(server, "wide", runs)
    assert all(
        0.7 < len(frame.body) / 2**20 < (2 if length == 200 else 1.1) for frame in received[:-1]
    )
    batches = [
        pa.ipc.read_record_batch(pa.py_buffer(frame.body), wide.schema) for frame in received
    ]
    assert [len(batch) for batch in batches] == [frame.rows for frame in received]
    expected = [7 + 2 * length * i + j for i in range(600 // length) for j in range(length)]
    assert pa.concat_batches(batches)["id"].to_pylist() == expected


@pytest.mark.parametrize(
    ("runs", "version"),
    [
        (pb.Runs(start=3, length=3, count=1), 1),
        (pb.Runs(count=1), 1),
        (pb.Runs(length=1, count=1), 99),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(server, runs, version):
    with pytest.raises(grpc.RpcError) as caught:
        read_with_plain_protobuf(server, "n5", runs, version=version)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_frame_from_any_protobuf_writer_decodes():
    frame = frames.decode(pb.Frame(rows=3, body=b"x" * 100).SerializeToString())
    assert (frame.rows, frame.remaining_bytes, bytes(frame.body)) == (3, 0, b"x" * 100)


def test_a_row_beyond_the_memory_limit_is_refused(tmp_path):
    path = save(tmp_path / "t.arrow", {"blob": [b"x", bytes(2**24)]})
    with batchwire_service.local(path, memory_limit="16MiB") as server:
        batches = iter(Loader(Dataset(server.address), 1))
        assert next(batches) == {"blob": [b"x"]}
        with pytest.raises(BatchwireError, match=r"Row 1 of 't'.*--memory-limit"):
            next(batches)


def test_local_takes_settings_imports_as_its_parent_and_stops_its_process(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(USER_CODE)
    path = save(tmp_path / "t.parquet", {"id": ["b", "a"], "other": [1, 2]})
    settings = {"columns": ["id"], "encode": "id", "transform": "user_transforms:pid"}
    with batchwire_service.local(path, cache_dir=tmp_path / "c", **settings) as server:
        loader = Loader(Dataset(server.address, "t"), 2)
        assert (ids(loader), ids(loader, "pid")) == ([1, 0], [server.pid] * 2)
    assert not psutil.pid_exists(server.pid)
    assert list(tmp_path.glob("c/*.entry"))


@pytest.mark.parametrize(
    ("settings", "message"), [({}, "absent.parquet does not exist"), ({"colums": []}, "'columns'")]
)
def test_local_raises_what_went_wrong(tmp_path, settings, message):
    with (
        pytest.raises(BatchwireError, match=message),
        batchwire_service.local(tmp_path / "absent.parquet", **settings),
    ):
        pass
