"""INT8 calibration: finds the ranges of activations by running samples on the card in FP32."""

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.edge import NO_EDGE, Edge
from npu.compiler.ir.graph import Graph
from npu.compiler.passes.pack_weights import pack_panels, pool_constants
from npu.compiler.passes.quantisation.quantise import ACTIVATION_STEPS
from npu.errors import InputError, TiedAxesError, quoted
from npu.hardware.access.holder import held_clusters
from npu.isa.dtypes import Array
from npu.progress import working_on
from npu.runtime.execution.load_target import LoadTarget
from npu.runtime.programs.cache import make_program
from npu.runtime.programs.signature import Signature, TensorInfo
from npu.runtime.user_files.tensor_files import read_typed_inputs

logger = logging.getLogger(__name__)

Feeds = Mapping[str, ArrayLike]
Samples = str | os.PathLike[str] | Feeds | Sequence[Feeds]

# A float's bin is its top 16 bits, so bins are under 1% wide and need no range to start from.
_BINS = 1 << 16
_CLIP_FRACTIONS = np.geomspace(1, 1 / 32, 41)


def observe_ranges(
    samples: Samples, graph: Graph, *, edge: Edge = NO_EDGE
) -> dict[str, tuple[float, float]]:
    """For each of the graph's outputs, the range that 8 bits should cover."""
    try:
        signature = Signature(graph, edge)
        runs = [run for feeds in _read(samples, signature) for run in sample_runs(feeds, signature)]
        if not runs:
            raise InputError("there are no samples")
        for feeds in runs:
            signature.check_tensors(feeds)
        counts = _histograms(graph, edge, runs) if graph.outputs else {}
    except InputError as error:
        kind = TiedAxesError if isinstance(error, TiedAxesError) else InputError
        raise kind(f"calibration: {error}") from None
    if not counts:
        logger.warning("calibration: the model has no product of float weights to put in INT8")
    return {name: best_range(each) for name, each in counts.items()}


def _read(samples: Samples, signature: Signature) -> list[dict[str, Array]]:
    if isinstance(samples, str | os.PathLike):
        return [
            read_typed_inputs([str(Path(samples))], {x.name: x.dtype for x in signature.inputs})
        ]
    batches = [samples] if isinstance(samples, Mapping) else samples
    if not isinstance(batches, Sequence) or not all(isinstance(x, Mapping) for x in batches):
        raise InputError("give a path, a dict of arrays by input name, or a list of such dicts")
    try:
        return [{name: np.asarray(x) for name, x in each.items()} for each in batches]
    except ValueError as error:
        raise InputError(f"a sample is not an array: {error}") from None


def sample_runs(feeds: dict[str, Array], signature: Signature) -> Iterator[dict[str, Array]]:
    """Split samples along the first axis into runs. Those that cannot be split are one run."""
    inputs = {info.name: info for info in signature.inputs}
    if feeds.keys() != inputs.keys():
        yield feeds
        return
    stacked = all(x.ndim == len(inputs[name].shape) + 1 for name, x in feeds.items())
    size = 1 if stacked else _batch_size(list(inputs.values()))
    lengths = {x.shape[:1] for x in feeds.values()}
    if stacked and len(lengths) > 1:
        counted = ", ".join(f"{len(x)} of {quoted(name)}" for name, x in feeds.items())
        raise InputError(f"every input needs as many samples, but there are {counted}")
    if not size or len(lengths) != 1 or not (length := lengths.pop()):
        yield feeds
        return
    for start in range(0, length[0], size):
        part = start if stacked else slice(start, start + size)
        yield {name: x[part, ...] for name, x in feeds.items()}


def _batch_size(inputs: Sequence[TensorInfo]) -> int | None:
    """How many samples a run takes, or None if the inputs have no common batch axis."""
    if not inputs or not all(info.shape for info in inputs):
        return None
    fixed = {size for info in inputs if isinstance(size := info.shape[0], int)}
    if fixed:
        return fixed.pop() if len(fixed) == 1 else None
    return 1 if any(len(info.shape) > 1 for info in inputs) else None


def _histograms(graph: Graph, edge: Edge, runs: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    counts = {name: np.zeros(_BINS, np.int64) for name in graph.outputs}
    compiled = CompiledModel(*pool_constants(pack_panels(graph)), "fp32", edge=edge)
    make = partial(make_program, compiled, "jit")
    model = LoadTarget(held_clusters(os.environ)).load(compiled, make, looped=True)
    with closing(model), working_on("Calibrating") as tell:
        for number, feeds in enumerate(runs, 1):
            tell(f"run {number} of {len(runs)}")
            for name, values in model.run(feeds).items():
                counts[name] += histogram(values)
    return counts


def histogram(values: Array) -> Array:
    return np.bincount(values.ravel().view(np.uint32) >> 16, minlength=_BINS)


def best_range(counts: Array) -> tuple[float, float]:
    """The range with the least squared error: a narrow one clips more, a wide one is coarser."""
    bins = np.flatnonzero(counts).astype(np.uint32)
    bins = bins[bins & 0x7FFF != 0]  # Every range holds zero exactly.
    if (bins & 0x7F80 == 0x7F80).any():  # The exponent of infinities and NaNs.
        return -math.inf, math.inf
    values = (bins << 16 | 0x8000).view(np.float32).astype(np.float64)
    lows, highs = values.min(initial=0) * _CLIP_FRACTIONS, values.max(initial=0) * _CLIP_FRACTIONS
    below = np.maximum(lows[:, None] - values, 0) ** 2 @ counts[bins]
    above = np.maximum(values - highs[:, None], 0) ** 2 @ counts[bins]
    steps = (highs - lows[:, None]) / ACTIVATION_STEPS
    errors = below[:, None] + above + steps**2 / 12 * counts[bins].sum()
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[low]), float(highs[high])
