"""The public way to profile a model."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.named_axes import all_shapes
from npu.errors import DeviceMemoryError, InputError, check_positive, check_threads, quoted
from npu.files import output_file
from npu.hardware.access.holder import held_clusters
from npu.hardware.spec import format_size
from npu.isa.dtypes import Array
from npu.isa.tile import Shape
from npu.profiling.record import Input, Record, write_record
from npu.profiling.recording.assembly import assemble
from npu.profiling.recording.recorder import Recorder
from npu.profiling.steps import example_feeds
from npu.profiling.views import figures, report, tables, trace
from npu.runtime.execution.load_target import LoadTarget
from npu.runtime.loading.models import ModelSource, open_to_measure, user_options
from npu.runtime.programs.signature import Signature
from npu.runtime.user_files.kernel_lists import KernelList
from npu.runtime.user_files.node_lists import NodeList
from npu.sources.addresses import without_secrets

_RUNS = 3


class Profile:
    """What `npu.profile` returns. Its methods are the commands of `stc prof`."""

    def __init__(self, record: Record) -> None:
        self._record = record

    def summary(self) -> dict[str, Any]:
        """The figures of the whole run, as `stc prof summary --json` gives them."""
        return figures.summary(self._record)

    def detail(self, by: str = "group") -> list[dict[str, Any]]:
        """The figures of each "group", "node" or "operator", as in `stc prof detail --json`."""
        return figures.detail(self._record, by)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file that the commands of `stc prof` read."""
        write_record(Path(path), self._record)

    def dump(self, path: str | os.PathLike[str], clock: str = "card") -> None:
        """Write a trace for Perfetto, on the modelled clock of the "card" or that of the "host"."""
        with output_file(Path(path)) as file:
            file.writelines(trace.chrome_trace(self._record, clock))

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML file."""
        with output_file(Path(path)) as file:
            file.write(report.page(self._record).encode())

    def __str__(self) -> str:
        return "\n".join(tables.summary_lines(self._record))


def profile(
    model: ModelSource,
    inputs: Mapping[str, ArrayLike] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    precision: str | None = None,
    level: int | None = None,
    keep_fp32: NodeList | None = None,
    kernels: KernelList | None = None,
    weights: str | None = None,
    step: str | None = None,
    prompt_tokens: int | None = None,
    batch: int | None = None,
    threads: int | None = None,
    runs: int = _RUNS,
) -> Profile:
    """Run a model, measure it on the host, and model it on one cluster of the card.

    Inputs that are not given are synthetic, at their `shapes`, or else the model's own with the
    lengths that `dims` gives its named axes. After a run to warm up there are `runs` more, and the
    profile is of the one with the median time. The other arguments are those of
    `InferenceSession`, but the default precision is the real card's: "fp16".

    Of a language model it runs one `step` for `batch` sequences: "decode", the default, after a
    prompt of `prompt_tokens`, or the last "prefill" step of that prompt.
    """
    check_positive("runs", runs)
    check_threads(threads)
    given = {name: np.asarray(value) for name, value in (inputs or {}).items()}
    examples = {name: tuple(shape) for name, shape in (shapes or {}).items()}
    known = examples | {name: tensor.shape for name, tensor in given.items()}
    options = user_options(
        precision, level, keep_fp32, kernels, shapes=known, dims=dims, weights=weights
    )
    compiled = open_to_measure(model, options)
    if compiled.decoder:
        if known or dims:
            raise InputError(
                "a language model's inputs are made up: give its step, prompt length and batch, "
                "and no tensors, shapes or lengths"
            )
        spec, count = held_clusters(os.environ)[0].spec, 1 if batch is None else batch
        feeds = example_feeds(compiled, spec, step or "decode", prompt_tokens, count)
        return named_profile(_name(model), compiled, feeds, None, threads, runs, is_made_up=True)
    if (step, prompt_tokens, batch) != (None, None, None):
        raise InputError(
            "a step, a prompt length and a batch are for language models; give this one its "
            "inputs or their shapes"
        )
    complete = all_shapes(compiled.axes, known, options.lengths)
    examples |= {name: shape for name, shape in complete.items() if name not in known}
    return named_profile(_name(model), compiled, given, examples, threads, runs)


def named_profile(
    name: str,
    compiled: CompiledModel,
    given: Mapping[str, Array],
    examples: Mapping[str, Shape] | None = None,
    threads: int | None = None,
    runs: int = _RUNS,
    is_made_up: bool = False,
) -> Profile:
    clusters = held_clusters(os.environ)
    recorder, spec = Recorder(compiled), clusters[0].spec
    with closing(LoadTarget(clusters, threads).load(compiled, recorder.make)) as loaded:
        made_up = _synthetic_inputs(loaded.signature, given, examples or {}, spec.ddr_bytes)
        feeds = {**given, **made_up}
        loaded.signature.check_tensors(feeds)
        try:
            run = recorder.median_run(loaded, feeds, runs)
        except InputError as error:
            if not made_up:
                raise
            names = ", ".join(map(quoted, made_up))
            raise InputError(f"{error}; give real values in place of the made-up {names}") from None
    names_in_order = (each.name for each in loaded.inputs)
    fed = [Input(x, list(feeds[x].shape), is_made_up or x in made_up) for x in names_in_order]
    return Profile(assemble(name, compiled, fed, spec, run))


def _name(model: ModelSource) -> str:
    """The model's name without folders or a URL's signature, since profiles get shared."""
    if not isinstance(model, str | os.PathLike):
        return "model"
    return os.fsencode(Path(without_secrets(os.fspath(model))).name).decode(errors="replace")


def _synthetic_inputs(
    signature: Signature,
    given: Mapping[str, Array],
    shapes: Mapping[str, Sequence[int]],
    ddr_bytes: int,
) -> dict[str, Array]:
    """Floats lie between 0 and 1, and all else is one: that suits most masks, indices and roots."""
    if both := [name for name in shapes if name in given]:
        raise InputError(f"input {quoted(both[0])} has both a tensor and a shape; give only one")
    known = {**signature.fixed_shapes(), **shapes, **{k: v.shape for k, v in given.items()}}
    names = [info.name for info in signature.inputs]
    if known.keys() < set(names):
        info = next(info for info in signature.inputs if info.name not in known)
        raise InputError(f"input {quoted(info.name)} is {info}: give a tensor for it, or its shape")
    signature.check_shapes(known)
    wanted = [info for info in signature.inputs if info.name not in given]
    size_bytes = sum(math.prod(map(int, known[x.name])) * x.dtype.itemsize for x in wanted)
    if size_bytes > ddr_bytes:
        raise DeviceMemoryError(
            f"inputs of these shapes take {format_size(size_bytes)}, and a cluster has "
            f"{format_size(ddr_bytes)} of DDR; use a smaller batch"
        )
    random = np.random.default_rng(0)
    return {
        info.name: np.asarray(random.random(tuple(known[info.name]), np.float32), info.dtype)
        if info.dtype.kind == "f"
        else np.ones(known[info.name], info.dtype)
        for info in wanted
    }
