"""JPEGs that are cached in tiles give the very pixels of decoding them whole."""

import contextlib
import io
import itertools
import logging

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from batchwire import Arrays, Dataset, Loader
from batchwire_service.config.dataset import ImageSettings
from batchwire_service.media.images import jpeg, tiles, transcoding
from batchwire_service.media.images.decoder import ImageDecoder
from batchwire_service.tables.base import Fingerprint
from support.rows import as_arrow, ids, released_fingerprint, save
from support.servers import serve_all

# Their MCUs divide in many ways, or not at all, and some end one pixel into the last.
SIZES = [(96, 128), (203, 273), (377, 497), (129, 593)]
CROPS = [
    {"random_resized_crop": 64, "flip": True},
    {"random_resized_crop": 8, "scale": (0.01, 1)},
    {"random_resized_crop": (20, 31), "mode": "L"},
    {"resize": 50, "center_crop": 33},
]


def noise(height, width):
    return np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8)


def by_pillow(size, mode="RGB", orientation=1, **options):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(noise(*size)).convert(mode).save(file, "JPEG", exif=exif, **options)
    return file.getvalue()


def by_simplejpeg(subsampling):
    return lambda size: simplejpeg.encode_jpeg(noise(*size), 80, colorsubsampling=subsampling)


WRITERS = {name: by_simplejpeg(name) for name in ("444", "422", "420", "440", "411")} | {
    "gray": lambda size: by_pillow(size, "L"),
    "rgb": lambda size: by_pillow(size, keep_rgb=True),
    "progressive": lambda size: by_pillow(size, progressive=True),
    "restarts": lambda size: by_pillow(size, restart_marker_blocks=7, optimize=True),
    "coarse": lambda size: by_pillow(size, quality=1),
    "trailing bytes": lambda size: by_pillow(size) + b"\xff\xd0 more",
    **{f"turned {n}": lambda size, n=n: by_pillow(size, orientation=n) for n in range(2, 9)},
}


def decoded(data, settings, seed, *, checked):
    decoder = ImageDecoder(settings, checked=checked)
    side = settings.random_resized_crop or settings.center_crop
    out = np.empty((decoder.channels, *np.broadcast_to(side, 2)), np.uint8)
    decoder.decode_into(memoryview(data), seed, out)
    return out


@pytest.mark.parametrize("writer", WRITERS)
def test_every_crop_has_the_pixels_of_the_whole_file(writer):
    shrinks = set()
    for size, crop in itertools.product(SIZES[1::2] if "turned" in writer else SIZES, CROPS):
        file, settings = WRITERS[writer](size), ImageSettings(**crop)
        tiled = tiles.tiled(memoryview(file))
        for seed in None, *range(size[0], size[0] + 3):
            # A file that was not checked is always decoded to its end.
            whole = decoded(file, settings, seed, checked=False)
            np.testing.assert_array_equal(decoded(tiled, settings, seed, checked=True), whole)
            np.testing.assert_array_equal(decoded(file, settings, seed, checked=True), whole)
            grid = tiles.grid_of(memoryview(tiled))
            crop = ImageDecoder(settings).stored_crop(size, grid.orientation, seed)
            shrinks.add(jpeg.reach(size, crop)[1])
    assert shrinks == {1, 2, 4, 8}


def test_a_small_crop_takes_few_of_the_bytes():
    tiled = memoryview(tiles.tiled(memoryview(file := by_pillow((480, 640)))))
    part, box = tiles.cut(tiled, tiles.grid_of(tiled), tiles.Box(100, 100, 164, 164))
    assert (box.height, box.width) == simplejpeg.decode_jpeg(part).shape[:2] == (80, 96)
    assert len(part) < len(file) / 20 < len(tiled) / 20 < len(file) / 19


def test_a_file_that_tiles_would_change_is_left_as_it_is():
    progressive = by_pillow((200, 200), progressive=True)
    second_scan = progressive.index(b"\xff\xda", progressive.index(b"\xff\xda") + 2)
    unrefined = progressive[:second_scan] + b"\xff\xd9"
    for file in unrefined, by_pillow((40, 400)), by_pillow((200, 200), "CMYK"), b"\x89PNG":
        assert tiles.tiled(memoryview(file)) is None


def test_a_coefficient_that_libjpeg_cannot_write_changes_no_pixel():
    """Each file has one symbol of its Huffman table changed, to a size of 11 bits."""
    sound, served = by_pillow((96, 128), quality=30, optimize=True), 0
    table = sound.index(b"\xff\xc4", sound.index(b"\xff\xc4") + 2)
    for at in range(table + 21, table + 2 + int.from_bytes(sound[table + 2 : table + 4])):
        file = sound[:at] + bytes([sound[at] & 0xF0 | 11]) + sound[at + 1 :]
        with contextlib.suppress(ValueError):
            pixels, served = simplejpeg.decode_jpeg(file), served + 1
            cached = tiles.tiled(memoryview(file)) or file
            assert np.array_equal(simplejpeg.decode_jpeg(cached, strict=False), pixels)
    assert served


def test_fatal_errors_of_libjpeg_are_survived_and_giving_up_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(transcoding, "_failures", transcoding._MAX_FAILURES - 2)
    broken, sound = b"\xff\xd8\xff\xd9", by_pillow((16, 16))
    assert transcoding.with_restarts(broken, 2) is None
    assert transcoding.with_restarts(sound, 2).endswith(b"\xff\xd9")
    assert not caplog.text
    assert [transcoding.with_restarts(file, 2) for file in (broken, broken, sound)] == [None] * 3
    assert caplog.text.count("tiles no more") == 1


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiles")
    images = [by_pillow(size, quality=quality) for size in SIZES for quality in (30, 90)]
    for number in 0, 1:
        some = slice(4 * number, 4 * number + 4)
        save(folder / f"photos/{number}.parquet", {"id": range(8)[some], "image": images[some]})
    return folder, images


def test_without_libjpeg_the_files_are_cached_and_one_line_says_so(
    files, prepared, monkeypatch, caplog
):
    folder, images = files
    monkeypatch.setattr(transcoding, "_library", lambda: None)
    with caplog.at_level(logging.WARNING):
        rows = prepared(folder / "photos", image=CROPS[0])
    assert as_arrow(rows)["image"].to_pylist() == images
    assert caplog.text.count("pip install") == 1


def test_tiles_change_no_fingerprint_order_or_bytes(files, prepared):
    folder, images = files
    crop, options = {"random_resized_crop": 64}, {"shuffle": True, "collate_fn": Arrays()}
    datasets = {"tiled": {"path": "photos", "image": crop}, "bytes": "photos"}
    datasets["streamed"] = datasets["tiled"] | {"mode": "stream"}
    cached = as_arrow(prepared(folder / "photos", image=crop))["image"].to_pylist()
    assert all(tiles.grid_of(memoryview(each)) for each in cached)
    with serve_all(folder, datasets) as server:
        tiled, plain, streamed = (Dataset(server.address, n, augment=True) for n in datasets)
        assert plain[list(range(8))]["image"] == images
        assert tiled.fingerprint.partition("-")[2] == plain.fingerprint.partition("-")[2]
        first, second = (Loader(each, 8, collate_fn=Arrays()) for each in (tiled, streamed))
        np.testing.assert_array_equal(first.batch_at(0)["image"], second.batch_at(0)["image"])
        grouped = (Loader(each, 8, group_by_length="image", **options) for each in (tiled, plain))
        assert ids(next(grouped)) == ids(next(grouped))
        # A released state names the files' own bytes, which the cache no longer has.
        content = released_fingerprint(prepared(folder / "photos"))
        state = first.state_dict() | {"fingerprint": Fingerprint(content, {"image": crop}).digest()}
        first.load_state_dict(state | {"position": 6})
        assert ids(first) == [6, 7]
