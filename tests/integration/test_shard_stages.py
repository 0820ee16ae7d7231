"""Images, audio, tokenizing and users' code give on shards what they give on one server."""

import pytest

from batchwire import Arrays, BatchwireError, Dataset, Mixture
from support import clips, corpus
from support.rows import ids, save
from support.shards import comparable, configure, fleets, save_files, two_epochs

ROWS = 24
LATE = ["nulls", "lengths", "widths", "text", "name"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("stages"), range(ROWS)

    def files(name, count=4, **columns):
        return save_files(folder / name, {"id": rows, "w": [r % 3 for r in rows], **columns}, count)

    sounds = [clips.encode(clips.noise(50 + row * 37 % 200, seed=row)) for row in rows]
    texts = [" ".join(corpus.WORDS[token] for token in corpus.tokens_of(row)) for row in rows]
    plain, crops = files("plain", 2), {"random_resized_crop": 4, "flip": True}
    save_files(folder / "splits/train", {"id": rows}, 2)
    save(folder / "splits/test/0.parquet", {"id": range(3)})
    datasets = {
        "images": {"path": files("images", image=list(map(corpus.png, rows))), "image": crops},
        "audio": {"path": files("audio", audio=sounds), "audio": {"max_seconds": 0.01}},
        "tokenized": {
            "path": files("text", text=texts),
            "tokenize": corpus.tokenizer(folder / "t.json"),
        },
        "map": {"path": plain, "map": "shard_code:drawn"},
        "source": {"source": "shard_code:Drawn"},
        "transform": {"path": plain, "transform": "user_transforms:noisy"},
        "splits": {"path": folder / "splits", "transform": "user_transforms:noisy"},
        **{name: {"path": plain, "transform": f"shard_code:late_{name}"} for name in LATE},
    }
    # Each worker costs a second to start.
    configure(folder, {name: d | {"transform_workers": 1} for name, d in datasets.items()})
    with fleets(folder) as started:
        yield started


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("images", {}),
        ("audio", {"group_by_length": "audio", "group_rows": 16}),
        ("tokenized", {"group_by_length": "input_ids"}),
        ("map", {}),
        ("transform", {}),
    ],
)
def test_rows_and_seeds_are_those_of_one_server(fleet, name, options):
    def seen(count):
        def connect(**selection):
            return Dataset(fleet(count), name, row_ids=True, **selection)

        augmented, drawn = connect(augment=True, split=(0.2, 1)), connect(augment=True, weights="w")
        mixture = Mixture([(augmented, 1), (drawn, 1)], rows_per_epoch=3 * ROWS)
        loading = {"shuffle": True, "rank": 1, "world_size": 2, "collate_fn": Arrays(), **options}
        every = connect(), augmented, drawn, mixture
        return comparable([drawn[-1], *(two_epochs(data, 5, **loading) for data in every)])

    assert seen(2) == seen(None)


def test_every_shard_serves_all_of_a_python_source(fleet):
    one, many = (Dataset(fleet(count), "source", augment=True) for count in (None, 2))
    loading = {"shuffle": True, "collate_fn": Arrays()}
    assert len(many) == ROWS
    assert comparable(two_epochs(many, 5, **loading)) == comparable(two_epochs(one, 5, **loading))


def test_a_split_that_leaves_a_shard_empty_keeps_its_stage(fleet):
    one, many = (Dataset(fleet(count), "splits/test", augment=True) for count in (None, 2))
    assert "seed" in many.schema.names
    assert comparable(two_epochs(many, 2)) == comparable(two_epochs(one, 2))


@pytest.mark.parametrize("name", LATE[:3])
@pytest.mark.parametrize("shuffle", [False, True])
def test_what_only_one_shards_stage_gives_is_merged(fleet, name, shuffle):
    for collate in Arrays(), None:
        one, many = (
            two_epochs(Dataset(fleet(count), name), 4, shuffle=shuffle, collate_fn=collate)
            for count in (None, 2)
        )
        # The widths of this transform follow its batch, so one server is no guide to its values.
        if name == "widths":
            assert ids(many, "y") == [row * 1000 if row >= 12 else row for row in ids(one)]
        else:
            assert comparable(many) == comparable(one)


@pytest.mark.parametrize(
    ("name", "words"), [("text", "'y' as int64 and as"), ("name", "other col")]
)
def test_what_cannot_be_merged_is_refused(fleet, name, words):
    with pytest.raises(
        BatchwireError, match=f"shards 0/2 and 1/2 .*{words}.*same types for any rows"
    ):
        Dataset(fleet(2), name)
