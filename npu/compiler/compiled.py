"""A compiled model: the graph and weights that every shape shares, and some programs."""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from npu.compiler import general
from npu.compiler.analysis.states import find_states
from npu.compiler.decoding.step import Decoder
from npu.compiler.description import Description
from npu.compiler.ir import edge as edges
from npu.compiler.ir import named_axes, operators
from npu.compiler.ir.graph import Graph
from npu.compiler.ir.primitives import PagedAttention
from npu.compiler.lowering.expansion.specialise import specialise
from npu.compiler.lowering.host_costs import HOST_COSTS, HostCosts
from npu.compiler.lowering.looped.assumptions import NotLoopableError
from npu.compiler.lowering.looped.lowering import lower_looped, repeated
from npu.compiler.lowering.scheduled import lower
from npu.compiler.options import DEFAULT_LEVEL, LEVELS, PRECISIONS
from npu.compiler.partition.stages import Segment, Stages, find_stages
from npu.compiler.storage import decoder_format, graph_format, kernel_format
from npu.errors import DeviceMemoryError, InputError, ModelError, ProgramError
from npu.hardware.spec import CardSpec
from npu.isa import dims
from npu.isa.dtypes import Array
from npu.isa.looped.program import LoopedProgram
from npu.isa.looped.unrolling import unrolled
from npu.isa.looped.verifier import verify_looped
from npu.isa.program import Program
from npu.isa.storage import program_format, stcm
from npu.isa.tile import Shape

# Programs are a cache. Raise this number whenever the instruction set changes its form or meaning,
# or a fault in lowering is mended: stored programs are then ignored and made again.
_PROGRAMS_SECTION = "programs.8"
_COMPANION = "companion:"


@dataclass(frozen=True, eq=False)
class CompiledModel:
    """What `npu.compile` returns. Only `save`, `precision` and `level` are public."""

    graph: Graph
    weights: Array
    precision: str
    programs: tuple[Program, ...] = ()
    level: int = DEFAULT_LEVEL
    declared: named_axes.Declared | None = None  # The inputs' axes, as the ONNX file has them.
    make_general: general.MakeGeneral | None = None  # If the graph has tied axes.
    node_operators: operators.Operators = field(default_factory=dict)
    edge: edges.Edge = edges.NO_EDGE
    description: Description = field(default_factory=Description)
    decoder: Decoder | None = None  # If the graph is a language model's step.
    files: Mapping[str, bytes] = field(default_factory=dict)  # Its tokeniser and settings, by name.
    # Other graphs that its task needs, such as the decoder of an encoder. These have none.
    companions: Mapping[str, "CompiledModel"] = field(default_factory=dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .stcm file. If that fails, whatever was at `path` stays as it was."""
        stcm.write(Path(path), self._sections())

    def _sections(self) -> dict[str, bytes | Array]:
        kernels = graph_format.kernels_in(self.graph)
        programs = list(map(kernel_format.without_source_folders, self.programs)) if kernels else []
        sections: dict[str, bytes | Array] = {
            "precision": self.precision.encode(),
            "level": b"%d" % self.level,
            "graph": graph_format.encode(self.graph),
            "weights": self.weights,
            "description": self.description.encode(),
            _PROGRAMS_SECTION: program_format.encode(programs or self.programs),
        }
        if kernels:
            sections["kernels"] = kernel_format.encode(kernels)
        if self.declared:
            sections["axes"] = named_axes.encode(self.declared)
        if self.node_operators:
            sections["operators"] = operators.encode(self.node_operators)
        if self.edge:
            sections["edge"] = edges.encode(self.edge)
        if self.make_general:
            sections |= general.sections_of(self.make_general)
        for name, each in self.companions.items():
            sections |= {f"{_COMPANION}{name}/{k}": x for k, x in each._sections().items()}
        return sections | decoder_format.sections_of(self.decoder, self.files)

    @property
    def axes(self) -> named_axes.Declared:
        return self.declared or named_axes.declared_by(self.graph)

    def generalised(self) -> "CompiledModel":
        """The model with its general graph, which ties no axes. That may take a compilation."""
        if self.make_general is None:
            return self
        graph, weights = self.make_general()
        return replace(self, graph=graph, weights=weights, programs=(), make_general=None)

    def taking(self, shapes: Mapping[str, Shape]) -> "CompiledModel":
        """Itself, or `generalised` if these shapes give tied axes different lengths."""
        try:
            return self.generalised() if general.breaks_ties(self.graph, shapes) else self
        except ModelError as error:
            raise InputError(f"axes with one name differ in these shapes: {error}") from None

    @cached_property
    def stages(self) -> Stages:
        return find_stages(self.graph)

    def lower(
        self,
        sizes: Mapping[str, int],
        spec: CardSpec,
        half: bool = True,
        segment: int = 0,
        host: HostCosts | None = HOST_COSTS,
    ) -> Program:
        """The scheduled program for these sizes. With `host` None, it is for the card alone."""
        part, all_bytes = self.segment(segment), len(self.weights)
        if part.graph.has(PagedAttention) or find_states(part.graph).inputs:
            return self._unrolled(sizes, spec, half, segment)
        held_bytes = all_bytes - part.foreign_bytes
        try:
            program = lower(part.graph, sizes, spec, held_bytes, half, self.level, host)
        except DeviceMemoryError as error:
            raise DeviceMemoryError(f"{part.error_prefix}{error}") from error
        return replace(program, weights_bytes=all_bytes, foreign_bytes=part.foreign_bytes)

    def lower_looped(
        self,
        example: Mapping[str, int] | None,
        spec: CardSpec,
        half: bool = True,
        segment: int = 0,
        exact: bool = False,
    ) -> LoopedProgram:
        """The looped program for sizes like these or, if `exact`, for these alone."""
        part = self.segment(segment)
        program = lower_looped(part.graph, spec, len(self.weights), half, example, exact)
        program = replace(program, foreign_bytes=part.foreign_bytes)
        return repeated(program, part.scan) if part.scan else program

    def _unrolled(
        self, sizes: Mapping[str, int], spec: CardSpec, half: bool, segment: int
    ) -> Program:
        """Only a looped program has paged attention, and updates state in place."""
        specialise(self.segment(segment).graph, sizes)
        try:
            program = self.lower_looped(sizes, spec, half, segment)
            for margin, extent in verify_looped(program):
                if dims.evaluate(extent, sizes) and dims.evaluate(margin, sizes) < 0:
                    raise NotLoopableError
        except (NotLoopableError, ProgramError, ValueError, OverflowError) as error:
            raise ModelError("the card has no program for a step of these sizes") from error
        return unrolled(program, sizes)

    def segment(self, number: int) -> Segment:
        return self.stages.segments[number]

    def __repr__(self) -> str:
        return f"<compiled {self.precision} model of {len(self.graph.nodes)} primitives>"


def open_stcm(data: Array, digest: bytes | None = None) -> CompiledModel:
    """The weights stay where they are in `data`. The arguments are those of `stcm.read`."""
    sections = stcm.read(data, digest)
    theirs: defaultdict[str, dict[str, Array]] = defaultdict(dict)
    for name, section in sections.items():
        if name.startswith(_COMPANION):
            owner, _, own_name = name.removeprefix(_COMPANION).partition("/")
            theirs[owner][own_name] = section
    companions = {name: _from_sections(each) for name, each in theirs.items()}
    return replace(_from_sections(sections), companions=companions)


def _from_sections(sections: Mapping[str, Array]) -> CompiledModel:
    if missing := {"precision", "level", "graph", "weights"}.difference(sections):
        raise stcm.damaged(f"it has no {min(missing)}")
    precision = sections["precision"].tobytes().decode(errors="replace")
    if precision not in PRECISIONS:
        raise stcm.damaged("its precision is unknown")
    level = sections["level"].tobytes()
    if level not in [b"%d" % each for each in LEVELS]:
        raise stcm.damaged("its level is unknown")
    kernels = kernel_format.decode(sections["kernels"].tobytes()) if "kernels" in sections else []
    weights = sections["weights"]
    graph = graph_format.decode(sections["graph"].tobytes(), weights, kernels, precision == "int8")
    make_general = None
    if not (decoder := decoder_format.decoder_in(sections, graph)):  # A step's axes stay tied.
        weights, make_general = general.from_sections(sections, graph)
    declared = named_axes.decode(sections["axes"].tobytes(), graph) if "axes" in sections else None
    by_origin = operators.decode(sections["operators"].tobytes()) if "operators" in sections else {}
    edge = edges.decode(sections["edge"].tobytes(), graph) if "edge" in sections else edges.NO_EDGE
    described = sections.get("description")
    description = Description() if described is None else Description.decode(described.tobytes())
    stored = sections[_PROGRAMS_SECTION].tobytes() if _PROGRAMS_SECTION in sections else b"[]"
    programs = (x for x in program_format.decode(stored) if _is_for(x, graph, len(weights)))
    return CompiledModel(
        graph,
        weights,
        precision,
        tuple(programs),
        int(level),
        declared,
        make_general,
        by_origin,
        edge,
        description,
        decoder,
        decoder_format.files_in(sections),
    )


def _is_for(program: Program, graph: Graph, weights_bytes: int) -> bool:
    """Whether a stored program has the graph's inputs and outputs, at some sizes."""
    sizes = {
        name: size
        for node, tile in zip(graph.inputs, program.inputs, strict=False)
        for name, size in zip(map(dims.symbol_name, node.shape), tile.shape, strict=False)
        if name
    }
    try:
        ends = [
            [(x.dtype, tuple(dims.evaluate(dim, sizes) for dim in x.shape)) for x in nodes]
            for nodes in (graph.inputs, graph.outputs.values())
        ]
    except (KeyError, ValueError):
        return False
    own = [[(x.dtype, x.shape) for x in tiles] for tiles in (program.inputs, program.outputs)]
    return graph.is_straight_line and own == ends and program.weights_bytes == weights_bytes
