"""Servers that do not make one dataset, and datasets that cannot be divided."""

import grpc
import pytest

from batchwire import BatchwireError, Dataset
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import refusals
from batchwire_proto.channel import SERVICE
from support.servers import FREE_PORTS, run_cli
from support.shards import addresses, configure, save_files, serve_shards


def write(folder, *, odd):
    """The odd folder differs from the other in one way for each dataset."""

    def files(name, count=4, kinds="ab"):
        rows = {"id": range(12), "kind": list(kinds) * 6}
        return save_files(folder / name, rows, count)

    same = files("same")
    datasets = {
        "same": same,
        "listing": files("listing", 4 + odd),
        "settings": {"path": same, "encode": ["kind"]} if odd else same,
        "stage": {"path": same, "transform": "user_transforms:same", "transform_version": 1 + odd},
        "content": files("content", kinds="ac" if odd else "ab"),
    }
    if odd:
        datasets["streamed"] = {"path": same, "mode": "stream"}
        datasets["few"] = files("few", 1)
    configure(folder, datasets)
    return folder


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    usual, odd = (write(tmp_path_factory.mktemp("shards"), odd=odd) for odd in (0, 1))
    shards = ["0/2", "1/2", "1/3", None]
    with serve_shards(usual, shards) as found, serve_shards(odd, ["1/2"], ready=False) as other:
        # A replica that is still preparing is not compared. A streamed dataset comes last.
        other[0].wait_for("'streamed' cannot be served")
        yield dict(zip([*shards, "odd"], addresses(found + other), strict=True))


def test_copies_of_the_files_in_other_folders_make_one_dataset(servers):
    assert len(Dataset([servers["0/2"], servers["odd"]], "same")) == 12


@pytest.mark.parametrize(
    ("given", "name", "words"),
    [
        (["0/2", "odd"], "listing", "different listings.*Restart all of them on the same files"),
        (["0/2", "odd"], "settings", "different settings.*Give all of them the same"),
        (["0/2", "odd"], "stage", "different settings.*Give all of them the same"),
        (["0/2", "1/2", "odd"], "content", "replicas have different data.*Serve the same files"),
        (["0/2", "1/3"], "same", "is shard ./., beside shards of .*with one N"),
        (["0/2", "1/2", "1/3"], "same", "is shard ./., beside shards of .*with one N"),
        ([None, "0/2", "1/2"], "same", "has no --shard, beside shards of 2"),
        (["0/2", None], "same", "has no --shard, beside shards of 2"),
        (["odd"], "streamed", "stream.*shard|shard.*stream"),
        (["odd"], "few", "fewer than the 2 shards. Use fewer shards"),
    ],
)
def test_it_is_refused_with_the_remedy(servers, given, name, words):
    with pytest.raises(BatchwireError, match=words) as error:
        Dataset([servers[shard] for shard in given], name)
    assert "Gave up" not in str(error.value)


@pytest.mark.parametrize("shard", ["2/2", "1", "0/0"])
def test_a_bad_shard_option(tmp_path, shard):
    done = run_cli("serve", save_files(tmp_path, {"id": [1]}, 1), *FREE_PORTS, "--shard", shard)
    assert done.returncode
    assert "it must be I/N, such as 0/4" in done.stderr


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("Describe", pb.Selection(dataset="same")),
        ("Read", pb.ReadRequest(selection={"dataset": "same"}, order={"version": 1})),
    ],
)
def test_a_shard_refuses_a_client_that_does_not_know_shards(servers, method, message):
    with grpc.insecure_channel(servers["0/2"]) as channel, pytest.raises(grpc.RpcError) as caught:
        list(channel.unary_stream(f"/{SERVICE}/{method}")(message.SerializeToString()))
    assert dict(caught.value.trailing_metadata())[refusals.KEY] == "data"
    assert caught.value.details().startswith("This server is shard 0/2, and has only a part")
