"""Video, from the files to batches of clips."""

import base64
import io
import sys

import numpy as np
import pytest
from PIL import Image

from batchwire import Arrays, BatchwireError, Dataset, Loader
from batchwire_service.config.dataset import VideoSettings
from batchwire_service.core.errors import DataError
from batchwire_service.media import video
from batchwire_service.media.video import reencoding
from support.folders import found, write
from support.ranks import job, rows_of
from support.rows import save, save_tar
from support.servers import get, serve_all
from support.videos import encode, psnr, sequential

VIDEOS = {
    "0.mp4": encode(),
    "1.webm": encode("libvpx-vp9", "webm", range(21)),
    "2.avi": encode("mpeg4", "avi", range(3)),
}
FILES = list(VIDEOS.values())
CLIP = {"frames": 4, "stride": 2}
RANDOM = {**CLIP, "random_resized_crop": 16, "flip": True}


def png(frame):
    Image.fromarray(frame.transpose(1, 2, 0)).save(file := io.BytesIO(), "png")
    return file.getvalue()


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    root = tmp_path_factory.mktemp("video")
    listing = "file_name,id\n" + "".join(f"{name},{row}\n" for row, name in enumerate(VIDEOS))
    listed = write(root / "listed", **VIDEOS, **{"metadata.csv": listing})
    names = "run/0.mp4", "run/_1.webm", "walk/2.avi"
    classes = write(root / "classes", **dict(zip(names, FILES, strict=True)))
    structs = [{"bytes": data, "path": name} for name, data in VIDEOS.items()]
    column = save(root / "column.parquet", {"video": FILES, "id": range(3)})
    same = save(root / "same.parquet", {"video": FILES[:1] * 24})
    still = save(
        root / "still.parquet", {"video": FILES[:1], "image": [png(sequential(FILES[0])[14])]}
    )
    damaged = write(root / "damaged", **{"0.mp4": FILES[0], "1.webm": FILES[1][:-99]})
    sizes = write(root / "sizes", **{"0.mp4": FILES[0], "1.mp4": encode(size=(32, 32))})
    boxes = {"video": FILES[:1], "bbox": [[1, 2, 3, 4]], "frame_mask": [[1, 0]]}
    members = dict.fromkeys(["mp4", "webm", "avi"], "video")
    geometry = {"resize": 30, "center_crop": (20, 24)}
    return root, {
        "classes": {"path": classes, "video": CLIP},
        "listed": {"path": listed, "video": CLIP},
        "tar": {"path": save_tar(root / "0.tar", VIDEOS.items()), "rename": members, "video": CLIP},
        "column": {"path": column, "video": CLIP},
        "structs": {"path": save(root / "structs.parquet", {"video": structs}), "video": CLIP},
        "bytes": classes,
        "reencoded": {"path": column, "video": {**CLIP, "cache": "reencoded"}},
        "same": {"path": same, "video": CLIP},
        "random": {"path": same, "video": RANDOM},
        "random_reencoded": {"path": same, "video": {**RANDOM, "cache": "reencoded"}},
        "still": {"path": still, "video": {"frames": 1, **geometry}, "image": geometry},
        "strict": {"path": damaged, "video": True},
        "lax": {"path": damaged, "video": True, "on_error": "skip"},
        "sizes": {"path": sizes, "video": True},
        "small": {"path": column, "video": {"center_crop": 999, "cache": "reencoded"}},
        "streamed": {"path": column, "video": True, "mode": "stream"},
        "boxes": {"path": save(root / "boxes.parquet", boxes), "video": RANDOM},
        "clash": {"path": column, "video": True, "rename": {"id": "video_mask"}},
    }


@pytest.fixture(scope="module")
def server(settings):
    with serve_all(*settings) as server:
        yield server


def first_batch(server, name, epoch=0, **selection):
    dataset = Dataset(server.address, name, **selection)
    return Loader(dataset, 99, collate_fn=Arrays()).batch_at(0, epoch)


@pytest.mark.parametrize("name", ["classes", "listed", "tar", "column", "structs"])
def test_central_clips_arrive_padded_with_a_mask(server, name):
    batch, (long, middling, short) = first_batch(server, name), map(sequential, FILES)
    padded = np.concatenate([short[::2], np.zeros_like(short[:2])])
    np.testing.assert_array_equal(batch["video"], [long[11:18:2], middling[7:14:2], padded])
    assert (batch["video"].dtype, batch["video_mask"].dtype) == (np.uint8, bool)
    assert batch["video_mask"].tolist() == [[True] * 4] * 2 + [[True, True, False, False]]


def test_class_folders_give_labels_and_without_the_setting_the_files(server):
    assert first_batch(server, "classes")["label"].tolist() == [0, 0, 1]
    assert list(first_batch(server, "bytes")["video"]) == FILES


@pytest.mark.parametrize("data", ["a.csv b.csv", "cat/1.png dog/2.png"])
def test_videos_beside_other_data_are_left_out_unless_they_are_asked_for(tmp_path, data):
    write(tmp_path, f"{data} demo.mp4 overview.mp4 preview.mp4" + " _work/1.mp4" * ("csv" in data))
    assert [file.relative for file in found(tmp_path).files] == data.split()
    assert len(found(tmp_path, format="videos").files) > 1


def test_the_mask_or_other_columns_can_be_asked_for_alone(server):
    assert first_batch(server, "column", columns=["video_mask"])["video_mask"].sum() == 10
    assert list(first_batch(server, "column", columns=["id"])) == ["id"]


def test_a_frame_has_the_pixels_that_the_image_setting_gives(server):
    batch = first_batch(server, "still")
    np.testing.assert_array_equal(batch["video"][:, 0], batch["image"])


def test_the_start_follows_the_seed_and_reaches_both_ends(server):
    frames, starts = sequential(FILES[0]), []
    for epoch in range(5):
        for clip in first_batch(server, "same", epoch, augment=True)["video"]:
            starts += [at for at in range(24) if np.array_equal(clip, frames[at : at + 7 : 2])]
    assert (len(starts), min(starts), max(starts)) == (120, 0, 23)
    assert starts[:24] != starts[24:48]


def test_reencoding_is_lossy_and_has_a_fingerprint_of_its_own(server):
    exact, lossy = (first_batch(server, name)["video"] for name in ("column", "reencoded"))
    assert 28 < psnr(lossy, exact) < 60
    state = Loader(Dataset(server.address, "column"), 1).state_dict()
    with pytest.raises(BatchwireError):
        Loader(Dataset(server.address, "reencoded"), 1).load_state_dict(state)


def test_another_encoder_is_told_apart(monkeypatch):
    settings = VideoSettings(cache="reencoded")
    usual = video.encoder_stamp(settings)
    monkeypatch.setitem(reencoding._X264, "crf", "19")
    monkeypatch.setattr(reencoding, "stamp", reencoding.stamp.__wrapped__)
    assert video.encoder_stamp(settings) != usual


def test_a_replica_with_little_memory_resumes_at_another_size(server, settings, tmp_path):
    own = {name: settings[1][name] for name in ("random", "random_reencoded")}
    with serve_all(tmp_path, own, "--memory-limit", "64MiB") as replica:
        for name in own:
            here, there = (Dataset(each.address, name, augment=True) for each in (server, replica))
            expected = rows_of(job(here, {}, 24, 1))
            assert len({str(row["video"]) for row in expected}) == 24
            first, second = job(here, {}, 5, 1), job(there, {}, 7, 2)
            seen = rows_of(first, 2)
            for loader in second:
                loader.load_state_dict(first[0].state_dict())
            assert seen + rows_of(second) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("strict", r"1\.webm: the video cannot be used, as it is cut short"),
        ("sizes", r"1\.mp4 gives frames of 32x32, but .*0\.mp4 of 64x48\. Give them one size"),
        ("small", "the video cannot be used, as it is 48 high and 64 wide, smaller than"),
        ("streamed", "`video` takes a full pass"),
        ("boxes", "boxes or keypoints in 'bbox', so"),
        ("clash", "adds the column 'video_mask'"),
    ],
)
def test_what_cannot_be_served_is_named(server, name, message):
    with pytest.raises(BatchwireError, match=message):
        Dataset(server.address, name)


def test_a_damaged_video_can_be_skipped(server):
    assert first_batch(server, "lax")["video"].shape == (1, 16, 3, 48, 64)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, reencoding.__name__)
    monkeypatch.delattr(video, "reencoding")
    with pytest.raises(DataError, match=r"batchwire\[video\]"):
        video.encoder_stamp(VideoSettings(cache="reencoded"))


def test_the_status_page_shows_a_strip_of_frames(server):
    shown = get(server, "/status/batch", params={"dataset": "column", "batch_size": 1}).json()
    url = shown["grid"]["rows"][0][0]["picture"]
    strip = np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))
    frames = sequential(FILES[0])[11:18:2].transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(strip, np.hstack(frames))
