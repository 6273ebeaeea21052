"""Decoding audio files: whole ones in every form that programs write, and ones that are not."""

import struct

import numpy as np
import pytest

from npu.errors import InputError
from npu.tasks.audio import clips
from npu.tasks.audio.containers import _frame_bytes
from tests.support.audio import decoded, encoded, noise

SOUND = noise(1.5, 44_100, 2)
WAV, FLAC, MP3 = (encoded(SOUND, 44_100, kind) for kind in ("WAV", "FLAC", "MP3"))
ID3 = b"ID3\4\0\0\0\0\1\0" + b"\xff" * 128
MP3_DELAY = 2 * 1152  # At most what an encoder adds, and only its header tells a decoder to drop.


def with_wav_lengths(riff_bytes, data_bytes):
    sizes = [struct.pack("<I", each) for each in (riff_bytes, data_bytes)]
    return WAV[:4] + sizes[0] + WAV[8:40] + sizes[1] + WAV[44:]


def with_flac_frames(count, data=FLAC):
    return data[:21] + bytes([data[21] & 0xF0]) + struct.pack(">I", count) + data[26:]


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_samples_have_a_full_scale_of_one(subtype):
    clip = decoded(encoded(SOUND, 44_100, subtype=subtype))
    assert (clip.rate, clip.duration_s) == (44_100, 1.5)
    np.testing.assert_allclose(clip.samples, SOUND, atol=2**-7 if "8" in subtype else 2**-15)


@pytest.mark.parametrize(
    ("variant", "plain"),
    [
        (with_wav_lengths(2**32 - 1, 2**32 - 1), WAV),
        (with_wav_lengths(0x7FFF_F024, 0x7FFF_F000), WAV),
        (with_wav_lengths(0, 0), WAV),
        (with_wav_lengths(36, 0), WAV),
        (WAV[:36] + b"LIST\3\0\0\0abc\0" + WAV[36:] + b"id3 \2\0\0\0ab", WAV),
        (with_flac_frames(0), FLAC),
        (ID3 + FLAC, FLAC),
        (FLAC + b"TAG" + bytes(125), FLAC),
        (ID3 + bytes(50) + MP3 + b"TAG" + b"x" * 125, MP3),
        (MP3 + b"APETAGEX" + b"x" * 24, MP3),
    ],
    ids=range(10),
)
def test_a_streamed_or_tagged_file_gives_the_same_samples(variant, plain):
    np.testing.assert_array_equal(decoded(variant).samples, decoded(plain).samples)


@pytest.mark.parametrize(("rate", "channels"), [(44_100, 2), (48_000, 1), (16_000, 2), (8000, 1)])
def test_an_mp3_with_no_length_or_the_wrong_one_is_read_to_its_end(rate, channels):
    sound = np.concatenate([noise(0.5, rate, channels), np.zeros((2 * rate, channels), np.float32)])
    whole = encoded(sound, rate, "MP3")
    streamed = whole[_frame_bytes(whole[:4]) :]
    assert len(decoded(whole).samples) == len(sound)
    assert 0 <= len(decoded(streamed).samples) - len(sound) <= MP3_DELAY
    assert 0 <= len(decoded(whole + ID3 + whole).samples) - 2 * len(sound) <= 2 * MP3_DELAY


def test_a_clip_may_have_no_samples():
    assert decoded(encoded(noise(0))).samples.shape == (0, 1)


@pytest.mark.parametrize("whole", [WAV, FLAC, MP3], ids=["WAV", "FLAC", "MP3"])
def test_a_truncated_file_is_refused_wherever_it_ends(whole):
    for length in (*range(60), *range(60, len(whole), len(whole) // 37), len(whole) - 1):
        with pytest.raises(InputError, match="the audio file"):
            decoded(whole[:length])


def test_an_mp3_that_is_cut_between_frames_is_refused():
    with pytest.raises(InputError, match="truncated, with 0 of"):
        decoded(MP3[: _frame_bytes(MP3[:4])])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\0\0\0\x20ftypM4A " + bytes(99), "is MP4 or M4A; convert it to WAV, FLAC or MP3"),
        (b"\x1aE\xdf\xa3" + bytes(99), "is WebM or Matroska; convert"),
        (encoded(SOUND, 44_100, "OGG"), "is Ogg; convert"),
        (b"https://localhost/speech.wav", "unknown format"),
        (FLAC[:9000] + bytes(99) + FLAC[9099:], "damaged"),
        (MP3[:9000] + b"x" * 2000 + MP3[11_000:], "damaged"),
        (MP3 + encoded(noise(1), 16_000, "MP3"), "changes its sample rate"),
        (encoded(np.float32([0, np.nan]), subtype="FLOAT"), "NaN"),
        (encoded(np.float32([0, -1e30]), subtype="FLOAT"), "too loud"),
        (encoded(noise(0.01, channels=9)), "at most 8 channels, got 9"),
        (encoded(noise(0.01), 999), "from 1000 to 384000 Hz, got 999"),
        (encoded(noise(0.01), 384_001), "got 384001"),
    ],
    ids=range(12),
)
def test_a_file_that_cannot_be_used_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        decoded(data)


@pytest.mark.parametrize(("frames", "message"), [(2**31, "3600 s"), (2**26 + 1, "is 1521 s")])
def test_an_enormous_clip_is_refused_before_its_memory_is_asked_for(frames, message):
    asked = []
    with pytest.raises(InputError, match=message):
        clips.decode_clip(with_flac_frames(frames), lambda result, _: asked.append(result))
    assert asked == [0]


def test_a_clip_with_no_length_is_stopped_at_the_limit():
    hours = with_flac_frames(0, encoded(np.zeros(3_700_000, np.int16), 1000, "FLAC"))
    with pytest.raises(InputError, match="at most 3600 s"):
        decoded(hours)


@pytest.mark.parametrize("data", [with_flac_frames(1000), with_wav_lengths(4036, 4000)], ids=[0, 1])
def test_a_file_that_understates_its_length_is_refused(data):
    with pytest.raises(InputError, match="more samples than"):
        decoded(data)
