"""The commands, the log and the routes say which part of a sharded dataset they see."""

import json

import pytest

from batchwire import BatchwireError, Dataset, Loader
from support.rows import as_is, save
from support.servers import cli_output, free_port, get, run_cli
from support.shards import addresses, configure, save_files, serve_shards

MIDDLE = {"shard": 1, "shards": 3, "files": 2, "all_files": 6}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Three shards, and then one that has everything. Only one of three has a file of `d/test`."""
    folder = tmp_path_factory.mktemp("shards")
    for file, split in enumerate(["train"] * 6 + ["test"]):
        rows = {"id": range(10 * file, 10 * file + 10), "kind": [f"k{file}"] * 10}
        save(folder / f"d/{split}/{file}.arrow", rows)
    configure(folder, {"d": {"path": "d", "encode": ["kind"]}})
    with serve_shards(folder, ["0/3", "1/3", "2/3", "0/1"]) as running:
        yield running


def inspected(*given, **options):
    shown = json.loads(cli_output("inspect", ",".join(given), "--json", **options))
    return {report["name"]: report for report in shown["datasets"]}


def test_inspect_sees_the_whole_dataset_on_all_shards(servers):
    three = addresses(servers[:3])
    report = inspected(*three)["d/train"]
    assert report["part"] == {"shard": None, "shards": 3, "files": 6, "all_files": 6}
    assert (report["rows"], len(report["classes"]["kind"])) == (60, 7)
    assert report["fingerprint"] == Dataset(three, "d/train").fingerprint
    assert "Read from all 1 shard: 6 files." in cli_output("inspect", servers[3].address)


def test_inspect_sees_one_shard_alone_even_where_it_has_no_files(servers):
    reports = inspected(servers[1].address.replace("127.0.0.1", "localhost"))
    assert reports["d/train"]["part"] == MIDDLE
    assert (reports["d/train"]["rows"], reports["d/train"]["first_rows"][0]["id"]) == (20, 20)
    shown = cli_output("inspect", servers[2].address)
    assert "Read from shard 2/3 alone: 2 of 6 files." in shown
    assert "Read from shard 2/3 alone: 0 of 1 file." in shown


def test_inspect_of_a_path_on_a_shards_machine_says_that_it_sees_a_part(servers, tmp_path):
    env = {"BATCHWIRE_SHARD": "1/3", "BATCHWIRE_CACHE_DIR": str(tmp_path)}
    (report,) = inspected(str(servers[0].log_path.parent / "d/train"), env=env).values()
    assert (report["part"], report["rows"]) == (MIDDLE, 20)


def test_bench_says_what_it_read(servers):
    options = "d/train", "--seconds", 0
    assert json.loads(cli_output("bench", servers[1].address, *options, "--json"))["part"] == MIDDLE
    shown = cli_output("bench", ",".join(addresses(servers[:3])), *options)
    assert "Read from all 3 shards: 6 files." in shown


def test_missing_shards_are_named(servers):
    some = run_cli("inspect", ",".join(addresses(servers[:2])), "--timeout", 600)
    assert some.returncode == 1
    assert f"missing at {servers[0].address}, {servers[1].address}: 2/3." in some.stderr
    # One that is down must not leave the other to be taken for what was asked for.
    given = f"{servers[0].address},127.0.0.1:{free_port()}"
    down = run_cli("bench", given, "d/train", "--timeout", 1)
    assert down.returncode == 1
    assert "Shards 1/3, 2/3 of 'd/train' are missing" in down.stderr


def test_the_log_the_routes_and_the_metrics_name_the_shard(servers):
    server = servers[1]
    assert "This is shard 1/3." in server.log
    assert "Shard 1/3 has 2 of 6 file(s) of 'd/train'." in server.log
    info = get(server, "/datasets/d/train").json()
    assert (info["part"], info["rows"]) == (MIDDLE, 20)
    assert info in get(server, "/datasets").json()
    assert 'batchwire_shard_info{shard="1",shards="3"} 1.0' in get(server, "/metrics").text


def test_a_batch_is_shown_only_where_it_is_a_trainers(servers):
    query = {"batch_size": 8, "shuffle": True, "step": 1}
    for route, more in ("/datasets/d/train/batch", {}), ("/status/batch", {"dataset": "d/train"}):
        refused = get(servers[1], route, params=query | more)
        assert refused.status_code == 409
        assert "shard 1/3" in refused.json()["detail"]
    dataset = Dataset(addresses(servers[:3]), "d/train")
    with Loader(dataset, 8, shuffle=True, collate_fn=as_is) as loader:
        shown = get(servers[3], "/datasets/d/train/batch", params=query).json()
        assert shown["rows"] == loader.batch_at(1).to_pylist()


def test_errors_are_counted_where_the_merged_columns_are_not_the_shards_own(tmp_path):
    save_files(tmp_path / "d", {"id": [299, 300], "kind": ["a", "b"]}, 2)
    failing = {"path": "d", "encode": ["kind"], "transform": "user_transforms:fails_at_300"}
    configure(tmp_path, {"d": failing})
    with serve_shards(tmp_path, 2) as pair:
        with pytest.raises(BatchwireError, match="ValueError"):
            list(Loader(Dataset(addresses(pair), augment=True), 2, collate_fn=as_is))
        assert [get(each, "/datasets/d").json()["serving_errors"] for each in pair] == [0, 1]
