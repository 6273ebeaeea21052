"""Control flow on the host, between launches: branches, loops and data-dependent shapes.

The host only moves tensors and reads scalars. All arithmetic is done on the card.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from npu.cancellation import check_cancelled
from npu.compiler.ir.control import Branch, Draw, Loop, Measure, Parameter, Refusal, Result
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.partition.stages import TRIPS, HostStage, Region, Segment
from npu.errors import DeviceMemoryError, InputError, quoted
from npu.hardware.spec import format_size
from npu.isa import dims
from npu.isa.dtypes import Array, DType, tensor_type
from npu.isa.tile import Shape
from npu.memory_budget import SMALL_BYTES, MemoryBudget
from npu.runtime.execution.host_memory import CHARGED_FROM_BYTES, charged_array, check_can_fit
from npu.runtime.programs.signature import Sizes

# Limits on the sum over all the loops of a run. A scan of empty items counts as a plain loop.
MAX_TRIPS = 100_000
MAX_SCANNED_ITEMS = 1 << 24
_TRIPS_PER_LAUNCH = 1024

RunSegment = Callable[[Segment, Sizes, Sequence[Array]], Sequence[Array]]


class ControlFlowRun:
    """Interprets the stages of one run. A loop's stacked outputs must fit in `ddr_bytes`.

    It calls `can_scan` before it runs many trips of a loop in one launch. `budget` is the run's.
    """

    def __init__(
        self,
        run_segment: RunSegment,
        sizes: Sizes,
        ddr_bytes: int,
        can_scan: Callable[[Segment, Sizes], bool] = lambda _segment, _sizes: False,
        budget: MemoryBudget | None = None,
    ) -> None:
        self._budget = budget or MemoryBudget()
        self._run_segment, self._can_scan, self._ddr_bytes = run_segment, can_scan, ddr_bytes
        self._sizes = dict(sizes)
        self._values: dict[Node, Array] = {}
        self._results: dict[Node, Sequence[Array | None]] = {}  # None is an empty stack.
        self._trips = self._scanned_items = 0

    def run(self, graph: Graph, main: Region, inputs: Sequence[Array]) -> Mapping[str, Array]:
        self._values.update(zip(graph.inputs, inputs, strict=True))
        outputs = self._region(main, list(graph.outputs.values()))
        taken = set(map(id, inputs))  # No output may alias an input, or another output.
        for position, each in enumerate(outputs):
            outputs[position] = self._copy(each) if id(each) in taken else each
            taken.add(id(each))
        return dict(zip(graph.outputs, outputs, strict=True))

    def _region(self, region: Region, outputs: Sequence[Node]) -> list[Array]:
        for stage in region:
            if isinstance(stage, HostStage):
                self._on_host(stage)
            elif stage.outputs:
                results = self._run_segment(stage, self._sizes_of(stage), self._read(stage.inputs))
                self._values.update(zip(stage.outputs, results, strict=True))
        return self._read(outputs)

    def _sizes_of(self, segment: Segment) -> Sizes:
        return tuple((name, self._sizes[name]) for name in segment.symbols)

    def _read(self, nodes: Sequence[Node]) -> list[Array]:
        return [self._values[node] for node in nodes]

    def _on_host(self, stage: HostStage) -> None:
        node = stage.node
        match node.op:
            case Measure(symbols):
                for name, value in zip(symbols, self._values[node.inputs[0]].tolist(), strict=True):
                    if value < 0 and dims.never_negative(dims.symbol(name)):
                        raise _error(node, f"{value} is not a length")
                    self._sizes[name] = value
            case Branch():
                parts = node.op.parts(node.inputs)
                side = 0 if self._values[parts.condition] else 1
                arm = (parts.if_true, parts.if_false)[side]
                self._results[node] = self._region(stage.regions[side], arm)
            case Loop():
                self._results[node] = self._loop(node, node.op, stage)
            case Result(position):
                self._bind(node, self._results[node.inputs[0]][position])
            case Draw():
                self._values[node] = np.array(secrets.randbits(64), np.uint64)
            case Refusal(reason):
                raise _error(node, reason)

    def _loop(self, node: Node, op: Loop, stage: HostStage) -> list[Array | None]:
        parts = op.parts(node.inputs)
        limit = int(self._values[parts.limit])
        state, scanned = self._read(parts.initial), self._read(parts.scanned)
        if wrong := {len(each) for each in scanned} - {limit}:
            raise _error(node, f"cannot scan sequences of {limit} and {min(wrong)} items together")
        is_scan = any(each.size for each in scanned)
        if state[0] and (stage.scan or parts.following[0].data):
            self._check_trip_count(node, limit, is_scan)
        if state[0] and limit > 0 and stage.scan:
            self._values[parts.state[0]] = state[0]
            if (results := self._scan(node, stage.scan, limit, state[1:], scanned)) is not None:
                self._trips += 0 if is_scan else limit
                return [state[0], *results]
        outputs = (*parts.following, *parts.collected)
        stacks: list[list[Array]] = [[] for _ in parts.collected]
        trip = collected_bytes = uncharged_bytes = 0
        for_items = self._budget.reserve(0, "a loop's outputs")
        while trip < limit and state[0]:
            check_cancelled()  # Its body may have nothing to launch.
            self._trips += not is_scan
            if self._trips > MAX_TRIPS:
                raise _endless(node)
            arguments = (np.array(trip, np.int64), *state, *(each[trip, ...] for each in scanned))
            for parameter, value in zip(parts.parameters, arguments, strict=True):
                self._bind(parameter, value)
            results = self._region(stage.regions[0], outputs)
            state = results[: op.carried]
            for stack, item in zip(stacks, results[op.carried :], strict=True):
                if stack and item.shape != stack[0].shape:
                    shapes = f"{list(stack[0].shape)} and {list(item.shape)}"
                    raise _error(node, f"cannot stack outputs of the shapes {shapes}")
                stack.append(item)
                collected_bytes += item.nbytes
                uncharged_bytes += item.nbytes * (item.nbytes <= SMALL_BYTES)
            self._check_collected(node, collected_bytes)
            if (more_bytes := uncharged_bytes - for_items.size_bytes) > SMALL_BYTES:
                check_can_fit(more_bytes, self._budget)
                for_items.resize(uncharged_bytes)
            trip += 1
        return [*map(self._copy, state), *map(self._stack, stacks)]

    def _scan(
        self, node: Node, scan: Segment, limit: int, state: list[Array], scanned: list[Array]
    ) -> list[Array] | None:
        """The final state and stacked outputs, at many trips a launch. None if unsupported."""
        others = self._read(scan.inputs[len(state) + 1 + len(scanned) :])
        carried = len(state)
        stacks: list[Array] = []
        for start in range(0, limit, _TRIPS_PER_LAUNCH):
            stop = min(start + _TRIPS_PER_LAUNCH, limit)
            sizes = (*self._sizes_of(scan), (TRIPS, stop - start))
            if not (start or self._can_scan(scan, sizes)):
                return None
            items = (np.arange(start, stop, dtype=np.int64), *(x[start:stop] for x in scanned))
            results = self._run_segment(scan, sizes, [*state, *items, *others])
            state, chunks = list(results[:carried]), results[carried:]
            self._check_collected(node, limit * sum(each[0].nbytes for each in chunks))
            if stop - start == limit:
                return [*state, *chunks]
            stacks = stacks or [self._like(each, (limit, *each.shape[1:])) for each in chunks]
            for stack, chunk in zip(stacks, chunks, strict=True):
                stack[start:stop] = chunk
        return [*state, *stacks]

    def _like(self, array: Array, shape: Shape) -> Array:
        return charged_array(DType.of(array), shape, self._budget)

    def _copy(self, array: Array) -> Array:
        if array.nbytes < CHARGED_FROM_BYTES:
            return array.copy()
        (copy := self._like(array, array.shape))[...] = array
        return copy

    def _stack(self, items: Sequence[Array]) -> Array | None:
        if not items:
            return None
        stack = self._like(items[0], (len(items), *items[0].shape))
        for number, item in enumerate(items):
            check_cancelled()
            stack[number] = item
        return stack

    def _check_collected(self, node: Node, size_bytes: int) -> None:
        if size_bytes > self._ddr_bytes:
            raise DeviceMemoryError(
                f"node {quoted(node.origin)}: the loop's outputs exceed a cluster's "
                f"{format_size(self._ddr_bytes)} of DDR"
            )

    def _check_trip_count(self, node: Node, trips: int, is_scan: bool) -> None:
        """Reject a counted loop in advance if it would exceed the run's limits."""
        if is_scan:
            self._scanned_items += trips
            if self._scanned_items > MAX_SCANNED_ITEMS:
                raise _error(node, f"the run would scan over {MAX_SCANNED_ITEMS} items")
        elif self._trips + trips > MAX_TRIPS:
            raise _endless(node)

    def _bind(self, node: Node, value: Array | None) -> None:
        """Set a parameter's or result's value, and bind its symbols from that value's shape."""
        assert isinstance(node.op, Parameter | Result)
        if value is None:
            self._sizes.update(dict.fromkeys(node.op.symbols, 0))
            try:
                shape = [dims.evaluate(each, self._sizes) for each in node.shape[1:]]
                value = np.empty((0, *shape), node.dtype.numpy)
            except ValueError:
                raise _error(node, f"with these inputs, {node.type} is no shape") from None
        if node.op.symbols:
            named = zip(map(dims.symbol_name, node.shape), value.shape, strict=False)
            self._sizes.update((name, size) for name, size in named if name in node.op.symbols)
        if value.ndim != node.rank or value.dtype != node.dtype.numpy:
            raise _error(node, f"expected {node.type}, got {tensor_type(node.dtype, value.shape)}")
        self._values[node] = value


def _endless(node: Node) -> InputError:
    return _error(node, f"the loop does not end within {MAX_TRIPS} trips")


def _error(node: Node, problem: str) -> InputError:
    return InputError(f"node {quoted(node.origin)}: {problem}")
