"""Clips have exactly the frames of decoding from the start, and bad videos are refused."""

import io
import socket

import av
import numpy as np
import pytest

from batchwire_service.config.dataset import VideoSettings
from batchwire_service.core.budget import Budget
from batchwire_service.media.errors import BadMediaError
from batchwire_service.media.video import clips, indexing, reencoding
from batchwire_service.media.video.indexed import IndexedVideo
from support.clips import encode as encode_sound
from support.clips import noise
from support.videos import OPTIONS, encode, psnr, scene, sequential

UNEVEN = np.cumsum([1, 1, 7, 2, 1, 30] * 5).tolist()
REFRESH = {"x264-params": "keyint=8:intra-refresh=1:bframes=0:scenecut=0"}
LAYERS = {"x265-params": OPTIONS["libx265"]["x265-params"] + ":temporal-layers=3"}
FORMS = {
    **{
        f"{codec} in {container}": {"codec": codec, "container": container}
        for codec in ("libx264", "libx265", "libvpx-vp9", "libsvtav1")
        for container in ("mp4", "matroska", "webm", "avi")
        if f"{codec} {container}" not in ("libx264 webm", "libx265 webm", "libx265 avi")
    },
    "mpeg4 in avi": {"codec": "mpeg4", "container": "avi"},
    "mpeg2": {"codec": "mpeg2video", "container": "mpeg"},
    "mjpeg in mov": {"codec": "mjpeg", "container": "mov", "pix_fmt": "yuvj420p"},
    "png in mov": {"codec": "png", "container": "mov", "pix_fmt": "rgb24"},
    "edit list": {"times": range(-11, 19)},
    "edit list in hevc": {"codec": "libx265", "times": range(-3, 27)},
    "variable rate": {"times": UNEVEN},
    "variable rate in webm": {"codec": "libvpx-vp9", "container": "webm", "times": UNEVEN},
    "fragments": {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "live": {"container": "matroska", "muxing": {"live": "1"}},
    "gradual refresh": {"options": REFRESH},
    "temporal layers": {"codec": "libx265", "options": LAYERS},
    "10 bits": {"pix_fmt": "yuv420p10le"},
    "odd size": {"pix_fmt": "yuv444p", "size": (37, 51)},
}


def cached(file, **settings):
    if settings.get("cache") == "reencoded":
        video = reencoding.reencoded(memoryview(file), VideoSettings(**settings), lambda: None)
    else:
        video = indexing.indexed(memoryview(file), lambda: None)
    return memoryview(video.packed())


def clip(video, seed=None, **settings):
    settings, track = VideoSettings(**settings), IndexedVideo.of(video).track
    size = track.orientation.turned(clips.crop_of(settings, track, None).size)
    out = np.zeros((settings.frames, 3, *size), np.uint8)
    return out[: clips.ClipCutter(settings, Budget(2**30)).decode_into(video, seed, out)]


@pytest.mark.parametrize("form", FORMS)
def test_every_clip_has_the_frames_of_decoding_from_the_start(form):
    file = encode(**FORMS[form])
    video, expected = cached(file), sequential(file)
    assert len(expected) == sum(time >= 0 for time in FORMS[form].get("times", range(30)))
    np.testing.assert_array_equal(clip(video, frames=99), expected)
    for frames, stride in (1, 1), (3, 2), (2, 17):
        starts = len(expected) - (frames - 1) * stride
        for start in range(starts):
            seed = (2 * start + 1) * 2**63 // starts
            ours = clip(video, seed, frames=frames, stride=stride)
            assert np.array_equal(ours, expected[start::stride][:frames]), (start, stride)
    if form != "gradual refresh":
        assert len(set(IndexedVideo.of(video).entries)) > 2


def test_a_clip_reads_only_the_packets_that_it_needs():
    file = encode(times=range(200))
    video = cached(file)
    offsets = IndexedVideo.of(video).offsets
    # The central clip has the frames 49 and 149, whose key frames are 48 and 144.
    for start, stop in (0, 44), (60, 140), (156, 200):
        video[offsets[start] : offsets[stop]] = b"\xff" * (offsets[stop] - offsets[start])
    np.testing.assert_array_equal(clip(video, frames=2, stride=100), sequential(file)[49::100])
    with pytest.raises(BadMediaError):
        clip(video, frames=1)


@pytest.mark.parametrize("cache", ["encoded", "reencoded"])
@pytest.mark.parametrize(
    "tags",
    [
        {"colorspace": 1, "color_range": 1},
        {"colorspace": 1, "color_range": 2},
        {"colorspace": 9, "color_range": 2, "pix_fmt": "yuv420p10le"},
        {"codec": "mjpeg", "pix_fmt": "yuvj420p", "color_range": 2},
        # Only the container has these tags.
        {"colorspace": 1, "color_range": 2, "codec": "ffv1", "container": "matroska"},
        {"codec": "png", "container": "mov", "pix_fmt": "rgb24"},
    ],
    ids=str,
)
def test_the_colour_matrix_and_range_are_followed(tags, cache):
    green = np.full((48, 64, 3), (30, 220, 60), np.uint8)
    file = encode(times=range(1), draw=lambda *_: green, **tags)
    # A wrong matrix or range is off by 10 or more.
    for size in None, (8, 8):
        ours = clip(cached(file, cache=cache), resize=size)[0].transpose(1, 2, 0)
        assert np.abs(ours.astype(int) - green[0, 0]).max() <= 4


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_upright_before_they_are_cropped(degrees, mirrored):
    file = encode(times=range(2), turn=(degrees, mirrored))
    expected = np.rot90(sequential(file), degrees // 90, (2, 3))[..., :: -1 if mirrored else 1]
    np.testing.assert_array_equal(clip(cached(file)), expected)
    assert psnr(clip(cached(file, cache="reencoded")), expected) > 30
    top, left = (expected.shape[2] - 20) // 2, (expected.shape[3] - 10) // 2
    cropped = expected[..., top : top + 20, left : left + 10]
    np.testing.assert_array_equal(clip(cached(file), center_crop=(20, 10)), cropped)


@pytest.mark.parametrize("form", [{}, {"turn": (90,)}, {"pix_fmt": "yuv422p"}], ids=str)
def test_shrinking_before_the_conversion_to_rgb_moves_no_pixel(form, monkeypatch):
    video = cached(encode(times=range(2), size=(96, 128), **form))
    settings = {"random_resized_crop": (12, 20), "scale": (0.3, 1), "flip": True}
    seeds = [None, *range(1, 2**64, 2**61)]
    fast = np.array([clip(video, seed, **settings) for seed in seeds])
    monkeypatch.setattr(clips, "_LARGE_CROP", 10**6)
    plain = np.array([clip(video, seed, **settings) for seed in seeds])
    assert 40 < psnr(fast, plain) < 99


def test_the_reencoded_copy_is_small_repeatable_and_gives_the_same_crops():
    file = encode(size=(192, 256), options={"g": "99"})
    settings = {"random_resized_crop": 56, "flip": True, "frames": 4, "stride": 3}
    copy, original = cached(file, cache="reencoded", **settings), cached(file)
    assert copy == cached(file, cache="reencoded", **settings)
    video = IndexedVideo.of(copy)
    assert (video.track.coded_size, sorted(set(video.entries))) == ((64, 86), [0, 8, 16, 24])
    for seed in range(1, 2**64, 2**61):
        assert psnr(clip(copy, seed, **settings), clip(original, seed, **settings)) > 24


def test_frames_that_change_their_size_share_the_crop():
    closed = {"x264-params": "bframes=0"}
    parts = (encode("libx264", "h264", range(3), size=(s, s), options=closed) for s in (32, 64))
    with (
        av.open(io.BytesIO(b"".join(parts))) as source,
        av.open(file := io.BytesIO(), "w", "avi") as output,
    ):
        stream = output.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(p for p in source.demux() if p.size):
            packet.stream, packet.pts, packet.dts = stream, number, number
            packet.time_base = stream.time_base or packet.time_base
            output.mux(packet)
    ours = clip(cached(file.getvalue())).transpose(0, 2, 3, 1)
    assert ours.shape == (6, 32, 32, 3)
    assert psnr(ours[5], scene(2, (64, 64)).reshape(32, 2, 32, 2, 3).mean((1, 3))) > 26


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi"])
def test_a_file_that_is_cut_short_is_refused(container):
    file = encode(container=container)
    with pytest.raises(BadMediaError, match="cut short"):
        cached(file[: len(file) * 3 // 4])


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9", "libsvtav1"])
@pytest.mark.parametrize("cache", ["encoded", "reencoded"])
def test_a_damaged_packet_is_found(codec, cache):
    file = bytearray(encode(codec, times=range(12)))
    with av.open(io.BytesIO(file)) as container:
        packet = [each for each in container.demux() if each.is_keyframe][1]
    file[packet.pos + 6 : packet.pos + packet.size] = b"\xff" * (packet.size - 6)
    with pytest.raises(BadMediaError, match="damaged"):
        cached(bytes(file), cache=cache)


def test_colours_that_cannot_be_converted_are_refused():
    with pytest.raises(BadMediaError, match="colours"):
        cached(encode(times=range(1), colorspace=8))


def test_other_files_are_refused_and_nothing_that_they_name_is_opened(tmp_path, monkeypatch):
    (tmp_path / "real.mp4").write_bytes(encode())
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        sound = encode_sound(noise(800, 1), "wav", 8000)
        for file in b"", b"ffconcat version 1.0\nfile real.mp4\n", playlist.encode(), sound:
            with pytest.raises(BadMediaError, match="no readable MP4"):
                cached(file)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
