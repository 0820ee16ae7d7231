"""Decoding one clip: every codec, crops, damage, and headers that lie."""

import io
import re
import struct
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr

from batchwire_service.config.audio import AudioSettings
from batchwire_service.media.audio.clip import Clip
from batchwire_service.media.audio.decoding import AudioDecoder
from batchwire_service.media.errors import BadMediaError
from support.clips import CODECS, encode, noise, reference, retimed

SEEDS = [0, 2**64 - 1, *(2**64 * share // 100 for share in (1, 23, 48, 77, 91, 97))]
ID3_V1 = b"TAG" + b"x" * 125
ID3_V2 = b"ID3\4\0\0\0\0\1\2" + b"\xff" * 130
# A header, one item and a footer, which differ in a flag.
APE = b"\2\0\0\0\0\0\0\0Title\0hi".join(
    struct.pack("<8s4I8x", b"APETAGEX", 2000, 48, 1, flags) for flags in (0xA << 28, 0x8 << 28)
)


def decode(data, seed=None, max_bytes=2**28, **settings):
    decoder = AudioDecoder(AudioSettings(**settings), max_bytes)
    with decoder.open(memoryview(data)) as clip:
        return decoder.decode(clip, seed)


def refusal(data):
    """Checking and decoding must agree."""
    with pytest.raises(BadMediaError) as checked:
        AudioDecoder(AudioSettings(), 2**28).check(memoryview(data), lambda: None)
    with pytest.raises(BadMediaError) as decoded:
        decode(data)
    assert str(checked.value) == str(decoded.value)
    return str(checked.value)


def patched(data, at, number, size=4, order="little"):
    return data[:at] + number.to_bytes(size, order) + data[at + size :]


def without_tag(mp3):
    """The encoder's first packet is its Xing tag."""
    return mp3[mp3.index(mp3[:2], mp3.index(b"LAME")) :]


@pytest.fixture(scope="module")
def long():
    """Of several blocks, Ogg pages and FLAC frames."""
    return {codec: encode(noise(150_000), codec) for codec in CODECS}


@pytest.mark.parametrize("codec", CODECS)
def test_a_clip_has_the_samples_that_soundfile_reads_at_once(long, codec):
    samples = decode(long[codec])
    assert samples.dtype == np.float32
    np.testing.assert_array_equal(samples, reference(long[codec]))


@pytest.mark.parametrize("codec", ["wav", "flac", "ogg", "mp3"])
def test_channels_are_averaged_or_kept(codec):
    data = encode(noise(5000, 2), codec)
    np.testing.assert_array_equal(decode(data, mono=False), reference(data))
    np.testing.assert_allclose(decode(data)[:, 0], reference(data).mean(1), atol=1e-7)


@pytest.mark.parametrize(
    ("rate", "frames"), [(44_100, 70_001), (8000, 70_000), (32_000, 4001), (16_001, 40_000)]
)
def test_resampling_in_blocks_matches_soxr_and_so_do_its_crops(rate, frames):
    samples = noise(frames, 2)
    data, settings = encode(samples, "float", rate), {"sample_rate": 16_000, "mono": False}
    whole = soxr.resample(samples, rate, 16_000)
    np.testing.assert_allclose(decode(data, **settings), whole, atol=1e-6)
    for seed in SEEDS:
        start = seed * (len(whole) - 799) >> 64
        crop = decode(data, seed, max_seconds=0.05, **settings)
        np.testing.assert_allclose(crop, whole[start : start + 800], atol=1e-6)


def test_a_clip_is_never_resampled_to_nothing():
    assert decode(encode(noise(1), rate=48_000), sample_rate=8000).shape == (1, 1)


def test_where_a_seed_crops_never_changes():
    ramp = encode(np.arange(1000, dtype=np.float32), "float", 1000)
    seeds = None, 0, 0x3C6EF372FE94F82A, 2**63, 2**64 - 1
    assert [decode(ramp, seed, max_seconds=0.1)[0, 0] for seed in seeds] == [0, 0, 212, 450, 900]
    assert len(decode(ramp, 2**63, max_seconds=2)) == 1000


def assert_crops_are_exact(data):
    whole = decode(data)
    for seed in SEEDS:
        crop = decode(data, seed, max_seconds=0.05)
        start = seed * (len(whole) - len(crop) + 1) >> 64
        np.testing.assert_allclose(crop, whole[start : start + len(crop)], atol=1e-6)


@pytest.mark.parametrize("codec", CODECS)
def test_a_crop_is_that_part_of_the_whole(long, codec):
    assert_crops_are_exact(long[codec])


@pytest.mark.parametrize(("rate", "channels"), [(8000, 2), (24_000, 1), (48_000, 2)])
def test_mp3_crops_are_exact_and_quiet_when_packets_share_their_bytes(rate, channels, capfd):
    bursts = noise(120_000, channels) * (np.arange(120_000) % 9000 < 3000)[:, None]
    data = encode(bursts, "mp3", rate, compression_level=0.9, bitrate_mode="AVERAGE")
    for each in data, without_tag(data):
        assert_crops_are_exact(each)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("codec", ["wav", "flac", "mp3"])
def test_a_crop_does_not_decode_what_comes_before_it(long, codec, monkeypatch):
    counts, read = [], soundfile.SoundFile.read

    def counted(*arguments, **options):
        counts.append(len(block := read(*arguments, **options)))
        return block

    monkeypatch.setattr(soundfile.SoundFile, "read", counted)
    decode(long[codec], 2**64 - 1, max_seconds=0.05)
    assert 800 <= sum(counts) < 60_000


@pytest.mark.parametrize("codec", ["ogg", "opus"])
def test_an_ogg_crop_does_not_go_by_the_times_of_pages(long, codec):
    data = retimed(long[codec], 48, slice(1, -1))
    crop = decode(data, 2**63, max_seconds=0.05)
    np.testing.assert_array_equal(crop, reference(long[codec])[74_600:75_400])


@pytest.mark.parametrize("shift", [16, 30_000, -3000])
def test_vorbis_is_as_long_as_its_samples_whatever_its_times_say(long, shift):
    data, clean = retimed(long["ogg"], shift, slice(1, None)), reference(long["ogg"])
    np.testing.assert_array_equal(decode(data), clean)
    assert (
        AudioDecoder(AudioSettings(), 2**28).check(memoryview(data), lambda: None).frames == 150_000
    )
    slower = soxr.resample(clean, 16_000, 8000)
    np.testing.assert_allclose(decode(data, sample_rate=8000), slower, atol=1e-6)
    end = min(150_000, 150_000 + shift)
    np.testing.assert_array_equal(decode(data, 2**64 - 1, max_seconds=0.05), clean[end - 800 : end])


def test_an_ogg_whose_times_run_too_far_behind_is_refused_with_the_remedy(long):
    opus = retimed(long["opus"], -9600, slice(0, 1))
    for data in opus, retimed(long["ogg"], -140_000, slice(-1, None)):
        assert re.search("timestamps disagree with its samples.*ffmpeg", refusal(data))


@pytest.mark.parametrize("codec", CODECS)
def test_a_file_that_is_cut_anywhere_is_refused(long, codec):
    data = long[codec]
    for size in len(data) // 2 + 1, len(data) - 9:
        assert "cut short" in refusal(data[:size])
    for size in range(0, 100, 3):
        refusal(data[:size])


@pytest.mark.parametrize("codec", ["flac", "ogg", "opus", "mp3"])
def test_a_hole_is_refused(long, codec):
    assert "damaged" in refusal(patched(long[codec], len(long[codec]) // 2, 0, 900))


def test_a_wrong_bit_in_the_last_ogg_page_is_refused(long):
    assert refusal(patched(long["ogg"], -20, long["ogg"][-20] ^ 1, 1)) == "it is damaged"


def test_files_without_usable_samples_are_refused():
    assert refusal(b"") == "it is empty"
    assert refusal(encode(noise(0))) == "it has no samples"
    assert "NaN" in refusal(encode(np.array([0, np.nan], np.float32), "float"))
    assert re.search("libsndfile does not read.*ffmpeg", refusal(b"<html>Not found</html>"))
    with pytest.raises(BadMediaError, match="rate of 1 Hz is too far"):
        decode(encode(noise(9), rate=1), sample_rate=16_000)


@pytest.mark.parametrize("codec", ["wav", "flac", "ogg", "mp3", "aiff", "au", "w64"])
def test_tags_around_a_file_change_nothing(long, codec):
    for tagged in ID3_V2 + long[codec] + ID3_V1, APE + long[codec] + APE + ID3_V1:
        np.testing.assert_array_equal(decode(tagged), reference(long[codec]))


@pytest.mark.parametrize("trailer", [ID3_V1, APE, APE + ID3_V1], ids=["id3", "ape", "both"])
def test_tags_may_follow_a_flac_that_has_no_count(trailer):
    data = encode(noise(5000), "flac")
    np.testing.assert_array_equal(decode(patched(data, 22, 0) + trailer), reference(data))


def test_an_mp3_that_starts_in_a_packet_is_refused_with_the_remedy(long):
    assert "ffmpeg" in refusal(long["mp3"][5001:])


@pytest.mark.parametrize("kind", sorted(soundfile.available_formats().keys() - {"RAW", "SD2"}))
@pytest.mark.parametrize("endian", ["FILE", "BIG", "LITTLE"])
def test_what_soundfile_writes_is_read_and_is_refused_once_cut(kind, endian):
    if not soundfile.check_format(kind, endian=endian):
        endian = "FILE"
    soundfile.write(file := io.BytesIO(), noise(3000), 16_000, format=kind, endian=endian)
    data = file.getvalue()
    np.testing.assert_array_equal(decode(data), reference(data))
    # These have no length in their headers.
    if kind not in ("IRCAM", "PAF", "PVF", "XI"):
        for size in len(data) // 2, len(data) * 3 // 4 + 1, len(data) - 4:
            refusal(data[:size])


def test_a_codec_that_libsndfile_cannot_seek_in_is_cropped():
    soundfile.write(file := io.BytesIO(), noise(3000), 16_000, "DWVW_16", format="AIFF")
    assert_crops_are_exact(file.getvalue())


@pytest.mark.parametrize(
    ("header", "size", "frames"),
    [("fffd84c0", 384, 1152), ("ffff84c0", 256, 384), ("fffb04c0", 300, 1152)],
    ids=["layer 2", "layer 1", "free bit rate"],
)
def test_other_mpeg_packets_are_counted(header, size, frames):
    data = bytes.fromhex(header).ljust(size, b"\0") * 40
    assert len(decode(data)) == 40 * frames
    assert len(decode(data, 2**63, max_seconds=0.05)) == 2400
    assert refusal(data[:-7]) == "it is cut short"


def test_mp3_inside_a_wav_is_read(long):
    form = struct.pack("<4sI2H2I2H", b"fmt ", 16, 0x55, 1, 16_000, 0, 1, 0)
    data = b"RIFF\0\0\0\0WAVE" + form + b"data" + struct.pack("<I", len(long["mp3"])) + long["mp3"]
    np.testing.assert_array_equal(decode(data), reference(long["mp3"]))


@pytest.mark.parametrize(
    ("codec", "after", "size", "width", "order"),
    [
        ("aiff", b"SSND", 0, 4, "big"),  # ffmpeg
        ("aiff", b"SSND", 0x7F000008, 4, "big"),  # sox
        ("au", b".snd\0\0\0\x18", 2**32 - 2, 4, "big"),  # arecord
        ("caf", b"data", 2**64 - 1, 8, "big"),  # ffmpeg
        ("w64", bytes.fromhex("64617461f3acd3118cd100c04f8edb8a"), 2**63 - 1, 8, "little"),
    ],
)
def test_other_files_that_were_written_to_a_pipe_are_read(long, codec, after, size, width, order):
    piped = patched(long[codec], long[codec].index(after) + len(after), size, width, order)
    np.testing.assert_array_equal(decode(piped), reference(long[codec]))


def test_headers_that_libsndfile_repeats_in_a_pipe_are_not_taken_for_samples():
    header = patched(encode(noise(0), "w64"), 96, 23)  # As from sox.
    assert "header recurs" in refusal(header + encode(noise(99), "w64") + header)


@pytest.mark.parametrize("size", [100_000_000, 1_234_567_890, 2_000_100_000])
def test_the_start_of_a_large_wav_is_not_taken_for_a_piped_one(long, size):
    assert refusal(patched(long["wav"], 40, size)) == "it is cut short"


def test_floats_keep_their_values_and_integers_are_scaled_by_their_type():
    loud = np.array([[-30_000.5], [1e-9], [2]], np.float32)
    np.testing.assert_array_equal(decode(encode(loud, "float")), loud)
    steps = encode(np.array([-32_768, 1, 16_384], np.int16), "aiff")
    assert decode(steps)[:, 0].tolist() == [-1, 2**-15, 0.5]


def test_channels_that_cancel_are_refused_only_if_they_are_mixed():
    def check(samples, **settings):
        return AudioDecoder(AudioSettings(**settings), 2**28).check(
            memoryview(encode(samples)), bool
        )

    sound = noise(70_000)
    with pytest.raises(BadMediaError, match=r"cancel each other.*mono = false"):
        check(sound * [1, -1])
    assert check(sound * [1, -1], mono=False).channels == 2
    late = np.concatenate([sound * [1, -1], sound * [1, 1]])
    for kept in sound * [0, 0], sound * [0.001, 0], late:
        assert check(kept).frames == len(kept)


def test_an_rf64_that_was_written_to_a_pipe_is_read_to_its_end(long):
    piped = patched(long["rf64"], long["rf64"].index(b"ds64") + 8, 0, 24)
    np.testing.assert_array_equal(decode(piped), reference(long["rf64"]))


@pytest.mark.parametrize("size", [0, 10**9 - 36, 2 * 10**9, 0x7FFFF000, 2**31, 0xFFFFFFFF])
def test_a_wav_that_was_written_to_a_pipe_is_read_to_its_end(long, size):
    piped = patched(patched(long["wav"], 40, size), 4, min(size + 36, 2**32 - 1))
    for trailer in b"", ID3_V1:
        np.testing.assert_array_equal(decode(piped + trailer), reference(long["wav"]))


def test_a_wav_may_go_on_with_chunks_but_not_with_samples(long):
    assert len(decode(long["wav"] + b"LIST\4\0\0\0INFO")) == 150_000
    assert "past the end" in refusal(patched(long["wav"], 40, 2000))


def test_the_count_of_a_flac_may_be_missing_but_not_wrong(long):
    def counting(frames):
        return patched(long["flac"], 22, frames, order="big")

    np.testing.assert_array_equal(decode(counting(0)), reference(long["flac"]))
    assert_crops_are_exact(counting(0))
    assert "past the end" in refusal(counting(100_000))
    assert "cut short" in refusal(counting(200_000))


def test_an_mp3_with_no_count_or_too_low_a_one_is_read_to_its_end():
    """Its loud first packet is larger than the rest, so that libsndfile guesses too few."""
    data = encode(np.concatenate([noise(4000), np.zeros((60_000, 1)), noise(4000)]), "mp3")
    assert len(reference(without_tag(data))) < 60_000
    for lying in without_tag(data), patched(data, data.index(b"Xing") + 8, 9, order="big"):
        # The encoder's and the decoder's delays are no longer known, and stay in.
        np.testing.assert_allclose(decode(lying)[1105:69_105], reference(data), atol=1e-6)


def test_joined_files_are_read_whole_or_refused(long):
    joined = long["mp3"] + ID3_V1 + ID3_V2 + long["mp3"]
    assert 300_000 < len(decode(joined)) < 306_000
    assert_crops_are_exact(joined)
    np.testing.assert_array_equal(decode(long["mp3"] + APE + long["mp3"]), decode(joined))
    assert "change on the way" in refusal(long["mp3"] + encode(noise(5000), "mp3", 8000))
    assert "several Ogg streams" in refusal(long["ogg"] + encode(noise(5000), "ogg"))


def test_a_small_file_that_decodes_to_much_is_refused_or_cropped_in_little_memory():
    silence = encode(np.zeros(4_000_000, np.int16), "flac")
    with pytest.raises(BadMediaError, match=r"15.26 MiB, more than `max_row_size`.*max_seconds"):
        decode(silence, max_bytes=2**20)
    decoder = AudioDecoder(AudioSettings(sample_rate=48_000, max_seconds=1), 2**20)
    tracemalloc.start()
    try:
        shape = decoder.check(memoryview(silence), lambda: None)
        assert len(decoder.decode(Clip(memoryview(silence)), 2**63)) == shape.frames == 48_000
        assert tracemalloc.get_traced_memory()[1] < shape.working_bytes
    finally:
        tracemalloc.stop()
