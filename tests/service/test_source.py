"""`source` and `map`: users' own code, a row at a time. One server holds all the datasets."""

import datetime
import io

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

from batchwire import Arrays, BatchwireError, Dataset, Loader, Mixture, Tensors
from support import user_sources
from support.rows import save
from support.servers import TRANSPORTS, get, serve_all
from support.user_sources import ODD_ROW, ROWS

MISFITS = {
    "dtype": r"'x' as float64, where others are float32.*dtype = \"float64\"",
    "shape": r"'x' as shape \[3\], where others have \[2\].*shape = \[-1\]",
    "rank": r"'x' as shape \[2, 1\]",
    "none": r"'x' as None.*optional = true",
    "kind": r"'x' as a str",
    "float": r"'meta.0' as float64, where others are int64",
    "items": r"'meta' as a tuple of 3, where others have 2",
    "extra": r"'more' as a key that the sample lacks",
    "missing": r"'meta' as no key at all",
    "set": r"'meta.0' as a set",
    "unknown": r"raised KeyError: 'unknown'",
}
DECLARED = {
    "shape": {"x": {"shape": [-1]}},
    "none": {"x": {"optional": True}},
    "float": {"meta.0": {"dtype": "float32"}},
    "extra": {"more": {"dtype": "int8", "optional": True}},
    "missing": {"meta": {"optional": True}},
}
VARIED = {"value": {"shape": [-1]}}


def source(name, *arguments, **settings):
    return {"source": f"user_sources:{name}", "source_args": arguments, **settings}


def stored_table():
    count = np.arange(ROWS)
    return pa.table(
        {
            "x": count.astype(np.float32),
            "kind": ["ant", "bee"] * (ROWS // 2),
            "score": [None if i == ODD_ROW else i for i in range(ROWS)],
            "tokens": [[1, 2, 3] if i == ODD_ROW else [i] for i in range(ROWS)],
            "grid": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((ROWS, 2, 3), np.uint8)),
            "objects": [[{"box": [1.0, 2.0], "name": "a"}] * (i % 3) for i in range(ROWS)],
            "day": [datetime.date(2020, 1, 2)] * ROWS,
        }
    )


def png(value):
    Image.new("RGB", (4, 4), (value, 0, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sources")


@pytest.fixture(scope="module")
def served(folder):
    plain = (
        "draws collatable tokens bare ragged reused in_a_ring seldom from_torchs_seed own_generator"
    )
    stored = {"path": save(folder / "stored.arrow", stored_table()), "encode": "kind"}
    images = {"image": list(map(png, range(9))), "label": np.arange(9) % 3}
    datasets = {
        **{name: source("Rows", name) for name in plain.split()},
        **{f"odd_{way}": source("Odd", way) for way in [*MISFITS, "crash"]},
        **{f"said_{w}": source("Odd", w, row_schema=said) for w, said in DECLARED.items()},
        "by_keyword": {"source": "user_sources:Rows", "source_args": {"make": "bare", "length": 5}},
        "shorter": source("Rows", "draws", 40),
        "versioned": source("Rows", "draws", source_version=2),
        "together": source("Batched", "bare", folder / "together"),
        "together_wrong": source("Batched", "bare", folder / "wrong", 1),
        "together_random": source("Batched", "draws", folder / "random"),
        "together_varied": source("Batched", "bare", folder / "varied", row_schema=VARIED),
        "made_at_random": "python:user_sources:made_at_random",
        "stream": source("Stream"),
        "failing": source("failing"),
        "absent": source("absent"),
        "empty": source("Rows", "bare", 0),
        "misspelt": source("Odd", "none", row_schema={"y": {"optional": True}}),
        "views": stored | {"map": "user_sources:views"},
        "described": stored | {"map": "user_sources:described"},
        "cropped": {
            "path": save(folder / "images.parquet", images),
            "image": True,
            "map": "user_sources:cropped",
        },
    }
    with serve_all(folder, datasets, "--socket-port", 0, ready=False) as server:
        Dataset(server.address, "cropped", timeout=120)
        yield server


@pytest.fixture(scope="module")
def load(served):
    def load(name, batch_size=ROWS, options=None, **loading):
        return Loader(Dataset(served.address, name, **options or {}), batch_size, **loading)

    return load


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(ours, theirs)
    elif isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        assert getattr(ours, "_fields", None) == getattr(theirs, "_fields", None)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


def by_row(batches):
    return {int(row[0]): [each.tolist() for each in row[1:]] for b in batches for row in zip(*b)}  # noqa: B905


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_batches_equal_those_of_torchs_dataloader(load, transport):
    theirs = torch.utils.data.DataLoader(user_sources.Rows("collatable"), 300)
    for ours, expected in zip(
        load("collatable", 300, {"transport": transport}), theirs, strict=True
    ):
        assert_same(ours, expected)
        assert (type(ours["numbers"]), type(ours["list"])) == (tuple, list)


def test_a_row_may_be_one_value_and_may_reuse_its_buffer(load):
    assert load("by_keyword").batch_at(0).tolist() == [[i] * 3 for i in range(5)]
    for name in ("reused", "in_a_ring"):
        assert load(name).batch_at(0).tolist() == [[i] * 2 for i in range(ROWS)]
    values, row_ids = load("bare", 2, {"row_ids": True}).batch_at(1)
    assert (values.dtype, row_ids.tolist()) == (torch.int32, [2, 3])


def test_shapes_that_vary_are_padded_with_a_mask(load):
    (images, mask), target = load("ragged", 4).batch_at(1)
    assert (images.dtype, images.shape) == (torch.uint8, (4, 3, 2, 4))
    for image, real, i in zip(images, mask, range(4, 8), strict=True):
        expected = np.asarray(user_sources.ragged(i)[0]).transpose(2, 0, 1)
        assert image[real].tolist() == expected.ravel().tolist()
        assert real[:, : expected.shape[1], : expected.shape[2]].all()
    assert target["boxes"][:, :, 0].tolist() == [[0, 0, 0], [5, 0, 0], [6, 6, 0], [7, 7, 7]]
    assert target["boxes_mask"].sum((1, 2)).tolist() == [0, 4, 8, 12]
    assert target["names"] == [["cat"] * count for count in range(4)]
    assert target["objects"]["box"][2].tolist() == [[6, 0.5, 2, 3]] * 2 + [[0] * 4]
    assert target["tokens"].tolist() == [[0, 0, 0], [0, 0, 0], [0, 1, 0], [0, 1, 2]]
    assert target["maybe"][:, 1, 1].tolist() == [0, 5, 6, 7]
    assert target["maybe_mask"].all(2).all(1).tolist() == [False, True, True, True]
    assert target["nothing"] == [None] * 4


def test_options_name_the_members_of_a_tuple_by_index(load):
    collate = Tensors(masks=False, dtypes={"1.tokens": torch.int16})
    images, target = load("ragged", 2, collate_fn=collate, normalize={"0": (1, 2)}).batch_at(0)
    assert images[1, :, 0, 0].tolist() == [0, 0, 0.5]
    assert target["tokens"].dtype == torch.int16


def test_draws_follow_the_seed_the_epoch_and_the_row_alone(load):
    loader = load("draws", shuffle=True)
    first, second = by_row(loader), by_row(loader)
    ranks = [load("draws", 37, rank=rank, world_size=3) for rank in range(3)]
    assert by_row(batch for rank in ranks for batch in rank) == first
    assert by_row(load("draws", options={"augment": True})) == first
    assert by_row(load("shorter")).items() <= first.items()
    epochs = np.array(
        [
            [[a, b, *c] for a, b, c in epoch.values()]
            for epoch in (first, second, by_row(load("draws", seed=1)))
        ]
    )
    assert len(np.unique(epochs)) > 0.999 * epochs.size
    # Seeded alike, NumPy and torch would draw the same numbers.
    assert np.abs(np.corrcoef(epochs[0].T) - np.eye(4)).max() < 0.15


def test_the_draws_that_states_resume_into_never_change(load):
    drawn = [0.07101641283749749, 0.3414133578527787, [0.392309308052063, 0.7787952423095703]]
    assert by_row([load("draws", 1, seed=7).batch_at(5, epoch=2)]) == {5: drawn}


def test_getitems_is_used_only_where_it_gives_the_same_rows(load, folder):
    marks = [folder / name for name in ("together", "wrong", "random")]
    for mark in marks:
        mark.unlink()
    for name in ("together", "together_wrong"):
        assert_same(load(name).batch_at(0), load("bare").batch_at(0))
    assert by_row(load("together_random")) == by_row(load("draws"))
    assert_same(load("together_varied").batch_at(0)[0], load("bare").batch_at(0))
    assert [mark.exists() for mark in marks] == [True, False, False]
    assert not (folder / "varied").exists()


@pytest.mark.parametrize("name", ["seldom", "from_torchs_seed"])
def test_randomness_that_is_easy_to_miss_is_seeded_too(load, name):
    loader = load(name)
    first, second = (loader.batch_at(0, epoch)[[1, ODD_ROW]].tolist() for epoch in (0, 1))
    assert len({*first, *second}) == 4
    assert [load(name, 1).batch_at(row).item() for row in (1, ODD_ROW)] == first


def test_only_a_source_that_is_not_reproducible_is_warned_of(served):
    warned = {d["name"]: d["warnings"] for d in get(served, "/datasets").json() if d["warnings"]}
    assert warned.keys() == {"own_generator", "tokens"}
    (warning,) = warned["own_generator"]
    assert "source user_sources:Rows is not reproducible" in warning
    assert "'noise'" in warning
    assert warning in served.log


def test_a_long_list_is_collated_as_by_torch_and_warned_of(load, served):
    theirs = torch.utils.data.DataLoader(user_sources.Rows("tokens"), 5)
    assert_same(load("tokens", 5).batch_at(0), next(iter(theirs)))
    served.wait_for(r"'input_ids' as a list of 64.*shape = \[64\]")


@pytest.mark.parametrize("way", MISFITS)
def test_a_later_row_that_does_not_fit_is_named_with_its_key(load, way):
    loader = load(f"odd_{way}", 2)
    with pytest.raises(BatchwireError, match=rf"Row {ODD_ROW}: the source .*{MISFITS[way]}"):
        loader.batch_at(ODD_ROW // 2)
    assert loader.batch_at(ODD_ROW // 2 + 1)["meta"][0][0] == ODD_ROW + 1


def test_an_exception_is_logged_with_its_traceback(load, served):
    with pytest.raises(BatchwireError, match="KeyError"):
        load("odd_unknown").batch_at(0)
    served.wait_for(r"user_sources.py\", line \d+, in __getitem__")


def test_what_a_sample_misses_can_be_declared(load):
    def odd(way):
        return load(f"said_{way}", 2, collate_fn=Arrays()).batch_at(ODD_ROW // 2)

    assert odd("shape")["x_mask"].tolist() == [[True, True, False], [True] * 3]
    assert odd("none")["x_mask"].tolist() == [[True] * 2, [False] * 2]
    assert odd("float")["meta"][0].tolist() == [ODD_ROW - 1, 0.5]
    assert odd("extra")["more"].tolist() == [0, 7]
    (_, present), texts = odd("missing")["meta"]
    assert (present.tolist(), texts) == ([True, False], ["a", None])


def test_the_fingerprint_covers_the_arguments_and_the_version_but_no_declaration(served):
    def fingerprint(name):
        return Dataset(served.address, name).fingerprint

    assert len(set(map(fingerprint, ["draws", "bare", "shorter", "versioned"]))) == 4
    assert fingerprint("odd_none") == fingerprint("said_none")


def test_splits_and_mixtures(served, load):
    parts = [Dataset(served.address, "draws", split=s) for s in ((0, 0.3), (0.3, 1))]
    held, rest = (by_row(Loader(part, 64, shuffle=True)) for part in parts)
    assert len(held) + len(rest) == ROWS
    assert held | rest == by_row(load("draws"))
    both = [(Dataset(served.address, name, row_ids=True), 1) for name in ("draws", "shorter")]
    index, _, _, noise, row_id, source_id = Loader(Mixture(both), 400, shuffle=True).batch_at(0)
    assert torch.equal(index, row_id)
    assert index[source_id == 1].max() == 39
    assert len(noise.unique(dim=0)) == 400


@pytest.mark.parametrize(
    ("options", "loading"),
    [
        ({"filters": [("0", "<", 3)]}, {}),
        ({"weights": "0"}, {}),
        ({"balance": "0"}, {}),
        ({}, {"group_by_length": "0"}),
    ],
)
def test_what_needs_stored_columns_is_refused(load, options, loading):
    (option,) = options | loading
    with pytest.raises(
        BatchwireError, match=f"{option} reads a stored column.*source_cache.*`map`"
    ):
        load("draws", 1, options, **loading).batch_at(0)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("stream", "gave a Stream, which is no map-style dataset"),
        ("failing", "raised FileNotFoundError: no such archive"),
        ("absent", r"Cannot load the source user_sources:absent.*is /.*user_sources\.py"),
        ("empty", "There are no rows"),
        ("misspelt", "`row_schema` names 'y'.*'x'"),
    ],
)
def test_a_source_that_cannot_be_served_says_why(served, name, message):
    with pytest.raises(BatchwireError, match=message):
        Dataset(served.address, name)


def test_a_map_gets_numpy_values(load):
    kinds = load("described", 2).batch_at(ODD_ROW // 2)
    assert kinds == {
        "x": ["float32[]"] * 2,
        "kind": ["int64[]"] * 2,
        "score": ["int64[]", "NoneType"],
        "tokens": ["int64[1]", "int64[3]"],
        "grid": ["uint8[2, 3]"] * 2,
        "objects": [str([{"box": "float64[2]", "name": "str"}] * count) for count in (1, 2)],
        "day": ["datetime64[D][]"] * 2,
    }


def test_a_map_is_seeded_by_augment_and_keeps_what_is_known_of_its_columns(load):
    still, moving = load("views"), load("views", options={"augment": True})
    batch = still.batch_at(0)
    assert_same(still.batch_at(0, epoch=1), batch)
    assert batch["score_mask"].tolist() == [i != ODD_ROW for i in range(ROWS)]
    assert batch["tokens"][ODD_ROW].tolist() == [1, 2, 3]
    assert batch["day"][0] == 18263
    assert still.dataset.classes == {"kind": ["ant", "bee"]}
    first, second = (moving.batch_at(0, epoch) for epoch in (0, 1))
    assert torch.equal(first["x"], batch["x"] + 1)
    assert len(torch.cat([b["views"][1] for b in (batch, first, second)]).unique()) == 3 * ROWS
    chosen = load("views", options={"augment": True, "filters": [("kind", "=", "bee")]})
    assert torch.equal(chosen.batch_at(0)["views"][1], first["views"][1][1::2])


def test_the_copies_of_a_weighted_row_are_augmented_apart(load):
    batch = load("views", options={"augment": True, "weights": "x"}).batch_at(0)
    assert len(batch["x"].unique()) < 0.8 * ROWS
    assert len(batch["views"][1].unique()) == ROWS


def test_a_map_gets_decoded_images(load):
    (images, mask), labels = load("cropped").batch_at(0)
    assert images[:, 0, 0, 0].tolist() == list(range(9))
    assert torch.equal(mask[:, 0, 0].sum(1), labels + 1)


def test_a_crash_fails_its_rows_and_new_workers_make_the_same_dataset(load):
    before = load("made_at_random").batch_at(0)
    with pytest.raises(BatchwireError, match=f"Row {ODD_ROW}: the source .* crashed its process"):
        load("odd_crash", 1).batch_at(ODD_ROW)
    assert_same(load("made_at_random").batch_at(0), before)
