"""An image is not moved away from its masks, boxes or keypoints."""

import io

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import batchwire_service
from batchwire import Arrays, BatchwireError, Dataset, Loader
from support.rows import save
from support.servers import serve_all


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


PHOTO = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
MASK = PHOTO[..., 0] // 128
TARGETS = {
    "mask": png(MASK),
    "annotation": png(PHOTO[:6]),
    "png": png(MASK),
    "colours": png(np.stack([MASK * 200] * 3, axis=-1)),
    "y": MASK.tolist(),
    "flat_mask": MASK.ravel().tolist(),
    "coarse_mask": [0, 1, 1, 0, 0, 1],
    "bbox": [1, 2, 3, 4],
    "gtBoxes": [[1.0, 2.0, 3.0, 4.0]],
    "objects": {"bbox": [[1, 2, 3, 4]], "category": [1]},
    "people": [{"keypoints": [1, 2, 2]}],
    "faces": [{"x": 1, "y": 2}],
    "things": [{"x": 1, "y": 2, "w": 3, "h": 4}],
    "joints": [[1, 2], [3, 4]],
    "segmentation": {"size": [12, 16], "counts": "a1b"},
    "EncodedPixels": "1 3 10 5",
    "left_eye_x": 1.0,
    **dict.fromkeys(["x_min", "y_min", "x_max", "y_max"], 1),
}
OTHERS = {
    "label": 1,
    "labels": [1, 2, 3, 4],
    "caption": "a box of 1, 2, 3, 4 masks",
    "embedding": [0.1, 0.2, 0.3, 0.4],
    "features": [[0.1, 0.2], [0.3, 0.4]],
    "attention_mask": [1, 1],
    "label_mask": [True, False, True, True],
    "words": [7, 8, 9],
    "word_mask": [1, 1, 0],
    "noise": [0.5] * MASK.size,
    "has_mask": True,
    "mask_type": "surgical",
    "num_boxes": 2,
    "joint_angles": [0.1, 0.2],
    "width": 16,
    "height": 12,
    "thumbnail": png(MASK[:6]),
    "other_view": png(PHOTO[::-1]),
    "audio": b"RIFF",
}
SETTINGS = {
    "flip": {"image": {"flip": True}},
    "resize": {"image": {"resize": [8, 8], "cache": "decoded"}},
    "center_crop": {"image": {"center_crop": 8}, "mode": "stream"},
    "random_resized_crop": {"image": {"random_resized_crop": 8}},
}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    columns = {name: [value] * 2 for name, value in (TARGETS | OTHERS).items()}
    columns["plane"] = pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([MASK] * 2))
    path = save(folder / "rows.parquet", {"image": [png(PHOTO)] * 2} | columns)
    datasets = SETTINGS | {"decoded": {"image": True}}
    with serve_all(
        folder, {name: {"path": path} | its for name, its in datasets.items()}
    ) as served:
        yield served.address


def first_batch(address, name, columns=None):
    dataset = Dataset(address, name, columns=columns, augment=True)
    return Loader(dataset, 2, collate_fn=Arrays(masks=False)).batch_at(0)


@pytest.mark.parametrize("name", SETTINGS)
def test_geometry_is_refused_beside_targets_and_only_those(address, name):
    with pytest.raises(BatchwireError, match=rf"image\.{name} .*`map`.*columns=") as refusal:
        first_batch(address, name)
    named = [each for each in [*TARGETS, *OTHERS, "plane"] if repr(each) in str(refusal.value)]
    assert named == [*TARGETS, "plane"]
    assert list(first_batch(address, name, ["image", *OTHERS])) == ["image", *OTHERS]
    assert list(first_batch(address, name, ["mask", "bbox"])) == ["mask", "bbox"]


def test_relative_boxes_are_served_beside_an_image_that_is_only_stretched(tmp_path):
    columns = {"image": [png(PHOTO)], "objects": [[{"bbox": [0.25, 0.5, 0.5, 1.0]}]]}
    path = save(tmp_path / "rows.parquet", columns)
    moved = {"cropped": {"resize": 8}, "flipped": {"resize": [8, 8], "flip": True}}
    images = moved | {"stretched": {"resize": [8, 8]}}
    datasets = {name: {"path": path, "image": image} for name, image in images.items()}
    with serve_all(tmp_path, datasets) as served:
        assert "objects" in Dataset(served.address, "stretched").schema.names
        for name in moved:
            with pytest.raises(BatchwireError, match="'objects'"):
                Dataset(served.address, name)


def test_decoding_alone_is_served_beside_them(address):
    assert np.array_equal(first_batch(address, "decoded")["image"][0], PHOTO.transpose(2, 0, 1))


def test_a_map_may_move_both_but_cannot_follow_the_setting():
    def flip(row):
        return {key: value[..., ::-1] for key, value in row.items()}

    table = pa.table({"image": [png(PHOTO)], "mask": [MASK.tolist()]})
    with batchwire_service.local(table, image=True, map=flip) as server:
        assert np.array_equal(first_batch(server.address, None)["mask"][0], MASK[:, ::-1])
    with (
        pytest.raises(BatchwireError, match="the dataset setting `columns`"),
        batchwire_service.local(table, image={"flip": True}, map=flip) as server,
    ):
        Dataset(server.address)
