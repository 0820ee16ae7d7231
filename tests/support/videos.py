"""Small videos written by PyAV, and their frames as PyAV decodes them from the start."""

import io
from fractions import Fraction

import av
import numpy as np

HEIGHT, WIDTH = 48, 64
OPEN_GOP = "keyint=8:min-keyint=8:scenecut=0:bframes=3:b-adapt=0:open-gop=1"
OPTIONS = {
    "libx264": {"x264-params": OPEN_GOP},
    "libx265": {"x265-params": f"{OPEN_GOP}:log-level=none:pools=none", "preset": "ultrafast"},
    "libvpx-vp9": {"g": "8", "cpu-used": "8"},
    "libsvtav1": {"g": "8", "preset": "11", "svtav1-params": "lp=1"},
    "mpeg4": {"g": "8", "bf": "2"},
    "mpeg2video": {"g": "8", "bf": "2"},
}


def scene(number, size=(HEIGHT, WIDTH)):
    """Coloured waves that move, so that every frame differs and depends on its neighbours."""
    y, x = np.mgrid[: size[0], : size[1]]
    waves = [np.sin((x + 2 * number) / 7), np.cos((y - number) / 5), np.sin((x + y + number) / 11)]
    return (128 + 100 * np.stack(waves, -1)).astype(np.uint8)


def encode(
    codec="libx264",
    container="mp4",
    times=range(30),
    *,
    size=(HEIGHT, WIDTH),
    options=None,
    muxing=None,
    turn=None,
    draw=scene,
    **tags,
):
    """A file with a frame at each of `times`, in 25ths of a second. MP4 edits out those below 0."""
    with av.open(file := io.BytesIO(), "w", container, options=muxing) as output:
        stream = output.add_stream(codec, 25, options or OPTIONS.get(codec))
        stream.height, stream.width = size
        for name, value in {"pix_fmt": "yuv420p", "thread_count": 1, **tags}.items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        colors = {
            "dst_colorspace": {1: "ITU709", 9: "BT2020"}.get(tags.get("colorspace")),
            "dst_color_range": tags.get("color_range"),
        }
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(draw(number, size))
            frame = frame.reformat(format=stream.pix_fmt, threads=1, **colors)
            frame.pts, frame.time_base = time, Fraction(1, 25)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def sequential(file):
    """Every frame, as [T, C, H, W]."""
    with av.open(io.BytesIO(file)) as container:
        frames = [
            frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0)
        ]
    return np.stack(frames).transpose(0, 3, 1, 2)


def psnr(ours, theirs):
    return 10 * np.log10(255**2 / np.mean((ours.astype(float) - theirs) ** 2))
