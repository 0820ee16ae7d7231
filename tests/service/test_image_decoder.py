"""The decoder, against Pillow doing the same steps one at a time."""

import functools
import io
import itertools
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps

from batchwire_service.config.dataset import ImageSettings
from batchwire_service.media.errors import BadMediaError
from batchwire_service.media.images import resample
from batchwire_service.media.images.decoder import ImageDecoder
from batchwire_service.media.images.geometry import plan_crop

BILINEAR = Image.Resampling.BILINEAR
FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "TGA", "PCX"]


@pytest.fixture(params=["simd", "pillow"])
def each_resizer(request, monkeypatch):
    if request.param == "pillow":
        monkeypatch.setattr(resample, "HAS_SIMD", False)
    elif not resample.HAS_SIMD:
        pytest.skip("cykooz.resizer is not installed")


def picture(height=90, width=131):
    """Patches of colour, with grain that shows any aliasing."""
    random = np.random.default_rng(0)
    patches = Image.fromarray(random.integers(30, 226, (9, 13, 3), np.uint8))
    smooth = np.asarray(patches.resize((width, height), BILINEAR))
    return Image.fromarray((smooth + random.integers(-25, 26, (height, width, 1))).astype(np.uint8))


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def decode(data, seed=None, **settings):
    decoder = ImageDecoder(ImageSettings(**settings))
    out = np.empty((decoder.channels, *decoder.check(memoryview(data))[0]), np.uint8)
    decoder.decode_into(memoryview(data), seed, out)
    return out


def opened(data, mode="RGB"):
    image = Image.open(io.BytesIO(data))
    image.draft(mode, None)  # For mode L, a JPEG's own luminance.
    return ImageOps.exif_transpose(image).convert(mode)


def augmented(data, seed, **settings):
    image = opened(data)
    cut = plan_crop(ImageSettings(**settings), (image.height, image.width), seed)
    top, left, bottom, right = cut.box
    image = image.crop((left, top, right, bottom)).resize(cut.size[::-1], BILINEAR)
    return ImageOps.mirror(image) if cut.flip else image


def difference(out, image):
    expected = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    assert out.shape == expected.shape
    return np.abs(out.astype(int) - expected)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
@pytest.mark.parametrize("kind", FORMATS)
def test_formats(kind, mode):
    data = encoded(picture(), kind)
    assert difference(decode(data, mode=mode), opened(data, mode)).max() <= 1


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
@pytest.mark.parametrize(
    "stored", ["L JPEG", "CMYK JPEG", "CMYK TIFF", "1 PNG", "LA PNG", "P PNG", "RGBA WEBP"]
)
def test_stored_modes(stored, mode):
    stored_mode, kind = stored.split()
    data = encoded(picture().convert(stored_mode), kind)
    assert difference(decode(data, mode=mode), opened(data, mode)).max() <= 1


def test_palette_transparency():
    data = encoded(picture().quantize(4), "PNG", transparency=bytes([0, 80, 160, 255]))
    assert set(decode(data, mode="RGBA")[3].flat) == {0, 80, 160, 255}
    assert (decode(data) == decode(data, mode="RGBA")[:3]).all()


def test_transparent_colour_does_not_bleed(each_resizer):
    pixels = np.full((40, 40, 4), (255, 0, 0, 0), np.uint8)
    pixels[:, ::2] = (0, 255, 0, 255)
    out = decode(encoded(Image.fromarray(pixels), "PNG"), mode="RGBA", resize=10)
    assert np.abs(out[:, 5, 5].astype(int) - (0, 255, 0, 128)).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(picture(), kind, exif=exif)
    assert difference(decode(data), opened(data)).max() <= 1
    settings = {"random_resized_crop": (48, 56), "flip": True}
    for seed in range(2, 8):
        expected = augmented(data, seed, **settings)
        assert difference(decode(data, seed, **settings), expected).max() <= 2


def test_damaged_exif_counts_as_upright():
    data = encoded(picture(), exif=b"Exif\0\0II*\0\xff\xff\0\0")
    assert (decode(data) == decode(encoded(picture()))).all()


@pytest.mark.parametrize("offset", [60, 2**31])
def test_a_damaged_tag_does_not_hide_the_orientation(offset):
    make = struct.pack("<HHII", 0x010F, 2, 20, offset)
    turned = struct.pack("<HHII", 0x0112, 3, 1, 6)
    damaged, sound = (
        b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + b"".join(tags) + bytes(4)
        for tags in ([make, turned], [turned])
    )
    found, expected = (decode(encoded(picture(), exif=exif)) for exif in (damaged, sound))
    assert found.shape == expected.shape != decode(encoded(picture())).shape
    assert (found == expected).all()


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    ("settings", "resized", "crop"),
    [
        ({"resize": 45}, (65, 45), (10, 0, 55, 45)),
        ({"resize": (40, 170)}, (170, 40), (0, 0, 170, 40)),
        ({"resize": 64, "center_crop": (41, 50)}, (93, 64), (22, 12, 72, 53)),
        ({"resize": 180, "center_crop": 100}, (262, 180), (81, 40, 181, 140)),
        ({"center_crop": 32, "flip": True}, (131, 90), (50, 29, 82, 61)),
        ({"random_resized_crop": (30, 60)}, (60, 41), (0, 6, 60, 36)),
        ({"random_resized_crop": 50, "resize": 64}, (93, 64), (22, 7, 72, 57)),
    ],
)
def test_resize_then_centre_crop(settings, resized, crop, kind, mode, each_resizer):
    data = encoded(picture(), kind)
    expected = opened(data, mode).resize(resized, BILINEAR).crop(crop)
    assert difference(decode(data, mode=mode, **settings), expected).max() <= 2


@pytest.mark.parametrize(
    "options",
    [{}, {"progressive": True}, {"subsampling": 0}, {"restart_marker_rows": 1}, {"keep_rgb": True}],
)
@pytest.mark.parametrize("trailer", [b"", b"trailing bytes"])
def test_random_crops_match_pillow(options, trailer, each_resizer):
    data = encoded(picture(375, 500), quality=90, **options) + trailer
    settings = {"random_resized_crop": 224, "flip": True}
    for seed in range(6):
        expected = augmented(data, seed, **settings)
        assert difference(decode(data, seed, **settings), expected).max() <= 2


@pytest.mark.parametrize("side", [16, 40, 100])
def test_scaled_decoding_stays_close(side):
    data = encoded(picture(601, 803), quality=90)
    for seed in range(12):
        expected = augmented(data, seed, random_resized_crop=side)
        errors = difference(decode(data, seed, random_resized_crop=side), expected)
        assert errors.mean() < 1.5 and errors.max() <= 12


@pytest.mark.parametrize("size", [(1, 1), (1, 700), (700, 1), (65, 2000)])
@pytest.mark.parametrize("seed", [None, 0, 1])
def test_extreme_shapes(size, seed):
    data = encoded(Image.new("L", size, 77))
    assert (decode(data, seed, random_resized_crop=4) == 77).all()


def test_fixed_vectors():
    settings = ImageSettings(random_resized_crop=224, flip=True)
    cuts = [plan_crop(settings, (375, 500), seed) for seed in (0, 1, 2, 3, 2**64 - 1)]
    assert [(*cut.box, cut.flip) for cut in cuts] == [
        (32, 25, 375, 286, False),
        (19, 29, 350, 463, False),
        (5, 34, 374, 424, False),
        (1, 25, 358, 406, True),
        (79, 174, 359, 490, False),
    ]


def test_crop_distribution():
    settings = ImageSettings(random_resized_crop=8, scale=(0.1, 0.4), ratio=(0.5, 2), flip=True)
    cuts = [plan_crop(settings, (1000, 1000), seed) for seed in range(4000)]
    top, left, bottom, right = np.array([cut.box for cut in cuts]).T / 1000
    height, width = bottom - top, right - left
    quartiles = np.linspace(0, 1, 5)
    for uniform in (
        (height * width - 0.1) / 0.3,
        (np.log2(width / height) + 1) / 2,
        top / (1 - height),
        left / (1 - width),
    ):
        assert np.quantile(uniform, quartiles) == pytest.approx(quartiles, abs=0.03)
    assert np.mean([cut.flip for cut in cuts]) == pytest.approx(0.5, abs=0.03)


def test_flip_alone():
    data = encoded(picture())
    plain = decode(data)
    assert (decode(data, 0, flip=True) == plain).all()
    assert (decode(data, 3, flip=True) == plain[..., ::-1]).all()
    assert (decode(data, 3) == plain).all()


@pytest.mark.parametrize("kind", FORMATS)
def test_truncated(kind):
    data = encoded(picture(), kind)
    reason = "cut short" if kind in ("JPEG", "PNG") else "cut short|damaged"
    decoder, out = ImageDecoder(ImageSettings()), np.empty((3, 90, 131), np.uint8)
    with pytest.raises(BadMediaError, match=reason):
        decoder.check(memoryview(data[:-100]))
    with pytest.raises(BadMediaError, match=reason):
        decoder.decode_into(memoryview(data[:-100]), None, out)
    for length in range(40):
        with pytest.raises(BadMediaError):
            decoder.check(memoryview(data[:length]))


def test_jpeg_with_a_hole():
    data = encoded(picture())
    with pytest.raises(BadMediaError, match="damaged"):
        decode(data[:-900] + data[-2:])


@pytest.mark.parametrize("marker", [b"\xff\xdb", b"\xff\xd9"])
def test_stray_bytes_in_a_jpeg_are_harmless(marker):
    data = encoded(picture())
    assert (decode(data.replace(marker, bytes(20) + marker, 1)) == decode(data)).all()


@pytest.mark.parametrize(
    "data", [encoded(picture(), "EPS"), b"\x89HDF\r\n\x1a\n" + bytes(99), b"<svg></svg>"]
)
def test_what_pillow_does_not_decode_by_itself_is_refused(data):
    with pytest.raises(BadMediaError, match="not a raster image"):
        decode(data)


@pytest.mark.parametrize("kind", FORMATS)
def test_max_pixels(kind):
    data = encoded(picture(), kind)
    decode(data, max_pixels=90 * 131)
    with pytest.raises(BadMediaError, match="max_pixels"):
        decode(data, max_pixels=90 * 131 - 1)


def test_size_is_refused_from_the_header():
    data = encoded(picture(), "PNG")
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + data[24:29]
    with pytest.raises(BadMediaError, match=r"3,600,000,000 pixels.*max_pixels"):
        decode(data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:])


def test_smaller_than_the_centre_crop():
    with pytest.raises(BadMediaError, match="set `resize` to 100"):
        decode(encoded(picture()), center_crop=100)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_working_bytes_come_from_the_header(kind):
    start = memoryview(encoded(picture(600, 800), kind)[:1000])
    assert 4 <= ImageDecoder(ImageSettings(resize=32)).working_bytes(start) / (600 * 800) <= 32


def test_pixels_do_not_depend_on_the_image_before():
    translucent = picture().convert("RGBA")
    translucent.putalpha(picture().getchannel(0))
    files = [encoded(translucent, "PNG"), encoded(picture(300, 200)), encoded(picture(2, 1), "PNG")]
    cases = [
        functools.partial(decode, data, 1, mode=mode, random_resized_crop=side)
        for data, side, mode in itertools.product(files, (7, 40), ("RGBA", "RGB", "L"))
    ]
    for case in cases + cases[::-1]:
        with ThreadPoolExecutor(1) as new_thread:
            assert (case() == new_thread.submit(case).result()).all()


def test_threads_share_a_decoder_and_an_arrow_buffer():
    data = encoded(picture())
    decoder, view = (
        ImageDecoder(ImageSettings(random_resized_crop=48)),
        memoryview(pa.py_buffer(data)),
    )
    out = np.empty((64, 3, 48, 48), np.uint8)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(decoder.decode_into, [view] * 64, range(64), out))
    assert (out == [decode(data, seed, random_resized_crop=48) for seed in range(64)]).all()
