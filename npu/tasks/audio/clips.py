"""Decodes an audio file with libsndfile, within limits. It runs in the pool of decoders."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import soundfile
from numpy.typing import NDArray

from npu.errors import InputError, plain
from npu.tasks.audio.containers import damaged, whole_file, without_flac_length

MAX_CLIP_S = 3600
MAX_CHANNELS = 8
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1000, 384_000
MAX_SAMPLES = 1 << 27  # Of all channels together.

_BLOCK_FRAMES = 1 << 16
_UNKNOWN_FRAMES = 2**63 - 1
_LOUDEST = 2.0**31  # Some programs write floats on the scale of integers.


@dataclass(frozen=True)
class Clip:
    """`samples` is (frames, channels), with a full scale of one."""

    samples: NDArray[np.float32]
    rate: int

    @property
    def duration_s(self) -> float:
        return len(self.samples) / self.rate


class _Stream(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Or soundfile would seek after each read, which fails in a FLAC file with no length."""
        return False


def decode_clip(data: bytes, reserve: Callable[[int, int], None]) -> Clip:
    """`reserve` is told the bytes of the result and of all else, before they are allocated."""
    reserve(0, copies_bytes := 3 * len(data))
    data = whole_file(data)
    try:
        with _Stream(io.BytesIO(data)) as file:
            rate, channels, frames = file.samplerate, file.channels, file.frames
            _check_format(rate, channels)
            frames = _counted(file) if frames == _UNKNOWN_FRAMES else frames
        _check_length(frames, rate, channels)
        reserve(4 * frames * channels, copies_bytes)
        with _Stream(io.BytesIO(without_flac_length(data))) as file:
            samples = file.read(out=np.empty((frames + 1, channels), np.float32))
    except soundfile.LibsndfileError as error:
        raise damaged(plain(error.error_string.removeprefix("Error : ").rstrip("."))) from None
    if len(samples) < frames:
        raise damaged(f"it is truncated, with {len(samples)} of {frames} samples")
    if len(samples) > frames:
        raise damaged("it has more samples than its header says")
    if not -_LOUDEST <= samples.min(initial=0) <= samples.max(initial=0) <= _LOUDEST:
        raise damaged("a sample is NaN, infinite or far too loud")
    return Clip(samples, rate)


def _counted(file: _Stream) -> int:
    frames, block = 0, np.empty((_BLOCK_FRAMES, file.channels), np.float32)
    while count := len(file.read(out=block)):
        _check_length(frames := frames + count, file.samplerate, file.channels)
    return frames


def _check_format(rate: int, channels: int) -> None:
    if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        raise InputError(
            f"expected a sample rate from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz, got {rate}"
        )
    if channels > MAX_CHANNELS:
        raise InputError(f"expected audio of at most {MAX_CHANNELS} channels, got {channels}")


def _check_length(frames: int, rate: int, channels: int) -> None:
    if frames > MAX_CLIP_S * rate:
        raise InputError(f"expected at most {MAX_CLIP_S} s of audio, got more; split the file")
    if frames * channels > MAX_SAMPLES:
        raise InputError(
            f"expected at most {MAX_SAMPLES} samples, which is {MAX_SAMPLES // channels // rate} s "
            "of this audio, got more; convert it to mono at 16 kHz, or split it"
        )
