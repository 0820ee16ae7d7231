"""Clips from real encoders, and what soundfile alone makes of them."""

import io
import re

import numpy as np
import soundfile

from batchwire_service.media.audio.ogg import _checksum

# The format and subtype of each codec.
CODECS = {
    "wav": ("WAV", "PCM_16"),
    "float": ("WAV", "FLOAT"),
    "gsm": ("WAV", "GSM610"),
    "rf64": ("RF64", "PCM_24"),
    "flac": ("FLAC", "PCM_16"),
    "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "aiff": ("AIFF", "PCM_16"),
    "au": ("AU", "PCM_16"),
    "caf": ("CAF", "PCM_16"),
    "w64": ("W64", "PCM_16"),
    "sphere": ("NIST", "PCM_16"),
}


def noise(frames, channels=1, seed=0):
    return np.random.default_rng(seed).uniform(-0.4, 0.4, (frames, channels)).astype(np.float32)


def encode(samples, codec="wav", rate=16_000, **options):
    (kind, subtype), file = CODECS[codec], io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind, **options)
    return file.getvalue()


def retimed(ogg, shift, pages=slice(None)):
    """With the times of some pages of sound moved, as a remuxer may leave them."""
    data, starts = bytearray(ogg), [found.start() for found in re.finditer(b"OggS", ogg)]
    for start, end in list(zip(starts, [*starts[1:], len(ogg)], strict=True))[2:][pages]:
        time = int.from_bytes(data[start + 6 : start + 14], "little") + shift
        data[start + 6 : start + 14] = time.to_bytes(8, "little")
        data[start + 22 : start + 26] = _checksum(memoryview(data)[start:end])
    return bytes(data)


def reference(data):
    with soundfile.SoundFile(io.BytesIO(data)) as file:
        return file.read(file.frames, "float32", always_2d=True)
