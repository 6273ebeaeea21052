"""Compiles a model ahead of time, with a scheduled program for the shapes that it expects."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.named_axes import all_shapes
from npu.compiler.multicluster.cuts import FILLS
from npu.compiler.options import CompileOptions
from npu.errors import DeviceMemoryError
from npu.hardware.spec import STCP920
from npu.isa.verification.verifier import verify
from npu.progress import working_on
from npu.runtime.loading.calibration import Samples, observe_ranges
from npu.runtime.loading.models import ModelSource, open_model, user_options
from npu.runtime.programs.cache import is_too_large_to_schedule
from npu.runtime.programs.signature import Signature
from npu.runtime.user_files.kernel_lists import KernelList
from npu.runtime.user_files.node_lists import NodeList


def compile(
    model: ModelSource,
    precision: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    keep_fp32: NodeList | None = None,
    watch: Sequence[str] = (),
    calibration: Samples | None = None,
    level: int | None = None,
    kernels: KernelList | None = None,
    weights: str | None = None,
) -> CompiledModel:
    """Compile a model, to `save` as a .stcm file. Only calibration needs a card.

    The result takes every shape that the model does. It includes a scheduled program for `shapes`,
    or for the model's own if those are static. `dims` sets named axes in the inputs that `shapes`
    leaves out. The precision "int8" needs `calibration`: sample inputs, as an .npz file, a dict of
    arrays or a list of such dicts. `level` is the optimisation level, 0 to 3. `kernels` are the
    custom kernels for its custom operators, and are stored in it as data. `weights` quantises a
    language model's weights to "int8" or "int4".
    """
    observe = None if calibration is None else partial(observe_ranges, calibration)
    options = user_options(precision, level, keep_fp32, kernels, watch, shapes, dims, weights)
    options = replace(options, calibration=observe)
    return with_program(open_model(model, options, self_contained=True), options)


def with_program(compiled: CompiledModel, options: CompileOptions) -> CompiledModel:
    """Add a scheduled program for the options' shapes, or the model's own if those are static."""
    if compiled.decoder:  # One looped program serves all its steps.
        return compiled
    examples = all_shapes(compiled.axes, options.shapes, options.lengths)
    signature = Signature(compiled.graph)
    if not examples and len(signature.fixed_shapes()) < len(signature.inputs):
        return compiled
    sizes = signature.check_shapes(examples)
    if not compiled.graph.is_straight_line:  # Its data decides which programs it needs.
        return compiled
    if not examples and is_too_large_to_schedule(compiled.graph):
        return compiled
    try:
        with working_on("Compiling the program for these shapes"):
            program = compiled.lower(dict(sizes), STCP920)
    except DeviceMemoryError:
        if len(compiled.weights) > FILLS[0] * STCP920.ddr_bytes:
            return compiled  # It is for `clusters=N`, which makes a program for each part.
        raise
    verify(program)
    others = (each for each in compiled.programs if each.inputs != program.inputs)
    return replace(compiled, programs=(*others, program))
