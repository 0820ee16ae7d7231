"""Images, from the files to normalized tensors."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from batchwire import Arrays, BatchwireError, Dataset, Loader
from support import corpus
from support.rows import ids, save
from support.servers import get, serve_all


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data))).transpose(2, 0, 1)


@pytest.fixture
def folder(tmp_path):
    for row in range(9):
        path = tmp_path / "pets" / "ab"[row // 5] / f"{row}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(corpus.png(row))
    return tmp_path / "pets"


def test_images_arrive_as_uint8_and_are_normalized_by_the_trainer(folder):
    expected = torch.from_numpy(np.stack([pixels(corpus.png(row)) for row in range(9)]))
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [0.5, 0.25, 1.0]]).view(2, 3, 1, 1)
    with serve_all(folder.parent, {"pets": {"path": folder, "image": True}}) as server:
        dataset = Dataset(server.address)
        torch.testing.assert_close(Loader(dataset, 9).batch_at(0)["image"], expected)
        for collate_fn in (None, Arrays()):
            for moments, right in (
                (([0.1, 0.2, 0.3], [0.5, 0.25, 1.0]), (expected / 255 - mean) / std),
                ((127.5, 127.5), expected / 127.5 - 1),
            ):
                batch = Loader(
                    dataset, 9, collate_fn=collate_fn, normalize={"image": moments}
                ).batch_at(0)
                torch.testing.assert_close(torch.as_tensor(batch["image"]), right)
        moved = Loader(dataset, 9, device="meta", normalize={"image": (0.5, 0.5)}).batch_at(0)[
            "image"
        ]
        assert (moved.device.type, moved.dtype) == ("meta", torch.float32)
        for wrong, message in (
            ({"imag": (0, 1)}, "no key"),
            ({"image": ([0, 0], 1)}, "2 values"),
            ({"image": (0, 0)}, "std"),
        ):
            with pytest.raises(BatchwireError, match=message):
                Loader(dataset, 9, normalize=wrong).batch_at(0)


def test_random_steps_apply_only_under_augment_and_follow_seed_epoch_and_row(get_dataset):
    def images(augment, epoch, seed=0, shuffle=False):
        batch = Loader(
            get_dataset("images", augment=augment), 99, seed=seed, shuffle=shuffle
        ).batch_at(0, epoch)
        return batch["image"][batch["id"].argsort()]

    def share_equal(a, b):
        return (a == b).flatten(1).all(1).float().mean()

    assert share_equal(images(False, 0), images(False, 1, seed=1)) == 1
    assert share_equal(images(True, 2), images(True, 2, shuffle=True)) == 1
    for other in (images(False, 2), images(True, 3), images(True, 2, seed=1)):
        assert share_equal(images(True, 2), other) < 0.2


def test_a_damaged_image_is_named_or_left_out_before_rows_are_counted(folder, tmp_path):
    Image.effect_noise((64, 64), 50).save(folder / "a/2.jpg")
    (folder / "a/2.jpg").write_bytes((folder / "a/2.jpg").read_bytes()[:-700])
    settings = {"path": folder, "image": {"resize": 6}}
    with serve_all(
        tmp_path, {"strict": settings, "lax": {**settings, "on_error": "skip"}}
    ) as server:
        with pytest.raises(BatchwireError, match=r"a/2.jpg: the image cannot be used.*on_error"):
            Dataset(server.address, "strict")
        assert get(server, "/datasets/lax").json()["skipped_rows"] == 1
        dataset = Dataset(server.address, "lax", row_ids=True)
        ranks = [
            list(Loader(dataset, 2, shuffle=True, rank=rank, world_size=3)) for rank in range(3)
        ]
    assert [len(batches) for batches in ranks] == [2, 2, 2]
    assert sorted(row for batches in ranks for row in ids(batches, "row_id")) == list(range(9))


def test_oversized_and_unequal_images_are_refused(folder, tmp_path, prepared):
    (folder / "b/9.png").write_bytes(corpus.png(9, (40, 30)))
    with pytest.raises(BatchwireError, match=r"b/9.png is 40x30, but .*a/0.png is 12x9.*resize"):
        prepared(folder, image=True)
    with pytest.raises(BatchwireError, match=r"b/9.png.*max_pixels"):
        prepared(folder, image={"resize": 4, "max_pixels": 1000})
    with pytest.raises(BatchwireError, match=r"t.parquet, row 1: .*null"):
        prepared(save(tmp_path / "t.parquet", {"image": [corpus.png(0), None]}), image=True)


def test_every_mode_in_one_folder_gives_one_channel_count_and_range(tmp_path):
    (folder := tmp_path / "modes").mkdir()
    white = Image.new("RGB", (8, 8), "white")
    for mode, suffix in (
        ("L", "png"),
        ("P", "png"),
        ("RGBA", "png"),
        ("CMYK", "jpg"),
        ("1", "png"),
        ("RGB", "webp"),
    ):
        white.convert(mode).save(folder / f"{mode}.{suffix}")
    Image.fromarray(np.full((8, 8), 65535, np.uint16)).save(folder / "deep.png")
    with serve_all(tmp_path, {"modes": {"path": folder, "image": True}}) as server:
        batch = Loader(Dataset(server.address), 9).batch_at(0)
    assert batch["image"].shape == (7, 3, 8, 8)
    assert batch["image"].min() >= 254
