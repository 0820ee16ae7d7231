"""A pixel's value survives, is scaled by its type, or the image is refused."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from batchwire import BatchwireError
from batchwire_service.media.errors import BadMediaError
from service.test_image_decoder import decode, encoded
from support.folders import write

RAMP = np.array([[0, 0.2, 0.6, 1]])
LEVELS = [0, 51, 153, 255]


def ramp(white, kind, bands=1):
    values = RAMP * white if "f" in kind else np.rint(RAMP * white)
    return np.stack([values] * bands, -1).astype(kind)


def saved(values, kind, **options):
    return encoded(Image.fromarray(values.squeeze(2)), kind, **options)


def tiff(values, deflate=False, body=None, **changes):
    """A TIFF of [H, W, bands] values, of types that Pillow cannot write."""
    order = ">" if values.dtype.byteorder == ">" else "<"
    body = body or values.tobytes()
    body = zlib.compress(body) if deflate else body
    height, width, bands = values.shape
    tags = {256: width, 257: height, 258: changes.get("bits", 8 * values.itemsize)}
    tags |= {259: 8 if deflate else 1, 262: changes.get("photometric", 2 if bands > 2 else 1)}
    tags |= {273: 8, 277: bands, 279: len(body), 284: changes.get("planar", 1)}
    tags |= {338: 0} if bands == 4 else {}
    tags[339] = " uif".index(values.dtype.kind)
    entries = [struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items()]
    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


def png(values):
    """A PNG of one row of 16-bit values with several bands, which Pillow cannot write."""
    _, width, bands = values.shape
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", width, 1, 16, {2: 4, 3: 2, 4: 6}[bands]),
        b"IDAT" + zlib.compress(b"\0" + values.astype(">u2").tobytes()),
        b"IEND",
    ]
    framed = [(len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def ppm(values, maxval):
    return b"P%d 4 1 %d\n" % (5 if values.shape[2] == 1 else 6, maxval) + values.tobytes()


def fits(values, **more):
    cards = {"SIMPLE": "T", "BITPIX": 8 * values.itemsize, "NAXIS": 2, "NAXIS1": 4, "NAXIS2": 1}
    header = "".join(f"{name:8}= {value}".ljust(80) for name, value in (cards | more).items())
    return (header + "END").ljust(2880).encode() + values.tobytes().ljust(2880, b"\0")


def wide_colour_jpeg_2000():
    data = bytearray(encoded(Image.new("RGB", (4, 1)), "JPEG2000", no_jp2=True))
    data[42:51:3] = [15] * 3
    return bytes(data)


GRAY = Image.fromarray(np.array([LEVELS], np.uint8))
SCALED = {
    "float TIFF": saved(ramp(1, "f4"), "TIFF"),
    "float, a rounding above 1": saved(ramp(1.000001, "f4"), "TIFF"),
    "big-endian float, compressed": tiff(ramp(1, ">f4"), deflate=True),
    "16-bit PNG": saved(ramp(65_535, "u2"), "PNG"),
    "16-bit JPEG 2000": saved(ramp(65_535, "u2"), "JPEG2000"),
    "16-bit TIFF": tiff(ramp(65_535, "<u2")),
    "big-endian TIFF": tiff(ramp(65_535, ">u2")),
    "0 is white": tiff(65_535 - ramp(65_535, "u2"), photometric=0),
    "12-bit TIFF": tiff(ramp(4095, "u2"), body=bytes.fromhex("000333999fff"), bits=12),
    "16-bit colour TIFF": tiff(ramp(65_535, "u2", 3)),
    "16-bit colour PNG": png(ramp(65_535, "u2", 3)),
    "PGM to 100": ppm(ramp(100, "u1"), 100),
    "PGM to 1000": ppm(ramp(1000, ">u2"), 1000),
    "PPM to 4095": ppm(ramp(4095, ">u2", 3), 4095),
    "PA": encoded(GRAY.convert("PA"), "TIFF"),
}
REFUSED = [
    (tiff(ramp(100, "i1")), "8-bit signed integer"),
    (tiff(ramp(30_000, ">i2")), "16-bit signed integer"),
    (saved(ramp(255, "i4"), "TIFF"), "32-bit signed integer"),
    (tiff(ramp(2**32 - 1, "u4")), "32-bit unsigned integer"),
    (tiff(ramp(255, "f4")), "32-bit float samples go from 0 to 255"),
    (tiff(ramp(-1, "f4")), "go from -1"),
    (tiff(ramp(np.nan, "f4")), "NaN"),
    (tiff(ramp(1, "f8")), "64-bit float"),
    (tiff(ramp(1, "f4", 3)), "3 band.* 32-bit float"),
    (ppm(ramp(255, "u1"), 100), "above its header's maximum"),
    (tiff(ramp(0.001, "f4")), "float.*turn black"),
    (saved(ramp(255, "u2"), "PNG"), "16-bit.*turn black"),
    *((png(ramp(5, "u2", bands)), "turn black") for bands in (2, 3, 4)),
    *((tiff(ramp(5, ">u2", 3), deflate), "turn black") for deflate in (False, True)),
    (ppm(ramp(255, ">u2", 3), 65_535), "turn black"),
    (tiff(ramp(255, "u1", 4)), "4 bands, of which only 3"),
    (tiff(ramp(255, "u2", 13)), "13 band"),
    (tiff(ramp(65_535, "u2", 3), planar=2), "separate planes"),
    (encoded(GRAY, "TIFF", save_all=True, append_images=[GRAY] * 2), "3 pages"),
    (wide_colour_jpeg_2000(), "JPEG 2000 of 16-bit"),
]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
@pytest.mark.parametrize("name", SCALED)
def test_the_type_fixes_the_scale(name, mode):
    assert decode(SCALED[name], mode=mode)[0, 0].tolist() == LEVELS


@pytest.mark.parametrize("stored", ["LAB", "YCbCr"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_other_colour_spaces_are_converted(stored, mode):
    data = encoded(GRAY.convert("RGB").convert(stored), "TIFF")
    assert decode(data, mode=mode)[0, 0].tolist() == pytest.approx(LEVELS, abs=1)


def test_an_images_own_range_plays_no_part():
    assert decode(tiff(ramp(0.2, "f4")))[0, 0].tolist() == [0, 10, 31, 51]
    assert decode(tiff(ramp(4095, "u2")))[0, 0].tolist() == [0, 3, 10, 16]


def test_what_pillow_would_misread_with_no_error_is_refused():
    with pytest.raises(BadMediaError, match="convert it to PNG"):
        decode(fits(ramp(255, "u1"), BZERO=-128))
    with pytest.raises(BadMediaError, match="cut short"):
        decode(encoded(Image.linear_gradient("L").convert("P"), "PCX")[:-100])


@pytest.mark.parametrize(("data", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_what_would_not_survive_is_refused(data, cause):
    with pytest.raises(BadMediaError, match=f"{cause}.*8-bit PNG.*`map`"):
        decode(data)


def test_a_wide_image_that_is_black_is_served():
    black = ramp(0, ">u2", 3)
    for data in tiff(ramp(0, "f4")), tiff(black), png(black), ppm(black, 65_535):
        assert not decode(data).any()


def test_smaller_copies_are_not_pages():
    small = GRAY.resize((2, 1))
    small.encoderinfo = {"tiffinfo": {254: 1}}
    data = encoded(GRAY, "TIFF", save_all=True, append_images=[small])
    assert Image.open(io.BytesIO(data)).n_frames == 2
    assert decode(data)[0, 0].tolist() == LEVELS


@pytest.mark.parametrize("stored", ["RGBA", "LA", "P"])
def test_a_picture_in_the_alpha_channel_needs_rgba(stored):
    ink = Image.new("RGBA", GRAY.size)
    assert not decode(encoded(ink, "PNG")).any()
    ink.putalpha(GRAY)
    data = encoded(ink.convert(stored), "PNG")
    with pytest.raises(BadMediaError, match=r"alpha channel.*RGBA"):
        decode(data)
    assert decode(data, mode="RGBA")[3, 0].tolist() == LEVELS


def test_the_transparent_value_of_a_16_bit_png_is_kept():
    data = saved(ramp(65_535, "u2"), "PNG", transparency=65_535)
    assert decode(data, mode="RGBA")[3, 0].tolist() == [255, 255, 255, 0]


def test_preparing_names_the_file(prepared, tmp_path):
    folder = write(tmp_path / "d", **{"0.tif": SCALED["float TIFF"], "1.tif": REFUSED[0][0]})
    with pytest.raises(BatchwireError, match=r"1\.tif: .*8-bit signed integer"):
        prepared(folder, image=True)
