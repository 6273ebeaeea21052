"""A compiled model: the graph and weights that every shape shares, and some programs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx
from pydantic import ConfigDict, TypeAdapter, ValidationError

from npu.compiler import graph_format
from npu.compiler.frontend.importer import import_model
from npu.compiler.graph import Graph
from npu.compiler.lowering import lower
from npu.compiler.names import check_tensors, kept_in_fp32, results_of
from npu.compiler.options import DEFAULT_LEVEL, LEVELS, PRECISIONS, CompileOptions
from npu.compiler.passes.common_subexpressions import merge_common_subexpressions
from npu.compiler.passes.dequantise import expand_dequantisations
from npu.compiler.passes.fold_batch_norms import fold_batch_norms
from npu.compiler.passes.pack_weights import pack_panels, pool_constants
from npu.compiler.passes.precision import before_byte_products, store_in_fp16
from npu.compiler.passes.quantise import quantise_products
from npu.compiler.passes.sink_views import sink_views
from npu.compiler.stages import Stages, find_stages
from npu.errors import InputError
from npu.hardware.spec import CardSpec
from npu.isa import stcm
from npu.isa.dtypes import Array
from npu.isa.program import Program

# Programs are a cache. Raise this number whenever the instruction set changes its form or meaning,
# or a fault in lowering is mended: stored programs are then ignored and made again.
_PROGRAMS_SECTION = "programs.4"
_PROGRAMS = TypeAdapter(
    tuple[Program, ...], config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
)


@dataclass(frozen=True, eq=False)
class CompiledModel:
    """What `npu.compile` returns. Only `save`, `precision` and `level` are public."""

    graph: Graph
    weights: Array
    precision: str
    programs: tuple[Program, ...] = ()
    level: int = DEFAULT_LEVEL

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .stcm file. If that fails, whatever was at `path` stays as it was."""
        sections: dict[str, bytes | Array] = {
            "precision": self.precision.encode(),
            "level": b"%d" % self.level,
            "graph": graph_format.encode(self.graph),
            "weights": self.weights,
            _PROGRAMS_SECTION: _PROGRAMS.dump_json(self.programs),
        }
        stcm.write(Path(path), sections)

    @cached_property
    def stages(self) -> Stages:
        return find_stages(self.graph)

    def lower(
        self, sizes: Mapping[str, int], spec: CardSpec, half: bool = True, segment: int = 0
    ) -> Program:
        graph = self.stages.segments[segment].graph
        return lower(graph, sizes, spec, len(self.weights), half, self.level)

    def __repr__(self) -> str:
        return f"<compiled {self.precision} model of {len(self.graph.nodes)} primitives>"


def compile_onnx(model: onnx.ModelProto, options: CompileOptions) -> CompiledModel:
    precision = options.chosen_precision
    if precision == "int8" and not options.calibration:
        raise InputError(
            "int8 needs samples: make a .stcm file with `stc compile --precision int8 "
            "--calibration samples.npz`, and use that. An ONNX file that is quantised already "
            "runs in INT8 as it is: leave the precision out"
        )
    graph = optimised_graph(model, options, results_of(model, set(options.keep_fp32)))
    if options.calibration:
        in_floats = kept_in_fp32(model, graph, replace(options, watch=()))
        graph = quantise_products(graph, options.calibration, in_floats)
    kept = kept_in_fp32(model, graph, options)
    graph = replace(graph, tensors={})
    if precision == "fp16":
        kept.update(before_byte_products(graph))
    if precision != "fp32":
        graph = store_in_fp16(graph, kept)
    return CompiledModel(*pool_constants(pack_panels(graph)), precision, (), options.chosen_level)


def optimised_graph(
    model: onnx.ModelProto, options: CompileOptions, followed: Sequence[str] = ()
) -> Graph:
    """Before its precision is chosen. Its `tensors` are those `followed`."""
    check_tensors(model, options.watch)
    graph = import_model(model, options.shapes, options.watch, followed)
    graph = merge_common_subexpressions(expand_dequantisations(graph))
    return merge_common_subexpressions(fold_batch_norms(sink_views(graph)))


def open_stcm(data: Array) -> CompiledModel:
    """The weights stay where they are in `data`, the bytes of a .stcm file."""
    sections = stcm.read(data)
    if missing := {"precision", "graph", "weights"}.difference(sections):
        raise stcm.damaged(f"it has no {min(missing)}")
    precision = sections["precision"].tobytes().decode(errors="replace")
    if precision not in PRECISIONS:
        raise stcm.damaged("its precision is unknown")
    level = sections["level"].tobytes() if "level" in sections else b"%d" % DEFAULT_LEVEL
    if level not in [b"%d" % each for each in LEVELS]:
        raise stcm.damaged("its level is unknown")
    graph = graph_format.decode(sections["graph"].tobytes(), sections["weights"])
    stored = sections[_PROGRAMS_SECTION].tobytes() if _PROGRAMS_SECTION in sections else b"[]"
    try:
        programs = _PROGRAMS.validate_json(stored)
    except ValidationError:
        raise stcm.damaged("a program is malformed") from None
    return CompiledModel(graph, sections["weights"], precision, programs, int(level))
