"""`image.cache = "decoded"`, against decoding the same files in each epoch."""

import io
import re

import numpy as np
import pytest
from PIL import Image

from batchwire import Arrays, BatchwireError, Dataset, Loader
from batchwire_service.config.loading import dataset_settings
from support.rows import ids, save
from support.servers import memory, serve_all

ORIENTATION = 0x0112
CROPS = {
    "random": {"random_resized_crop": 48, "flip": True},
    "centre": {"resize": 56, "center_crop": 48},
    "gray": {"random_resized_crop": 48, "mode": "L"},
    "alpha": {"random_resized_crop": 48, "mode": "RGBA"},
}


def picture(row, kind, mode, size=(90, 70)):
    patches = np.random.default_rng(row).integers(30, 226, (7, 9, 4), np.uint8)
    image = Image.fromarray(patches).resize(size, Image.Resampling.BILINEAR).convert(mode)
    exif = Image.Exif()
    exif[ORIENTATION] = 1 + row % 8
    image.save(file := io.BytesIO(), kind, exif=exif)
    return file.getvalue()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, datasets = tmp_path_factory.mktemp("decoded"), {}
    kinds = [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "RGBA"), ("PNG", "P")]
    files = {
        "small": [picture(row, *kinds[row % 5]) for row in range(40)],
        "large": [picture(row, "JPEG", "RGB", (900, 700)) for row in range(24)],
    }
    files["damaged"] = [*files["small"][:3], files["large"][0][:5000], None, files["small"][3]]
    paths = {
        name: save(folder / f"{name}.parquet", {"id": range(len(images)), "image": images})
        for name, images in files.items()
    }
    for cache in ("encoded", "decoded"):
        for name, crop in CROPS.items():
            datasets[f"{name} {cache}"] = {"path": paths["small"], "image": crop | {"cache": cache}}
        image = CROPS["centre"] | {"cache": cache}
        datasets[f"large {cache}"] = {"path": paths["large"], "image": image}
    depths = [np.random.default_rng(row).bytes(400_000) for row in range(24)]
    wide = save(folder / "wide.parquet", {"image": files["large"], "depth": depths})
    datasets["wide decoded"] = {"path": wide, "image": image}
    datasets["skipping"] = {"path": paths["damaged"], "image": image, "on_error": "skip"}
    datasets["damaged"] = {"path": paths["damaged"], "image": image}
    with serve_all(folder, datasets) as server:
        yield server


def pixels(server, name, epoch=0):
    dataset = Dataset(server.address, name, augment=True)
    return Loader(dataset, 99, shuffle=True, collate_fn=Arrays()).batch_at(0, epoch)["image"]


@pytest.mark.parametrize("name", CROPS)
def test_pixels_are_those_of_the_files(served, name):
    for epoch in range(2):
        decoded = pixels(served, f"{name} decoded", epoch)
        assert np.array_equal(decoded, pixels(served, f"{name} encoded", epoch))


def test_they_differ_slightly_where_a_jpeg_would_be_decoded_at_a_smaller_scale(served):
    difference = np.abs(
        pixels(served, "large decoded") - pixels(served, "large encoded").astype(int)
    )
    assert 0 < difference.mean() < 1.5
    prints = {Dataset(served.address, f"large {c}").fingerprint for c in ("encoded", "decoded")}
    assert len(prints) == 2


@pytest.mark.parametrize(("name", "other_bytes"), [("large", 8), ("wide", 400_000)])
def test_the_cost_is_stated_before_it_is_paid(served, name, other_bytes):
    stated = re.search(rf"{name}.parquet will take about ([\d.]+) MiB", served.log)
    assert stated.start() < served.log.index(f"Prepared '{name} decoded'")
    taken = memory(served)["cache"]["datasets"][f"{name} decoded"]
    assert taken == pytest.approx(24 * (900 * 700 * 4 + other_bytes), rel=0.01)
    assert float(stated[1]) * 2**20 == pytest.approx(taken, rel=0.05)


def test_damaged_images_are_treated_as_ever(served):
    assert ids(Loader(Dataset(served.address, "skipping"), 9)) == [0, 1, 2, 5]
    with pytest.raises(BatchwireError, match=r"damaged.parquet.*on_error"):
        Dataset(served.address, "damaged")


def test_stream_mode_is_refused():
    with pytest.raises(BatchwireError, match=r"leave out `mode` or `image.cache`"):
        dataset_settings("d", {"path": "x", "mode": "stream", "image": {"cache": "decoded"}})
