"""What `max_tokens` must know of the rows: their served lengths, and the longest of them."""

import numpy as np
import pyarrow as pa
import pytest

from batchwire import BatchwireError, Dataset
from batchwire._data.lengths import Lengths, longest, served_lengths
from batchwire._data.measures import Measure
from batchwire._net.options import ReadOptions
from batchwire._net.replicas import Replicas
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import OptionError
from batchwire_proto.order.picks import Picks
from batchwire_service.config.audio import AudioSettings
from batchwire_service.media.audio.decoding import AudioDecoder
from support.clips import CODECS, encode, noise, retimed
from support.rows import read_table, save
from support.servers import memory, serve_all
from support.shards import addresses, configure, save_files, serve_shards

# More than a scan takes at once, and than a trainer keeps.
ROWS = 40_000
LONGEST, SECOND = 33_333, 20_002
COUNTS = np.arange(ROWS) % 7
COUNTS[[LONGEST, SECOND]] = 300, 200
WIDE_BYTES = 2**20
AUDIO = {"sample_rate": 11_025, "max_seconds": 0.5}
CLIPS = [encode(noise(3001 + 211 * at), codec) for at, codec in enumerate(CODECS)]
# One is cropped. The last has timestamps for 0.56 seconds, and holds 0.38.
CLIPS += [encode(noise(9000), "flac"), retimed(encode(noise(6000), "ogg"), 3000)]
KINDS = {
    "bytes": pa.array([[1, 2, 3], None, []], pa.list_(pa.uint8())),
    "large": pa.array([[1.0], [1.0, None], None], pa.large_list(pa.float64())),
    "flags": pa.array([[True], [], [True, False]]),
    "words": pa.array([["abc"], ["de", "f"], []]),
    "frames": pa.array([[[1, 2]], [], [[1, 2]] * 4], pa.list_(pa.list_(pa.int32(), 2))),
    "nested": pa.array([[[1, 2, 3]], [[], []], []]),
}
OTHERS = {
    "text": ["a", "bc", ""],
    "blob": [b"a", b"bc", b""],
    "pair": pa.array([[1, 2]] * 3, pa.list_(pa.int32(), 2)),
}


def token_table():
    offsets = np.concatenate([[0], np.cumsum(COUNTS)])
    tokens = pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.int32))
    ids = np.arange(ROWS)
    return pa.table({"id": ids, "tokens": tokens, "weight": (ids % 3).astype(float)})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lengths")
    tokens, kinds = save_files(folder / "tokens", token_table(), 4), folder / "kinds.parquet"
    save(kinds, KINDS | OTHERS)
    save(folder / "clips.parquet", {"audio": CLIPS[:-1]})
    save(folder / "more_clips.parquet", {"audio": CLIPS})
    wide = save(folder / "wide.parquet", {"tokens": [[1]], "blob": [bytes(WIDE_BYTES)]})
    datasets = {
        "tokens": tokens,
        "tokens_streamed": {"path": tokens, "mode": "stream", "window": 500_000},
        "kinds": kinds,
        "kinds_streamed": {"path": kinds, "mode": "stream"},
        "wide_streamed": {"path": wide, "mode": "stream"},
        "clips": {"path": "more_clips.parquet", "audio": AUDIO},
        "clips_streamed": {"path": "clips.parquet", "audio": AUDIO, "mode": "stream"},
        "packed": {"path": tokens, "pack": {"column": "tokens", "length": 64, "end_token": 0}},
        "transformed": {"path": kinds, "transform": "user_transforms:pid"},
        "source": {"source": "cached_sources:given", "source_args": {"rows": [{"x": [1]}]}},
        "cached_source": {
            "source": "cached_sources:given",
            "source_args": {"rows": [{"x": [1, 2]}, {"x": [1, 2, 3]}]},
            "source_cache": True,
        },
    }
    with serve_all(folder, datasets) as served:
        yield served


def measured(dataset, column, indices=None, *, alone=False):
    source = dataset._source
    options = ReadOptions.without_loader(source.routing.count)
    order, indices = pb.Order(group_by=column, group_rows=1), np.arange(len(dataset))[indices]
    found = served_lengths([source], [order], Picks(indices.ravel()), options, alone=alone)
    assert found.dtype == np.int64
    return found.tolist()


def decoded_frames(file):
    decoder = AudioDecoder(AudioSettings(**AUDIO), 2**28)
    with decoder.open(memoryview(file)) as clip:
        return len(decoder.decode(clip, 2**63))


@pytest.mark.parametrize("name", ["kinds", "kinds_streamed"])
@pytest.mark.parametrize("column", KINDS)
def test_a_list_is_as_long_as_its_items(server, name, column):
    dataset = Dataset(server.address, name, columns=["text"])
    expected = [len(row or ()) for row in KINDS[column].to_pylist()]
    assert measured(dataset, column) == expected
    assert longest(dataset._source, column).length == max(expected)


@pytest.mark.parametrize("name", ["clips", "clips_streamed"])
def test_a_clip_is_as_long_as_its_resampled_and_cropped_samples(server, name):
    dataset = Dataset(server.address, name)
    expected = list(map(decoded_frames, CLIPS[: len(dataset)]))
    assert measured(dataset, "audio") == expected
    assert longest(dataset._source, "audio").length == max(expected) == 5512


@pytest.mark.parametrize("name", ["tokens", "tokens_streamed"])
def test_lengths_are_those_of_the_selected_rows(server, name):
    dataset = Dataset(server.address, name, filters=[("id", ">=", 5)], split=(0.1, 1.0))
    expected = COUNTS[read_table(dataset, ROWS)["id"].to_numpy()]
    backwards = slice(None, None, -1)
    assert measured(dataset, "tokens", backwards) == expected[backwards].tolist()


def test_a_window_for_lengths_alone_has_no_other_column(server):
    dataset = Dataset(server.address, "wide_streamed")
    assert longest(dataset._source, "tokens").length == 1
    for alone in True, False:
        assert measured(dataset, "tokens", alone=alone) == [1]
        assert (memory(server)["cache"]["datasets"]["wide_streamed"] < WIDE_BYTES) == alone


def test_grouping_still_sorts_by_stored_bytes(server):
    routing, order = Dataset(server.address, "tokens")._source.routing, pb.Order(group_by="tokens")
    order.group_rows, options = 1, ReadOptions.without_loader(1)
    assert Lengths(routing, ROWS, order, options)(0, np.arange(ROWS)).tolist() == list(4 * COUNTS)


def test_a_draw_has_the_length_of_its_row_but_the_longest_need_not_be_drawn(server):
    dataset = Dataset(server.address, "tokens", weights="weight")
    drawn = read_table(dataset, ROWS, shuffle=False, seed=0)["id"].to_numpy()
    assert measured(dataset, "tokens") == COUNTS[drawn].tolist()
    assert LONGEST not in drawn
    assert longest(dataset._source, "tokens").length == 300


@pytest.mark.parametrize("name", ["tokens", "tokens_streamed"])
def test_the_longest_row_is_found_among_the_selected_and_named(server, name):
    def found(*filters):
        dataset = Dataset(server.address, name, filters=list(filters) or None)
        return longest(dataset._source, "tokens")

    assert found() == (300, "Row 33333 (003.parquet, row 3333)")
    assert found(("id", ">", 9), ("id", "!=", LONGEST)) == (200, "Row 20002 (002.parquet, row 2)")
    assert found(("id", "==", 7)) == (0, "Row 7 (000.parquet, row 7)")
    assert found(("id", "<", 0)) == (0, "")


def test_a_cached_source_has_lengths(server):
    dataset = Dataset(server.address, "cached_source")
    assert measured(dataset, "x") == [2, 3]
    assert longest(dataset._source, "x").length == 3


@pytest.mark.parametrize(
    ("name", "column", "remedy"),
    [
        ("kinds", "text", "`tokenize`"),
        ("kinds_streamed", "blob", "`audio`"),
        ("kinds", "pair", "batch_size"),
        ("kinds", "word", "words"),
        ("packed", "tokens", "batch_size"),
        ("transformed", "pid", "`transform`.*`tokenize`"),
        ("source", "x", "source_cache"),
    ],
)
def test_a_column_without_known_lengths_is_refused(server, name, column, remedy):
    dataset = Dataset(server.address, name)
    pattern = f"(?=.*max_tokens)(?=.*'{column}')(?=.*{remedy})"
    with pytest.raises(OptionError, match=pattern):
        longest(dataset._source, column)
    with pytest.raises(OptionError, match=pattern):
        measured(dataset, column)


def test_a_server_that_ignores_the_questions_gives_no_number(server, monkeypatch):
    dataset = Dataset(server.address, "tokens")
    connect, measuring = Replicas.connect, Measure._measuring

    def without_longest(replicas, backoff):
        replicas.selection.longest = ""
        return connect(replicas, backoff)

    def without_measure(*arguments):
        segment = measuring(*arguments)
        segment.source.selection.shard.measure = ""
        return segment

    monkeypatch.setattr(Replicas, "connect", without_longest)
    monkeypatch.setattr(Measure, "_measuring", without_measure)
    with pytest.raises(BatchwireError, match="Upgrade the server"):
        longest(dataset._source, "tokens")
    with pytest.raises(BatchwireError, match="other Arrow types"):
        measured(dataset, "tokens", alone=True)


def test_shards_and_earlier_snapshots_count_items_of_any_width(tmp_path):
    def add(file, counts, kind):
        rows = pa.array([[1] * count for count in counts], pa.list_(kind))
        save(tmp_path / "d" / file, {"tokens": rows})

    add("0.parquet", [1, 5, 2], pa.int16())
    add("1.parquet", [3, 0, 6], pa.int32())
    configure(tmp_path, {"d": "d"})
    with serve_shards(tmp_path, 2) as shards:
        dataset = Dataset(addresses(shards), "d")
        assert measured(dataset, "tokens") == [1, 5, 2, 3, 0, 6]
        sharded = longest(dataset._source, "tokens")
    with serve_shards(tmp_path, [None]) as (whole,):
        dataset = Dataset(whole.address, "d")
        assert sharded == longest(dataset._source, "tokens")
        assert sharded.length == 6
    add("00.parquet", [9], pa.int64())
    with serve_shards(tmp_path, [None], "--port", whole.address.rpartition(":")[2]):
        assert measured(dataset, "tokens") == [1, 5, 2, 3, 0, 6]
        assert longest(dataset._source, "tokens").length == 6
        assert longest(Dataset(whole.address, "d")._source, "tokens").length == 9
