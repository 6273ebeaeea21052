"""A model loaded on NPC clusters: it checks inputs, picks programs and launches them."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from npu.cgroups import usable_cores
from npu.compiler.analysis.batch_axis import keeps_rows_independent
from npu.compiler.compiled import CompiledModel
from npu.compiler.multicluster.plan import share_rows, with_rows
from npu.compiler.partition.stages import Segment
from npu.errors import DeviceError, DeviceFullError, InputError, ModelError, quoted
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array, DType
from npu.isa.memory import Bound, Memory, empty
from npu.isa.status import LaunchResult, Status
from npu.isa.tile import Shape, Tile
from npu.memory_budget import SMALL_BYTES, MemoryBudget, Reservation
from npu.runtime.device.arenas import ModelMemory
from npu.runtime.device.clusters import first_working, leases, output_cluster
from npu.runtime.device.tensor import DeviceTensor, contents
from npu.runtime.execution.flow import ControlFlowRun
from npu.runtime.execution.host_memory import (
    arena_bytes,
    batch_outputs,
    launch_outputs,
    state_bytes,
)
from npu.runtime.execution.launch import execute, prepare_threads
from npu.runtime.execution.outcomes import RangeGuard, failure
from npu.runtime.programs.cache import ProgramCache, ProgramFactory
from npu.runtime.programs.executables import Executable, Variant
from npu.runtime.programs.signature import Signature, Sizes

_QUICK_MACS, _QUICK_BYTES = 10_000_000, 16_000_000
# Temporaries beyond this size no longer fit in the host's CPU cache.
_MICRO_BATCH_BYTES = 16 << 20


class LoadedModel:
    """What `LoadTarget.load` gives. Thread-safe: each run leases one free cluster."""

    clusters_per_run = 1

    def __init__(
        self,
        compiled: CompiledModel,
        clusters: Sequence[HeldCluster],
        threads: int | None,
        make: ProgramFactory,
        *,
        strict_fp16: bool = False,
        looped: bool = False,
        held_bytes: int | None = None,
        budget: MemoryBudget | None = None,
        shared_bytes: int = 0,
    ) -> None:
        self.signature = Signature(compiled.graph, compiled.edge)
        self.inputs, self.outputs = self.signature.inputs, self.signature.outputs
        self._output_positions = {info.name: n for n, info in enumerate(self.outputs)}
        self.precision = compiled.precision
        self.cluster_count = len(clusters)
        self._clusters = clusters
        self._threads = threads or usable_cores()
        self._graph, self._stages, self._looped = compiled.graph, compiled.stages, looped
        self._stored_shapes = self.signature.shapes_of(compiled.programs)
        stored = list(map(self.signature.bind, self._stored_shapes))
        self.programs = ProgramCache(make, len(compiled.stages.segments), stored)
        self._free_bytes = clusters[0].spec.ddr_bytes - len(compiled.weights)
        self._splits_rows = looped and keeps_rows_independent(compiled.graph)
        self.guard = RangeGuard(strict_fp16)
        self._memories: dict[HeldCluster, ModelMemory] = {}
        self._budget = budget = budget or MemoryBudget()
        weights = compiled.weights
        on_host = budget.reserve(len(weights) - shared_bytes, "the model", lasting=True)
        self._release = weakref.finalize(self, _release, self._memories, on_host)
        held_bytes = len(weights) if held_bytes is None else held_bytes
        try:
            for cluster in clusters:
                self._memories[cluster] = ModelMemory(cluster, weights, held_bytes, budget)
        except BaseException:
            self.close()
            raise

    @property
    def expected_shapes(self) -> Sequence[Mapping[str, Shape]]:
        """Those of its stored programs, and the model's own if all its inputs are static."""
        stored, fixed = self._stored_shapes, self.signature.fixed_shapes()
        return (*stored, fixed) if len(fixed) == len(self.inputs) else stored

    def can_run(self) -> bool:
        """Whether any of its clusters is free of faults now."""
        return first_working(self._clusters) is not None

    def is_prepared(self, shapes: Mapping[str, Shape]) -> bool:
        """Whether the programs for these input shapes, which must be valid, are compiled."""
        if not self._graph.is_straight_line:
            return True
        batches = self._micro_batches(self.signature.bind(shapes), half=True, may_make=False)
        return all(self.programs.find(self._variant(sizes)) for sizes in dict.fromkeys(batches))

    def is_quick(self, shapes: Mapping[str, Shape], cluster: HeldCluster) -> bool:
        """Whether a run at these shapes on that cluster, if idle, takes a few milliseconds."""
        spec = self._clusters[0].spec
        if not self._graph.is_straight_line or (cluster.spec is not spec and cluster.spec != spec):
            return False
        sizes, *others = self._micro_batches(self.signature.bind(shapes), half=True, may_make=False)
        found = self.programs.find(self._variant(sizes))
        if found is None or others or cluster.health().active:
            return False
        work = found.totals
        moved = work.dma_bytes + work.mte_bytes + work.vme_operations
        return work.macs <= _QUICK_MACS and moved <= _QUICK_BYTES

    def prepare(self, shapes: Mapping[str, Shape]) -> None:
        """Compile the program for these shapes, unless the choice depends on a run's data."""
        sizes = self.signature.check_shapes(shapes)
        if self._graph.is_straight_line:
            for batch in dict.fromkeys(self._micro_batches(sizes, half=True)):
                self.programs.get(self._variant(batch))

    def warm(self) -> None:
        """Compile all the programs that do not depend on a run's own shapes or data."""
        prepare_threads(self._threads)
        for shapes in self.expected_shapes:
            self.prepare(shapes)
        for segment in self._stages.segments:
            if not segment.is_fallback and (self._graph.is_straight_line or segment.outputs):
                self.warm_segment(segment.number)

    def warm_segment(self, number: int) -> None:
        self.programs.warm(self._variant((), segment=number))

    def run(
        self,
        feeds: Mapping[str, Array],
        output_names: Sequence[str] | None = None,
        cluster: HeldCluster | None = None,
        retry_in_fp32: bool = True,
    ) -> dict[str, Array]:
        """Run on `cluster`, or else on any free one. The current `Cancellation` stops it.

        Without `retry_in_fp32`, an FP16 overflow raises Fp16OverflowError.
        """
        clusters = self._clusters if cluster is None else self._only(cluster)
        wanted = self.signature.check_outputs(output_names)
        sizes = self.signature.check_tensors(feeds)
        if codec := self.signature.codec:
            feeds, unknown = codec.encode(feeds)
        inputs = [feeds[info.name] for info in self.inputs]

        def attempt(half: bool) -> dict[str, Array]:
            if self._graph.is_straight_line:
                positions = [self._output_positions[name] for name in wanted]
                results = self._run_static(clusters, half, sizes, inputs, positions)
                return dict(zip(wanted, results, strict=True))
            budget = self.run_budget()
            run_segment = partial(self._run_segment, clusters, half, budget=budget)
            can_scan = partial(self._can_scan, half)
            flow = ControlFlowRun(run_segment, sizes, clusters[0].spec.ddr_bytes, can_scan, budget)
            outputs = flow.run(self._graph, self._stages.main, inputs)
            return {name: outputs[name] for name in wanted}

        results = self.guard.run(attempt, retry_in_fp32)
        return codec.decode(results, unknown) if codec else results

    def run_on_device(
        self,
        feeds: Mapping[str, Array | DeviceTensor],
        output_names: Sequence[str] | None = None,
        cluster: HeldCluster | None = None,
    ) -> dict[str, DeviceTensor]:
        """Run on the cluster of the device tensors in `feeds`, and leave the outputs there.

        With only host arrays, use `cluster`, or else the first healthy one.
        """
        self.signature.check_device_outputs(output_names)
        cluster = output_cluster(feeds.values(), cluster, self._clusters)
        outputs = self.run({k: contents(v) for k, v in feeds.items()}, output_names, cluster)
        return {k: DeviceTensor(cluster, DType.of(v), v.shape, v) for k, v in outputs.items()}

    def run_in_place(
        self, feeds: Mapping[str, Array], name: str, state: DeviceTensor
    ) -> dict[str, Array]:
        """Run with `state` as the input of this name, and let the output of this name overwrite it.

        A run that fails, or is retried in FP32, has done some of its writes.
        """
        feeds = {**feeds, name: state.data}
        sizes, clusters = self.signature.check_tensors(feeds), self._only(state.cluster)
        inputs = [feeds[info.name] for info in self.inputs]
        position = self._output_positions[name]

        def attempt(half: bool) -> dict[str, Array]:
            is_one_program = self._graph.is_straight_line
            if not (
                is_one_program and position in self.programs.get(self._variant(sizes, half)).states
            ):
                raise ModelError(f"the model cannot update {quoted(name)} in place")
            segment, into = self._stages.segments[0], {position: feeds[name]}
            results = self._run_segment(clusters, half, segment, sizes, inputs, None, into)
            return dict(zip(self._output_positions, results, strict=True))

        return self.guard.run(attempt, True)

    def close(self) -> None:
        """Release the model's DDR, as garbage collection also does."""
        self._release()

    def run_budget(self) -> MemoryBudget:
        """A new account for the host arrays of one run."""
        return MemoryBudget(parent=self._budget)

    def _only(self, cluster: HeldCluster) -> Sequence[HeldCluster]:
        for own in self._clusters:
            if own is cluster or own.current() is cluster.current():
                return (own,)
        raise InputError(f"the model is not loaded on {cluster.id}; use another device")

    def _micro_batches(self, sizes: Sizes, half: bool, may_make: bool = True) -> list[Sizes]:
        """The sizes of each launch: a large batch of independent rows is run in micro-batches."""
        if not self._splits_rows or sizes[0][1] < 2:
            return [sizes]
        footprint = self.programs.footprint(self._variant(sizes, half), may_make)
        if footprint is None or (room := self._free_bytes - footprint.bound_bytes) <= 0:
            return [sizes]
        count = -(-footprint.private_bytes // min(room, _MICRO_BATCH_BYTES))
        return [with_rows(sizes, len(rows)) for rows in share_rows(sizes, count)]

    def _run_static(
        self,
        clusters: Sequence[HeldCluster],
        half: bool,
        sizes: Sizes,
        inputs: Sequence[Array],
        wanted: Sequence[int],
    ) -> list[Array]:
        segment, batches = self._stages.segments[0], self._micro_batches(sizes, half)
        if len(batches) == 1:
            return self._run_segment(clusters, half, segment, sizes, inputs, wanted)
        first = self.programs.get(self._variant(batches[0], half))
        wholes = batch_outputs(first, sizes[0][1], wanted, self.run_budget())
        start = 0
        for batch in batches:
            rows = slice(start, start := start + batch[0][1])
            into = {position: whole[rows] for position, whole in wholes.items()}
            self._run_segment(clusters, half, segment, batch, [x[rows] for x in inputs], (), into)
        return [wholes[position] for position in wanted]

    def _can_scan(self, half: bool, segment: Segment, sizes: Sizes) -> bool:
        variant = self._variant(sizes, half, segment.number)
        return self._looped and self.programs.get_if_possible(variant) is not None

    def _run_segment(
        self,
        clusters: Sequence[HeldCluster],
        half: bool,
        segment: Segment,
        sizes: Sizes,
        inputs: Sequence[Array],
        wanted: Sequence[int] | None = None,
        into: Mapping[int, Array] | None = None,
        budget: MemoryBudget | None = None,
    ) -> list[Array]:
        """The outputs at these positions, or all of them."""
        variant = self._variant(sizes, half, segment.number)
        outcome, outputs = self.launch(clusters, inputs, variant, wanted, None, into, budget)
        if outcome.status is not Status.OK:
            raise failure(outcome)
        return outputs

    def _variant(self, sizes: Sizes, half: bool = True, segment: int = 0) -> Variant:
        return Variant(sizes, self._clusters[0].spec, half, segment)

    def launch(
        self,
        clusters: Sequence[HeldCluster],
        inputs: Sequence[Array],
        variant: Variant,
        wanted: Sequence[int] | None,
        executing: Callable[[Executable, Memory, Bound, HeldCluster, int], LaunchResult]
        | None = None,
        into: Mapping[int, Array] | None = None,
        budget: MemoryBudget | None = None,
    ) -> tuple[LaunchResult, list[Array]]:
        """Launch one program on a cluster that has room. A failure is returned, not raised.

        `executing` replaces `execute`, and is called under the cluster's lease with the inputs
        bound. `into` has the arrays for some outputs, by position, and `budget` is the run's.
        """
        # Compile before leasing a cluster, which other runs can use meanwhile.
        prepared = self.programs.get(variant)
        leased = None

        def run_on(cluster: HeldCluster) -> tuple[LaunchResult, list[Array]]:
            nonlocal leased
            leased, executable = cluster, prepared
            if cluster.spec is not variant.spec and cluster.spec != variant.spec:
                executable = self.programs.get(variant._replace(spec=cluster.spec))
            program = executable.frame
            if (resident := self._memories.get(cluster)) is None:
                raise DeviceError("the model has been unloaded")
            if into or program.ddr_bytes > SMALL_BYTES:
                host_bytes = arena_bytes(executable)
                outputs = launch_outputs(
                    program, into or {}, host_bytes, budget or self.run_budget()
                )
            else:
                host_bytes, outputs = 0, [empty(tile.dtype, tile.shape) for tile in program.outputs]
            bound = [*map(_as_input, inputs, program.inputs), *outputs]
            ddr_bytes = program.ddr_bytes
            if executable.states and not _copy_states(executable.states, bound, len(inputs)):
                ddr_bytes -= state_bytes(executable)  # Its device tensors have reserved that.
            with resident.in_use:
                memory = resident.memory(ddr_bytes, host_bytes)
                for address, data in program.literals:
                    memory.ddr[address : address + len(data)] = np.frombuffer(data, np.uint8)
                outcome = (executing or execute)(executable, memory, bound, cluster, self._threads)
            if outcome.status is not Status.OK:
                return outcome, []
            if executable.totals.quantised:
                self.guard.count_clipping(outcome.clipped, executable.totals.quantised)
            return outcome, outputs if wanted is None else [outputs[each] for each in wanted]

        while True:
            try:
                return leases.run(clusters, run_on)
            except DeviceFullError:
                clusters = [each for each in clusters if each is not leased]
                if first_working(clusters) is None:
                    raise


def _as_input(tensor: Array, tile: Tile) -> Array:
    if tensor.shape != tile.shape:  # Only what an earlier segment gave can differ.
        raise InputError(
            f"the model cannot take these inputs: a tensor that should have the shape "
            f"{list(tile.shape)} has {list(tensor.shape)}"
        )
    return np.asarray(tensor, tile.dtype.numpy, order="C")


def _copy_states(states: Mapping[int, int], bound: list[Array], first_output: int) -> bool:
    """Bind a copy of each input that is state, unless its output is that array. Says if any was."""
    copied = False
    for output, given in states.items():
        if (result := bound[first_output + output]) is not bound[given]:
            result[...] = bound[given]
            bound[given], copied = result, True
    return copied


def _release(memories: dict[HeldCluster, ModelMemory], on_host: Reservation) -> None:
    on_host.release()
    while memories:
        memories.popitem()[1].release()
