"""Chooses how a model that is given several NPC clusters is split: by batch, or by layers."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from npu.compiler.analysis.batch_axis import why_rows_may_mix
from npu.compiler.compiled import CompiledModel
from npu.compiler.multicluster.cuts import FILLS
from npu.compiler.multicluster.layers import typical_bytes
from npu.compiler.multicluster.parts import Part, PartedModel, cut_into_parts
from npu.errors import DeviceMemoryError
from npu.hardware.spec import CardSpec

# Each symbol with its value, in the order of the inputs' axes. So a batch's comes first.
_Sizes = tuple[tuple[str, int], ...]

# With less of a cluster's DDR in weights, cuts would leave its tensors little more room.
_FILL_WORTH_CUTTING = 0.25


@dataclass(frozen=True)
class SplitPlan:
    """A run goes through the pipeline of `parts`. With none, its batch is cut into `shares`."""

    parts: tuple[Part, ...] = ()
    shares: int = 1
    warning: str | None = None  # Why it takes one cluster, though it was given more.

    def applied_to(self, compiled: CompiledModel) -> CompiledModel:
        """The model to make the programs from."""
        return PartedModel.of(compiled, self.parts) if self.parts else compiled


UNSPLIT = SplitPlan()


def plan_split(compiled: CompiledModel, count: int, spec: CardSpec) -> SplitPlan:
    """For at most `count` clusters. Raises DeviceMemoryError if the weights cannot fit them."""
    if count == 1:
        return UNSPLIT
    mixing = why_rows_may_mix(compiled.graph)
    most_bytes = (_FILL_WORTH_CUTTING if mixing else FILLS[0]) * spec.ddr_bytes
    uncut = "it is too small to gain from a split by layers"
    if len(compiled.weights) > most_bytes or _tensors_overflow(compiled, spec):
        try:
            if len(parts := cut_into_parts(compiled.graph, count, spec)) > 1:
                return SplitPlan(parts)
            uncut = "it has only one layer with weights"
        except DeviceMemoryError as error:
            if len(compiled.weights) > spec.ddr_bytes:
                raise
            uncut = str(error)
    if mixing:
        return SplitPlan(
            warning=f"clusters={count}, but each run takes one: the model's batch cannot be "
            f"split, because {mixing}; and {uncut}"
        )
    return SplitPlan(shares=count)


def share_rows(sizes: _Sizes, count: int) -> list[range]:
    """The batch's rows for each of at most `count` clusters. An empty batch is one empty share."""
    rows = sizes[0][1]
    count = max(min(count, rows), 1)
    lengths = (rows // count + (number < rows % count) for number in range(count))
    return [range(start, end) for start, end in pairwise(accumulate(lengths, initial=0))]


def with_rows(sizes: _Sizes, rows: int) -> _Sizes:
    return ((sizes[0][0], rows), *sizes[1:])


def _tensors_overflow(compiled: CompiledModel, spec: CardSpec) -> bool:
    """Whether its shapes are fixed, and leave no room in DDR for all the weights."""
    graph = compiled.graph
    is_fixed = all(isinstance(size, int) for node in graph.inputs for size in node.shape)
    if not (graph.is_straight_line and is_fixed):
        return False
    # Lowering takes time, and most models would fit even with every tensor kept in FP32.
    if len(compiled.weights) + 2 * sum(map(typical_bytes, graph.nodes)) <= spec.ddr_bytes:
        return False
    try:
        compiled.lower({}, spec)
    except DeviceMemoryError:
        return True
    return False
