"""Whisper's log-mel spectrogram, on the card, as transformers' WhisperFeatureExtractor defines it.

A clip's *levels* are the logarithms of its mel energies. They are made a window's worth at a time.
The *features* of any window are then cut from them, and floored by the loudest of the whole clip.
"""

import math
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

import msgspec
import numpy as np

from npu.compiler.fourier import sides
from npu.compiler.frontend.common.indices import counting, flattened, rows_at
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph
from npu.compiler.ir.primitives import Contract, Fourier, Input, Scatter, Window
from npu.isa import dims
from npu.isa.dtypes import Array, DType
from npu.runtime.device.tensor import DeviceTensor
from npu.runtime.execution.model import LoadedModel
from npu.tasks.audio.resampling import WAVEFORM

_LEVELS = "levels"
_LEAST_LEVEL, _RANGE_OF_LEVELS = -10, 8
_HIGHEST_HZ = 8000
# Slaney's mel scale is linear up to a corner, and logarithmic from there.
_CORNER_HZ, _CORNER_MELS, _LOG_STEP = 1000, 15, math.log(6.4) / 27


class MelSettings(msgspec.Struct, frozen=True):
    """As in preprocessor_config.json."""

    feature_size: Annotated[int, msgspec.Meta(ge=1, le=256)] = 80
    sampling_rate: Annotated[int, msgspec.Meta(ge=8000, le=48_000)] = 16_000
    hop_length: Annotated[int, msgspec.Meta(ge=80, le=2048)] = 160
    chunk_length: Annotated[int, msgspec.Meta(ge=1, le=60)] = 30
    n_fft: Annotated[int, msgspec.Meta(ge=16, le=2048, multiple_of=2)] = 400
    padding_value: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0
    dither: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0
    padding_side: Literal["right"] = "right"

    @property
    def window_samples(self) -> int:
        return self.chunk_length * self.sampling_rate

    @property
    def window_frames(self) -> int:
        return self.window_samples // self.hop_length

    @property
    def frame_s(self) -> float:
        return self.hop_length / self.sampling_rate


def _mel_filters(settings: MelSettings) -> Array:
    """(frequencies, bands): triangles of equal area."""
    highest = _CORNER_MELS + math.log(_HIGHEST_HZ / _CORNER_HZ) / _LOG_STEP
    mels = np.linspace(0, highest, settings.feature_size + 2)
    above = np.exp(_LOG_STEP * (mels - _CORNER_MELS))
    edges = _CORNER_HZ * np.where(mels < _CORNER_MELS, mels / _CORNER_MELS, above)
    hertz = np.linspace(0, settings.sampling_rate // 2, settings.n_fft // 2 + 1)
    triangles = (edges[band : band + 3] for band in range(settings.feature_size))
    return np.stack([np.interp(hertz, x, [0, 2 / (x[2] - x[0]), 0]) for x in triangles], 1)


def levels_graph(settings: MelSettings) -> Graph:
    """Writes one `block` of the levels. A clip shorter than a window is padded with silence."""
    b = Builder("log-mel")
    frames, bands = settings.window_frames, settings.feature_size
    size, hop = settings.n_fft, settings.hop_length
    inputs = (
        b.emit(Input(WAVEFORM, DType.FP32, (dims.symbol("seconds"), settings.sampling_rate))),
        b.emit(Input("length", DType.INT32, (1,))),
        b.emit(Input("block", DType.INT32, (1,))),
        b.emit(Input(_LEVELS, DType.FP32, (dims.symbol("blocks"), frames, bands))),
    )
    waveform, length, block, levels = inputs
    padded, span = b.apply("max", length, settings.window_samples), (frames - 1) * hop + size
    places = b.add(counting(b, span, DType.INT32), b.sub(b.mul(block, frames * hop), size // 2))
    last = b.sub(padded, 1)
    places = b.apply("abs", b.sub(last, b.apply("abs", b.sub(last, places))))  # Reflected.
    inside = b.apply("min", places, b.sub(length, 1))
    found = rows_at(b, flattened(b, waveform), inside, from_end=False)
    samples = b.reshape(b.apply("select", b.apply("lt", places, length), found, 0), (1, span, 1))
    hann = b.constant(np.hanning(size + 1)[:-1, None], DType.FP32)
    framed = b.mul(b.emit(Window((size,), (hop,), (1,)), samples), hann)
    spectra = sides.to_one_side(b, framed, size, partial(b.emit, Fourier()))
    power = b.squeeze(b.reduce("add", b.mul(spectra, spectra), [3]), [3])
    energy = b.emit(Contract(), power, b.constant(_mel_filters(settings), DType.FP32))
    found = b.div(b.apply("log", b.apply("max", energy, 10.0**_LEAST_LEVEL)), math.log(10))
    numbers = b.add(counting(b, frames, DType.INT32, 1), b.mul(block, frames))
    found = b.apply("select", b.apply("lt", numbers, b.div(padded, hop)), found, _LEAST_LEVEL)
    return Graph(inputs, {_LEVELS: b.emit(Scatter(), levels, block, found)})


def features_graph(settings: MelSettings) -> Graph:
    """The `features` of the window that starts at the frame `seek`, and its `loudest` level."""
    b = Builder("features")
    frames, bands = settings.window_frames, settings.feature_size
    inputs = (
        b.emit(Input(_LEVELS, DType.FP32, (dims.symbol("blocks"), frames, bands))),
        b.emit(Input("length", DType.INT32, (1,))),
        b.emit(Input("seek", DType.INT32, (1,))),
    )
    levels, length, seek = inputs
    count = b.apply("max", b.div(length, settings.hop_length), frames)
    numbers = b.add(counting(b, frames, DType.INT32), seek)
    own = rows_at(b, flattened(b, levels, 2), b.apply("min", numbers, b.sub(count, 1)), False)
    floor = b.sub(b.reduce("max", b.reduce("max", levels, [1, 2]), [0]), _RANGE_OF_LEVELS)
    scaled = b.div(b.add(b.apply("max", own, floor), 4), 4)
    features = b.apply("select", b.reshape(b.apply("lt", numbers, count), (frames, 1)), scaled, 0)
    outputs = {
        "features": b.transpose(features, (0, 2, 1)),
        "loudest": b.reduce("max", own, [0, 1]),
    }
    return Graph(inputs, outputs)


@dataclass(frozen=True)
class LogMel:
    """The two graphs for these `settings`, on the card. A `length` is a waveform's, in samples."""

    settings: MelSettings
    levels: LoadedModel
    features: LoadedModel

    def steps(
        self, waveform: DeviceTensor, length: int, tensors: ExitStack
    ) -> Generator[None, None, DeviceTensor]:
        """Yields before each launch. The levels are closed by `tensors`."""
        frames = self.settings.window_frames
        blocks = max(math.ceil(length // self.settings.hop_length / frames), 1)
        shape = (blocks, frames, self.settings.feature_size)
        levels = DeviceTensor(waveform.cluster, DType.FP32, shape, purpose="the clip's spectrogram")
        tensors.enter_context(closing(levels))
        for block in range(blocks):
            yield
            feeds = {WAVEFORM: waveform.data, **_scalars(length=length, block=block)}
            self.levels.run_in_place(feeds, _LEVELS, levels)
        return levels

    def window(self, levels: DeviceTensor, length: int, seek: int) -> tuple[DeviceTensor, float]:
        """The features, (1, bands, frames), and the loudest level among them."""
        made = self.features.run_on_device({_LEVELS: levels, **_scalars(length=length, seek=seek)})
        with closing(made["loudest"]) as loudest:
            return made["features"], loudest.data.item()


def _scalars(**values: int) -> Mapping[str, Array]:
    return {name: np.array([value], np.int32) for name, value in values.items()}
