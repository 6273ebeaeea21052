"""Mixes a clip down to mono and resamples it, on the card, a second at a time.

The filter is that of scipy's `resample_poly`: a sinc of ten zero crossings a side, under a Kaiser
window. Its bank has a phase for each sample of a second, so one program serves every rate.
"""

import math
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from npu.compiler.frontend.common.indices import counting, rows_at
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Input, Scatter
from npu.hardware.access.holder import HeldCluster
from npu.isa import dims
from npu.isa.dtypes import Array, DType
from npu.runtime.device.tensor import DeviceTensor
from npu.runtime.execution.model import LoadedModel
from npu.tasks.audio.clips import Clip

WAVEFORM = "waveform"

_ZERO_CROSSINGS, _KAISER_BETA = 10, 5.0
_BESSEL_TERMS = 13  # The next is below FP32's precision.


def filter_graph(rate: int) -> Graph:
    """`bank` has the weights of each sample of a second, and `starts` the frame just before it."""
    b = Builder("filter bank")
    source = b.emit(Input("source_rate", DType.INT64, (1,)))
    taps = b.emit(Input("taps", DType.INT32, (dims.symbol("taps"),)))
    moments = b.mul(counting(b, rate, DType.INT64), source)
    fractions = b.div(b.cast(b.apply("rem", moments, rate), DType.FP32), rate)
    cutoff = b.apply("min", b.div(rate, b.cast(source, DType.FP32)), 1)
    distances = b.sub(b.cast(taps, DType.FP32), b.reshape(fractions, (rate, 1)))
    crossings = b.apply("abs", b.mul(distances, cutoff))
    angles = b.mul(crossings, math.pi)
    sinc = b.apply("select", b.apply("eq", angles, 0), 1, b.div(b.apply("sin", angles), angles))
    weights = b.mul(sinc, _kaiser(b, b.div(crossings, _ZERO_CROSSINGS)))
    gain = b.mean(b.cast(b.reduce("add", weights, [1]), DType.FP64), [0])
    bank = b.div(weights, b.cast(gain, DType.FP32))
    return Graph(
        (source, taps), {"bank": bank, "starts": b.cast(b.div(moments, rate), DType.INT32)}
    )


def _kaiser(b: Builder, x: Node) -> Node:
    """Not normalised. The Bessel function I0 is a power series in the square of its argument."""
    square = b.mul(b.sub(1, b.mul(x, x)), _KAISER_BETA**2 / 4)
    series = b.constant(0, DType.FP32)
    for term in reversed(range(_BESSEL_TERMS)):
        series = b.add(b.mul(series, square), 1 / math.factorial(term) ** 2)
    return b.apply("select", b.apply("lt", x, 1), series, 0)


def resample_graph(rate: int) -> Graph:
    """Writes one `second` of the waveform, from `samples` in which that starts at `first`."""
    b = Builder("resample")
    frames, channels, width, seconds = map(dims.symbol, ("frames", "channels", "taps", "seconds"))
    inputs = (
        b.emit(Input("samples", DType.FP32, (frames, channels))),
        b.emit(Input("first", DType.INT32, (1,))),
        b.emit(Input("second", DType.INT32, (1,))),
        b.emit(Input("taps", DType.INT32, (width,))),
        b.emit(Input("bank", DType.FP32, (rate, width))),
        b.emit(Input("starts", DType.INT32, (rate,))),
        b.emit(Input(WAVEFORM, DType.FP32, (seconds, rate))),
    )
    samples, first, second, taps, bank, starts, waveform = inputs
    mono = b.reshape(b.mean(samples, [1]), (frames,))
    padded = b.pad_axis(mono, 0, 1, 1, b.constant(0, DType.FP32))  # Silence lies beyond each end.
    places = b.add(b.reshape(b.add(starts, b.add(first, 1)), (rate, 1)), taps)
    places = b.apply("min", b.apply("max", places, 0), b.cast(b.sizes(frames + 1), DType.INT32))
    mixed = b.reduce("add", b.mul(rows_at(b, padded, places, from_end=False), bank), [1])
    updated = b.emit(Scatter(), waveform, second, b.reshape(mixed, (1, rate)))
    return Graph(inputs, {WAVEFORM: updated})


@dataclass(frozen=True)
class Resampler:
    """The two graphs for this `rate`, on the card."""

    rate: int
    filters: LoadedModel
    resample: LoadedModel

    def length(self, clip: Clip) -> int:
        """In samples, once it is resampled."""
        return -(-len(clip.samples) * self.rate // clip.rate)

    def state_bytes(self, clip: Clip) -> int:
        """Of its waveform and its filter bank."""
        return 4 * self.rate * (math.ceil(clip.duration_s) + 2 * self._reach(clip) + 1)

    def _reach(self, clip: Clip) -> int:
        """How many frames on each side have a weight."""
        is_same = clip.rate == self.rate
        return 1 if is_same else math.ceil(_ZERO_CROSSINGS * max(clip.rate / self.rate, 1))

    def steps(
        self, clip: Clip, npc_cluster: HeldCluster, tensors: ExitStack
    ) -> Generator[None, None, DeviceTensor]:
        """Yields after each launch. The waveform, (seconds, rate), is closed by `tensors`.

        Only its first `length` samples are the clip's. The clip must not be empty.
        """
        reach = self._reach(clip)
        taps = np.arange(1 - reach, reach + 1, dtype=np.int32)
        shape = (math.ceil(clip.duration_s), self.rate)
        waveform = DeviceTensor(npc_cluster, DType.FP32, shape, purpose="the clip's waveform")
        tensors.enter_context(closing(waveform))
        with ExitStack() as filters:
            feeds: dict[str, Array] = {"source_rate": np.array([clip.rate], np.int64), "taps": taps}
            made = self.filters.run_on_device(feeds, cluster=npc_cluster)
            bank = {name: filters.enter_context(closing(x)).data for name, x in made.items()}
            for second in range(shape[0]):
                yield
                start = second * clip.rate
                lead = min(reach, start)
                feeds = {
                    "samples": clip.samples[start - lead : start + clip.rate + reach],
                    "first": np.array([lead], np.int32),
                    "second": np.array([second], np.int32),
                    "taps": taps,
                }
                self.resample.run_in_place(feeds | bank, WAVEFORM, waveform)
        return waveform
