"""`image.masks`: class ids survive, and get their image's geometry."""

import base64
import io
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps

from batchwire import Arrays, BatchwireError, Dataset, Loader
from batchwire_service.api.http import thumbnails
from batchwire_service.config.dataset import ImageSettings
from batchwire_service.media.errors import BadMediaError
from batchwire_service.media.images import masks, tiles
from batchwire_service.media.images.decoder import ImageDecoder
from batchwire_service.media.images.geometry import plan_crop
from batchwire_service.media.images.orientation import UPRIGHT
from support.folders import found, put, write
from support.rows import save
from support.servers import serve_all
from support.shards import addresses, configure, serve_shards

NEAREST = Image.Resampling.NEAREST
IDS = np.random.default_rng(0).integers(200, size=(12, 16), dtype=np.uint8)
MOVES = {"random_resized_crop": 24, "flip": True, "resize": 28, "masks": ["mask"]}
ROWS = 6


def file(pixels, kind="PNG", turn=None, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    if turn:
        options["exif"] = Image.Exif()
        options["exif"][0x112] = turn
    image.save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def with_palette(ids):
    image = Image.fromarray(ids)
    image.putpalette(bytes(range(255, -1, -1)) * 3)
    return image


def read(value, size=IDS.shape, turn=UPRIGHT):
    return masks.read(value if isinstance(value, pa.Array) else pa.array([value]), size, turn)


def stacked(*planes):
    return np.stack(planes, axis=-1)


KEPT = {
    "1-bit": (file(IDS > 99), IDS > 99),
    "gray": (file(IDS), IDS),
    "palette": (file(with_palette(IDS), transparency=0), IDS),
    "small palette": (file(with_palette(IDS % 4), bits=2), IDS % 4),
    "16-bit": (file(IDS * np.uint16(300)), IDS * np.uint16(300)),
    "16-bit PGM": (file(IDS * np.uint16(300), "PPM"), IDS * np.uint16(300)),
    "32-bit": (file(IDS * np.int32(99_999) - 1, "TIFF"), IDS * np.int32(99_999) - 1),
    "whole floats": (file(IDS.astype(np.float32), "TIFF"), IDS),
    "equal channels": (file(stacked(IDS, IDS, IDS, IDS * 0 + 255)), IDS),
    "lossless WebP": (file(IDS, "WEBP", turn=1, lossless=True), IDS),
    "lists": (IDS.tolist(), IDS),
    "booleans": ([(IDS > 99).tolist()], IDS > 99),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([IDS * 0, IDS]))[1:], IDS),
}
REFUSED = {
    "colours are no class ids.*palette PNG": file(stacked(IDS, IDS, IDS // 2)),
    "alpha": file(stacked(IDS * 0, IDS)),
    "lossy JPEG": file(IDS, "JPEG"),
    "lossy WEBP": file(IDS, "WEBP"),
    "would scale": b"P5 16 12 200\n" + IDS.tobytes(),
    "whole numbers": (IDS / 2).tolist(),
    "int32": (IDS + np.int64(2**31)).tolist(),
    "differ in length": [[1, 2], [3]],
    "12x16 and its image is 16x12": file(IDS.T),
    "16x6 and its image": file(IDS[:6]),
    "cut short": file(IDS)[:-60],
    "null": pa.array([None], pa.binary()),
}


@pytest.mark.parametrize("name", KEPT)
def test_ids_are_kept(name):
    value, expected = KEPT[name]
    assert np.array_equal(read(value).astype(np.int32), expected)


@pytest.mark.parametrize("problem", REFUSED)
def test_what_is_no_plane_of_ids_is_refused(problem):
    with pytest.raises(BadMediaError, match=problem):
        read(REFUSED[problem])


@pytest.mark.parametrize("turn", range(2, 9))
def test_a_mask_is_turned_only_where_that_is_beyond_doubt(turn):
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file(IDS, turn=turn)))))
    decoder, large = (
        ImageDecoder(ImageSettings()),
        file(IDS.repeat(8, 0).repeat(8, 1), "JPEG", turn),
    )
    image = decoder.upright(memoryview(file(IDS, "JPEG", turn)))
    assert decoder.upright(memoryview(tiles.tiled(memoryview(large))))[1] == image[1]
    stated = [file(IDS, turn=turn), file(IDS, "TIFF", turn), file(upright, turn=1)]
    unstated = [file(IDS), file(upright)]
    for mask in stated + unstated * (turn > 4):
        assert np.array_equal(read(mask, *image), upright)
    for mask in unstated * (turn <= 4):
        with pytest.raises(BadMediaError, match="before or after the turn"):
            read(mask, *image)


def test_geometry_is_pillows():
    random = np.random.default_rng(1)
    for seed in range(200):
        height, width, side, more = random.integers(1, 70, 4).tolist()
        ids = np.arange(height * width, dtype=np.int32).reshape(height, width)
        settings = ImageSettings(random_resized_crop=side, flip=True, resize=side + more)
        crop = plan_crop(settings, ids.shape, seed)
        top, left, bottom, right = crop.box
        wanted = Image.fromarray(ids).crop((left, top, right, bottom)).resize((side, side), NEAREST)
        assert np.array_equal(
            masks.cut(ids, crop), ImageOps.mirror(wanted) if crop.flip else wanted
        )

        resized = [each * (side + more) // min(ids.shape) for each in (width, height)]
        left, top = (round((each - side) / 2) for each in resized)
        wanted = Image.fromarray(ids).resize(resized, NEAREST)
        wanted = wanted.crop((left, top, left + side, top + side))
        assert np.array_equal(masks.cut(ids, plan_crop(settings, ids.shape, None)), wanted)


def pair(row):
    """A JPEG of gray blocks, and a mask of their levels. Some lie on their side."""
    levels = np.random.default_rng(row).integers(8, size=(3 + row % 2, 5), dtype=np.uint8)
    ids = levels.repeat(16, 0).repeat(16, 1)
    image = file(stacked(*[ids * 32] * 3), "JPEG", 6 if row % 3 == 0 else None, quality=95)
    return image, file(with_palette(ids) if row % 2 else ids.astype(np.uint16))


IMAGES, MASKS = map(list, zip(*map(pair, range(ROWS)), strict=True))
SOURCE = """
import pyarrow.parquet as pq
def rows():
    return pq.read_table("rows").to_pylist()
def negated(row):
    return row | {"mask": -row["mask"]}
"""
LAYOUTS = {
    "decoded": {"path": "rows", "image": MOVES | {"cache": "decoded"}},
    "stream": {"path": "rows", "mode": "stream"},
    "struct": {
        "path": "struct.parquet",
        "rename": {"annotation": "mask"},
        "image": MOVES | {"masks": ["annotation"]},
    },
    "tar": {"path": "rows.tar", "rename": {"jpg": "image", "png": "mask"}},
    "listed": {"path": "listed"},
    "folders": {"path": "folders"},
    "beside": {"path": "beside"},
    "source": {"source": "mask_code:rows", "source_cache": True},
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masks")
    for half in (0, 3):
        columns = {"image": IMAGES[half : half + 3], "mask": MASKS[half : half + 3]}
        save(folder / f"rows/{half}.parquet", columns)
    structs = [{"bytes": mask, "path": "x.png"} for mask in MASKS]
    save(folder / "struct.parquet", {"image": IMAGES, "annotation": structs})
    bad = [MASKS[0], file(IDS), None, *MASKS[3:]]
    save(folder / "bad.parquet", {"image": [*IMAGES[:5], None], "mask": bad})
    save(folder / "boxes.parquet", {"image": IMAGES, "mask": MASKS, "bbox": [[1, 2, 3, 4]] * ROWS})
    with tarfile.open(folder / "rows.tar", "w") as tar:
        for row in range(ROWS):
            for name in (f"folders/images/{row}.jpg", f"beside/{row}.jpg", f"listed/a{row}.jpg"):
                put(folder / name, IMAGES[row])
            for name in ("folders/masks/#.png", "beside/#_mask.png", "listed/b#.png"):
                put(folder / name.replace("#", str(row)), MASKS[row])
            tar.add(folder / f"listed/a{row}.jpg", f"{row}.jpg")
            tar.add(folder / f"listed/b{row}.png", f"{row}.png")
    names = "".join(f"a{row}.jpg,b{row}.png\n" for row in range(ROWS))
    put(folder / "listed/metadata.csv", "file_name,mask_file_name\n" + names)
    put(folder / "mask_code.py", SOURCE)
    datasets = LAYOUTS | {
        "rows": {"path": "rows"},
        "mapped": {"path": "rows", "map": "mask_code:negated"},
        "boxes": {"path": "boxes.parquet"},
        "bad": {"path": "bad.parquet"},
        "skipped": {"path": "bad.parquet", "on_error": "skip"},
        "bad_stream": {"path": "bad.parquet", "mode": "stream"},
        "misnamed": {"path": "rows", "image": MOVES | {"masks": ["masks"]}},
    }
    datasets = {name: {"image": MOVES} | own for name, own in datasets.items()}
    with serve_all(folder, datasets, ready=False) as server:
        yield server


def batch(address, name, columns=("image", "mask"), augment=True, size=ROWS):
    dataset = Dataset(address, name, columns=list(columns), augment=augment)
    return Loader(dataset, size, shuffle=False, collate_fn=Arrays()).batch_at(0)


@pytest.mark.parametrize("augment", [False, True])
def test_masks_line_up_with_their_images(served, augment):
    both = batch(served.address, "rows", augment=augment)
    assert (both["mask"].dtype, both["mask"].shape) == (np.int32, (ROWS, 24, 24))
    # Only pixels at the blocks' edges are blended.
    agree = np.rint(both["image"][:, 0] / 32) == both["mask"]
    assert agree.mean(axis=(1, 2)).min() > 0.7
    alone = batch(served.address, "rows", ["mask"], augment)
    assert list(alone) == ["mask"]
    assert np.array_equal(alone["mask"], both["mask"])
    assert np.array_equal(batch(served.address, "rows", ["image"], augment)["image"], both["image"])


@pytest.mark.parametrize("name", [*LAYOUTS, "mapped"])
def test_every_layout_and_mode_gives_the_same_masks(served, name):
    expected = batch(served.address, "rows")["mask"] * (-1 if name == "mapped" else 1)
    assert np.array_equal(batch(served.address, name)["mask"], expected)


def test_shards_give_the_same_masks(served, tmp_path):
    paths = {name: served.log_path.parent / name for name in ("rows", "folders")}
    configure(tmp_path, {name: {"path": path, "image": MOVES} for name, path in paths.items()})
    with serve_shards(tmp_path, 2) as shards:
        for name in paths:
            ours = batch(addresses(shards), name)["mask"]
            assert np.array_equal(ours, batch(served.address, "rows")["mask"])


def test_bad_masks_are_named_or_skipped(served):
    for name in ("bad", "bad_stream"):
        with pytest.raises(BatchwireError, match=r"bad.parquet.*mask 'mask'.*16x12 and its image"):
            batch(served.address, name, size=2)
    expected = batch(served.address, "rows", augment=False)["mask"][[0, 3, 4]]
    assert np.array_equal(batch(served.address, "skipped", augment=False)["mask"], expected)
    with pytest.raises(BatchwireError, match=r"`image.masks` names the column 'masks'.*mask"):
        batch(served.address, "misnamed")


def test_other_targets_are_still_refused(served):
    with pytest.raises(BatchwireError, match=r"keypoints in 'bbox', so .*`image.masks`"):
        batch(served.address, "boxes", ["mask", "bbox"])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a.jpg a.png", {"": ["a.jpg"]}),
        ("seg/images/1.png seg/masks/1.png", {"": ["seg/images/1.png"]}),
        ("img_1.png mask_1.png", {"": ["img_1.png"]}),
        ("PNGImages/Ped01.png PedMasks/Ped01_mask.png", {"": ["PNGImages/Ped01.png"]}),
        ("train/1.png train_masks/1.png test/2.png", {"train": ["train/1.png"]}),
        (
            "images/train/1.jpg images/val/1.jpg annotations/train/1.png annotations/val/1.png",
            {"train": ["images/train/1.jpg"], "val": ["images/val/1.jpg"]},
        ),
        ("cat/1.png dog/1.png", "no file in .* is named as one"),
        ("images/1.png masks/1.png masks/2.png", "no image for the mask masks/2.png"),
        ("images/1.png masks/1.png labels/1.png", "both labels/1.png and masks/1.png"),
    ],
)
def test_loose_files_are_paired_by_name(tmp_path, names, expected):
    write(tmp_path, names)
    if isinstance(expected, str):
        with pytest.raises(BatchwireError, match=expected + ".*mask_file_name"):
            found(tmp_path, image=MOVES)
    else:
        splits = found(tmp_path, image=MOVES).splits
        assert {name: [f.relative for f in own] for name, own in splits.items()} == expected


def test_a_thumbnail_gives_each_id_a_colour():
    one = pa.FixedShapeTensorArray.from_numpy_ndarray(IDS[None].astype(np.int32) % 3)
    png = base64.b64decode(thumbnails.of(one, None).partition(",")[2])
    colours = np.asarray(Image.open(io.BytesIO(png)))
    assert len(np.unique(colours.reshape(-1, 3), axis=0)) == 3
    assert np.array_equal(colours.max(axis=2) > 100, IDS % 3 > 0)
