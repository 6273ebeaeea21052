"""The calls for the MME's instructions: a GEMM, or Winograd's method."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from npu.emulator.jit.calls import winograd
from npu.emulator.jit.calls.call import Call, Location, Predicate, after, location_of
from npu.emulator.jit.calls.narrow import narrow_work, records_work
from npu.emulator.jit.calls.products import gemm_work
from npu.emulator.jit.calls.rows import Reading, left_rows
from npu.emulator.jit.calls.scratch import Scratch
from npu.emulator.jit.kernels.matmul import Sizes
from npu.emulator.jit.kernels.narrow_rows import FEW_ROWS
from npu.emulator.jit.llvm.target import Target
from npu.emulator.jit.operations import Operation
from npu.emulator.jit.sparsity import rectifies
from npu.isa.dtypes import DType
from npu.isa.encodings import Encoding
from npu.isa.instructions import PANEL, Matmul, Vector
from npu.isa.memory import aligned
from npu.isa.program import Program
from npu.isa.tile import SHARED_SPACES, Space, Tile


class GemmCalls:
    def __init__(
        self, program: Program, operations: Sequence[Operation], cpu: Target, scratch: Scratch
    ) -> None:
        self._program, self._cpu, self._scratch = program, cpu, scratch
        self._readers: defaultdict[tuple[int, Tile], set[int | None]] = defaultdict(set)
        self._following: dict[Operation, Operation] = {}
        vectors = (x.instruction for x in operations if isinstance(x.instruction, Vector))
        self._has_relus = any(map(rectifies, vectors))
        latest: dict[int | None, Operation] = {}
        for each in operations:
            if isinstance(each.instruction, Matmul):
                if each.reads[0].space in SHARED_SPACES:
                    self._readers[each.phase, each.reads[0]].add(each.npc)
                if each.npc in latest:
                    self._following[latest[each.npc]] = each
                latest[each.npc] = each

    def calls(self, operation: Operation, locations: Sequence[Location]) -> Iterator[Call]:
        """`locations` are those of its left operand, its right, and its target."""
        matmul, (left, right) = operation.instruction, operation.reads
        assert isinstance(matmul, Matmul)
        ahead = location_of(self._next_right(operation), operation.npc, self._program)
        locations = (*locations, ahead)
        lines = winograd.lines_of(matmul, left, right)
        if lines is None:
            yield from self._direct(operation, matmul, locations)
            return
        location, flag, once = self._packing_buffer(operation, lines, lines.transformed_bytes)
        transform = winograd.input_work(self._cpu, lines)
        yield Call(transform, (locations[0], location), Predicate(unless=once, sets=flag))
        operands = (location, *locations[1:])
        for call in winograd.calls(self._cpu, lines, matmul, right, operands, self._scratch):
            yield call._replace(predicate=Predicate(needs=flag))
        for call in self._direct(operation, matmul, locations, may_share=False):
            yield call._replace(predicate=Predicate(unless=flag))

    def _next_right(self, operation: Operation) -> Tile:
        """The right operand of this NPC's next GEMM, whose first panel this one prefetches."""
        return self._following.get(operation, operation).reads[1]

    def _packing_buffer(
        self, operation: Operation, form: object, size_bytes: int, may_share: bool = True
    ) -> tuple[Location, int, int]:
        """Scratch for a packed left operand: its location, its flag, and that again if shared.

        A tile that several lists read cannot change during their phase, so it is packed only once.
        """
        left = operation.reads[0]
        is_common = may_share and len(self._readers.get((operation.phase, left), ())) > 1
        if is_common and (shared := self._scratch.shared((left, form), size_bytes)):
            return *shared, shared[1]
        return self._scratch.private(size_bytes), Scratch.PRIVATE_FLAG, 0

    def _direct(
        self,
        operation: Operation,
        matmul: Matmul,
        locations: Sequence[Location],
        may_share: bool = True,
    ) -> Iterator[Call]:
        """Whatever prepares the left operand, and then the GEMM."""
        (left, right), target = operation.reads, operation.target
        (batch, panels, words, _), count = right.shape, target.shape[1]
        form = (matmul.depth, right.dtype, self._reading(left, right), matmul.lead)
        if encoding := matmul.encoding:
            form, words = (matmul.depth, DType.FP32, Reading.DIRECT, 0), matmul.depth
        rows = left_rows(self._cpu, left.at(Space.L1, 0), left.shape, *form)
        *starts, size_bytes = accumulate(map(aligned, rows.area_bytes), initial=0)
        home, _, once = self._packing_buffer(
            operation, form, size_bytes, may_share and bool(starts)
        )
        areas = [after(home, start) for start in starts]
        rows = rows.placed(locations[0], areas, Predicate(unless=once, sets=once))
        yield from rows.calls
        strides = right.strides[:3], target.strides[:2], rows.row_bytes
        sizes = Sizes(batch, count, words, panels * PANEL, *strides)
        unless = 0
        if encoding and (encoding.quantises_rows or count <= FEW_ROWS):
            operands = rows.location, *locations[1:3]
            prepare, multiply = self._narrow(operation, encoding, sizes, operands)
            yield from (prepare, multiply)
            if encoding.quantises_rows:
                return
            unless = prepare.predicate.sets
        later = self._next_right(operation)
        ahead_bytes = later.size_bytes // math.prod(later.shape[:2])
        types = left.dtype, right.dtype
        adds, lead = matmul.accumulate, matmul.lead
        work = gemm_work(self._cpu, *types, sizes, ahead_bytes, adds, rows, (), encoding, lead)
        widened = self._scratch.private(work.scratch_bytes)
        operands = (rows.location, *locations[1:], widened, *rows.tables)
        yield Call(work._replace(scratch_bytes=0), operands, Predicate(unless=unless))

    def _narrow(
        self, operation: Operation, encoding: Encoding, sizes: Sizes, locations: Sequence[Location]
    ) -> tuple[Call, Call]:
        """The call that makes the rows' records, and the GEMM that needs them."""
        matmul, (rows, *others) = operation.instruction, locations
        assert isinstance(matmul, Matmul)
        prepare = records_work(self._cpu, encoding, sizes, matmul.lead)
        records, flag, once = self._packing_buffer(operation, prepare, prepare.scratch_bytes)
        multiply = narrow_work(self._cpu, encoding, sizes, matmul.accumulate, matmul.lead)
        return (
            Call(prepare._replace(scratch_bytes=0), (rows, records), Predicate(once, 0, flag)),
            Call(multiply, (records, *others), Predicate(needs=flag)),
        )

    def _reading(self, left: Tile, right: Tile) -> Reading:
        if right.strides[2] != right.shape[3] or left.strides[-1:] != (1,):
            return Reading.DIRECT
        is_layer = right.space is Space.WEIGHTS and right.shape[0] == 1
        return Reading.SPARSE if is_layer and self._has_relus else Reading.INDIRECT
