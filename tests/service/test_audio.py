"""Audio, from the files to padded batches."""

import sys

import datasets
import numpy as np
import pyarrow as pa
import pytest
import soxr

from batchwire import Arrays, BatchwireError, Dataset, Loader, Mixture
from support.clips import encode, noise, reference
from support.folders import picture, write
from support.rows import ids, save, save_tar
from support.servers import get, serve_all

RATE = {"sample_rate": 16_000}
# The order of their durations is neither that of their bytes nor that of their stored samples.
FORMS = [("wav", 44_100, 2), ("mp3", 8000, 1), ("flac", 16_000, 1), ("ogg", 22_050, 2)] * 4
SECONDS = [0.1 + 0.02 * (7 * row % 16) for row in range(16)]
CLIPS = {
    f"{row}.{codec}": encode(noise(round(rate * SECONDS[row]), channels, row), codec, rate)
    for row, (codec, rate, channels) in enumerate(FORMS)
}
FILES = list(CLIPS.values())
RAMP = encode(np.arange(16_000, dtype=np.float32), "float")
STEREO = [encode(noise(frames, 2), "flac", 8000) for frames in (300, 500)]
CUT = FILES[2][:-99]


def expected(row):
    return soxr.resample(reference(FILES[row]).mean(1), FORMS[row][1], 16_000)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    root = tmp_path_factory.mktemp("audio")
    listing = "file_name,id\n" + "".join(f"{name},{row}\n" for row, name in enumerate(CLIPS))
    folder = write(root / "folder", **CLIPS, **{"metadata.csv": listing})
    structs = {"audio": [{"bytes": data, "path": name} for name, data in CLIPS.items()]}
    hub = datasets.Dataset.from_dict(structs).cast_column("audio", datasets.Audio(decode=False))
    hub.to_parquet(root / "hub.parquet")
    bare = save(root / "bare.parquet", structs)
    damaged = write(root / "damaged", **{"0.wav": FILES[0], "1.flac": CUT, "2.mp3": FILES[1]})
    bad_rows = save(root / "bad.parquet", {"audio": [RAMP, CUT, None], "id": [0, 1, 2]})
    ramps = save(root / "ramps.parquet", {"audio": [RAMP] * 24, "id": range(24)})
    both = {"image": [picture(row) for row in range(16)], "audio": FILES}
    members = dict.fromkeys(["wav", "mp3", "flac", "ogg"], "audio")
    streamed = {"audio": RATE, "mode": "stream"}
    return root, {
        "folder": {"path": folder, "audio": RATE},
        "tar": {"path": save_tar(root / "0.tar", CLIPS.items()), "rename": members, "audio": RATE},
        "hub": {"path": root / "hub.parquet", "audio": RATE},
        "hub_streamed": {"path": root / "hub.parquet", **streamed},
        "bare": {"path": bare, "rename": {"audio": "clip"}, "audio": RATE},
        "bare_streamed": {"path": bare, **streamed},
        "both": {"path": save(root / "both.parquet", both), "image": True, "audio": RATE},
        "stereo": {"path": save(root / "2.parquet", {"audio": STEREO}), "audio": {"mono": False}},
        "mapped": {"path": root / "2.parquet", "audio": True, "map": "copy:copy"},
        "ramps": {"path": ramps, "audio": {"max_seconds": 0.01}},
        "ramps_again": {"path": ramps, "audio": {"max_seconds": 0.01, "mono": True}},
        "ramps_longer": {"path": ramps, "audio": {"max_seconds": 0.02}},
        "ramps_encoded": ramps,
        "strict": {"path": damaged, "audio": RATE},
        "lax": {"path": damaged, "audio": RATE, "on_error": "skip"},
        "bad_streamed": {"path": bad_rows, **streamed},
        "rateless_streamed": {"path": bare, "audio": True, "mode": "stream"},
    }


@pytest.fixture(scope="module")
def server(settings):
    with serve_all(*settings) as server:
        yield server


def first_batch(server, name, seed=0, epoch=0, shuffle=False, **selection):
    dataset = Dataset(server.address, name, **selection)
    return Loader(dataset, 99, seed=seed, shuffle=shuffle, collate_fn=Arrays()).batch_at(0, epoch)


def assert_is_every_clip(batch, key="audio"):
    samples, mask = batch[key], batch[f"{key}_mask"]
    assert (samples.dtype, samples.shape) == (np.float32, (16, 6400))
    assert not samples[~mask].any()
    for row in range(16):
        np.testing.assert_allclose(samples[row][mask[row]], expected(row), atol=1e-6)


@pytest.mark.parametrize(
    "name", ["folder", "tar", "hub", "hub_streamed", "bare", "bare_streamed", "both"]
)
def test_clips_arrive_at_one_rate_and_padded_with_a_mask(server, name):
    assert_is_every_clip(first_batch(server, name), "clip" if name == "bare" else "audio")


def test_workers_decode_unless_memory_is_short(server, settings, tmp_path):
    first_batch(server, "folder")
    assert get(server, "/memory").json()["workers"]
    huge = write(tmp_path / "huge", **{"0.flac": encode(np.zeros(2**24, np.int16), "flac")})
    few = {"folder": settings[1]["folder"], "huge": {"path": huge, "audio": True}}
    with serve_all(tmp_path, few, "--memory-limit", "48MiB") as small:
        assert_is_every_clip(first_batch(small, "folder"))
        assert not get(small, "/memory").json()["workers"]
        with pytest.raises(BatchwireError, match=r"needs .* Raise --memory-limit"):
            first_batch(small, "huge")


def test_without_mono_channels_come_last_and_the_schema_has_the_rate(server):
    batch = first_batch(server, "stereo")
    assert batch["audio"].shape == batch["audio_mask"].shape == (2, 500, 2)
    np.testing.assert_array_equal(batch["audio"][0, :300], reference(STEREO[0]))
    assert batch["audio_mask"].sum(1).tolist() == [[300, 300], [500, 500]]
    field = Dataset(server.address, "stereo").schema.field("audio")
    assert field.metadata[b"sample_rate"] == b"8000"


def test_crops_are_random_only_under_augment_and_follow_seed_epoch_and_row(server):
    def starts(**options):
        batch = first_batch(server, "ramps", **options)
        crops = batch["audio"][batch["id"].argsort()]
        np.testing.assert_array_equal(crops, crops[:, :1] + np.arange(160))
        return crops[:, 0]

    assert not starts(seed=1, epoch=2).any()
    drawn = starts(augment=True)
    assert len(set(drawn)) > 20
    np.testing.assert_array_equal(starts(augment=True, shuffle=True), drawn)
    for other in starts(augment=True, epoch=1), starts(augment=True, seed=1):
        assert (other == drawn).sum() < 3


@pytest.mark.parametrize(("name", "column"), [("folder", True), ("hub_streamed", "audio")])
def test_rows_are_grouped_by_their_durations(server, name, column):
    dataset = Dataset(server.address, name, row_ids=True)
    rows = ids(Loader(dataset, 2, group_by_length=column, collate_fn=Arrays()), "row_id")
    assert sorted(rows) == list(range(16))
    # An epoch this short is four sweeps, each of which is sorted one way or the other.
    for sweep in np.reshape([SECONDS[row] for row in rows], (4, 4)).tolist():
        assert sweep in (sorted(sweep), sorted(sweep, reverse=True))


def test_the_cache_has_each_splits_lengths_as_they_are_served(prepared, tmp_path):
    texts = {"train/0.wav": FILES[0], "train/1.flac": CUT, "train/2.mp3": FILES[1]}
    folder = write(tmp_path / "d", **texts, **{"test/3.flac": FILES[2]})
    settings = {"audio": {**RATE, "max_seconds": 0.3}, "on_error": "skip"}
    train, test = (prepared(folder, split=split, **settings) for split in ("train", "test"))
    assert test.reused
    assert train.lengths("audio", np.array([1, 0])).tolist() == [3840, 1600]
    assert test.lengths("audio", np.array([0])).tolist() == [4800]


def test_the_fingerprint_has_the_settings_that_are_not_defaults(server):
    names = "ramps", "ramps_again", "ramps_longer", "ramps_encoded"
    same, *others = (get(server, f"/datasets/{name}").json()["fingerprint"] for name in names)
    assert [other == same for other in others] == [True, False, False]


def test_a_damaged_clip_is_named_or_left_out_before_rows_are_counted(server):
    with pytest.raises(BatchwireError, match=r"1.flac: the clip cannot be used.*short.*on_error"):
        Dataset(server.address, "strict")
    assert get(server, "/datasets/lax").json()["skipped_rows"] == 1
    assert first_batch(server, "lax")["audio_mask"].sum(1).tolist() == [1600, 3840]


def test_in_stream_mode_a_damaged_clip_is_named_when_it_is_reached(server):
    for row, problem in (1, "cut short"), (2, "null"):
        dataset = Dataset(server.address, "bad_streamed", filters=[("id", "in", [0, row])])
        with pytest.raises(
            BatchwireError, match=rf"bad.parquet, row {row}\): .*{problem}.*filters"
        ):
            list(Loader(dataset, 2, group_by_length=True, collate_fn=Arrays()))
    assert first_batch(server, "bad_streamed", filters=[("id", "<", 1)])["audio_mask"].all()
    assert first_batch(server, "bad_streamed", columns=["id"])["id"].tolist() == [0, 1, 2]


def test_stream_mode_needs_the_rate(server):
    with pytest.raises(BatchwireError, match=r"cannot learn the rate.*sample_rate = 16000"):
        Dataset(server.address, "rateless_streamed")


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (True, r"1.mp3 is sampled at 8,000 Hz, but .*0.wav at 44,100 Hz.*sample_rate"),
        ({**RATE, "mono": False}, r"1.mp3 and .*0.wav differ.* 1 and 2.*`audio.mono`"),
        ({"column": "sound"}, "'sound', which the data lacks.*`audio.column`"),
        ({"max_seconds": 0}, "max_seconds"),
        ({"samplerate": 8000}, "sample_rate"),
    ],
)
def test_what_cannot_be_served_is_refused_even_when_skipping(prepared, tmp_path, audio, message):
    with pytest.raises(BatchwireError, match=message):
        prepared(write(tmp_path / "d", **CLIPS), audio=audio, on_error="skip")


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([[0.0, 0.5]], "takes encoded bytes, but column 'audio' is list"),
        ([RAMP, None], "row 1: the clip cannot be used, as it is null"),
        (
            pa.array([(None, "a.wav")], pa.struct({"bytes": pa.binary(), "path": pa.string()})),
            "holds the path 'a.wav' and not its bytes",
        ),
    ],
)
def test_a_column_must_hold_files(prepared, tmp_path, column, message):
    with pytest.raises(BatchwireError, match=message):
        prepared(save(tmp_path / "d.parquet", {"audio": column}), audio=True)


def test_a_missing_extra_is_named(prepared, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "batchwire_service.media.audio.decoding", raising=False)
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(BatchwireError, match=r"`audio` needs soxr.*batchwire\[audio\]"):
        prepared(write(tmp_path / "d", "0.wav"), audio=True)


def test_a_mixture_has_one_rate(server):
    fast, also, slow = (
        (Dataset(server.address, name, columns=["audio"]), 1) for name in ("hub", "tar", "stereo")
    )
    assert Mixture([fast, also]).schema.field("audio").metadata[b"sample_rate"] == b"16000"
    with pytest.raises(BatchwireError, match=r"sample rates \[8000, 16000\]"):
        Mixture([fast, slow])
    with pytest.raises(BatchwireError, match=r"sample rates \[8000, 16000\]"):
        Mixture([fast, (Dataset(server.address, "mapped"), 1)])
