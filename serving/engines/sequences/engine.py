"""The engine of a stateful model: it adds the state and the controls to each request."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from npu.errors import CardFaultError, DeviceFullError, InputError, quoted
from npu.hardware.access.holder import HeldCluster
from npu.memory_budget import MemoryBudget
from npu.runtime.device.watchdog import fault_error
from serving.core.declared import checked_inputs
from serving.core.request import InferRequest, SequenceRequest
from serving.core.tensors import Tensors, string_bytes
from serving.engines.engine import DelegatingEngine, InferResult, ModelEngine
from serving.engines.queue import QueueLimits, timed_out
from serving.engines.sequences.layout import SequenceLayout
from serving.engines.sequences.state import State
from serving.engines.sequences.table import SequenceTable, Slot
from serving.errors import ShuttingDownError
from serving.telemetry.sequences import Ending, SequenceSeries


class SequenceBatcher(DelegatingEngine):
    """`batchers` has one for each NPC cluster, which runs nowhere else.

    A request holds its sequence's turn until it is settled, and only then does the state change.
    """

    def __init__(
        self,
        name: str,
        layout: SequenceLayout,
        batchers: Mapping[HeldCluster, ModelEngine],
        limits: QueueLimits,
        memory: MemoryBudget,
        series: SequenceSeries,
    ) -> None:
        self._name, self._layout, self._batchers = name, layout, batchers
        self._limits, self._memory = limits, memory
        self._table = SequenceTable(layout.settings, series)
        self._waiting = self._held_bytes = 0
        self._is_draining = False

    @property
    def queued(self) -> int:
        """Those that wait for an earlier request of their own sequence."""
        return self._waiting

    @property
    def inner(self) -> Collection[ModelEngine]:
        return self._batchers.values()

    @property
    def has_sequences(self) -> bool:
        return not self._table.is_empty.is_set()

    def start_no_more(self) -> None:
        self._is_draining = True

    async def until_all_have_ended(self) -> None:
        await self._table.is_empty.wait()

    def abort(self, error: Exception) -> None:
        self._table.end_all(Ending.UNLOADED)

    async def infer(self, request: InferRequest) -> InferResult:
        layout, sequence = self._layout, self._sequence_of(request)
        names = layout.interface.output_names(request.outputs)
        inputs = checked_inputs(layout.interface, request.inputs)
        layout.check_request(inputs, sequence)
        wanted = dict.fromkeys([*names, *(x.output_name for x in layout.settings.states)], 0)
        inner = replace(request, inputs=inputs | layout.controls(sequence), outputs=wanted)
        slot = await self._take_turn(sequence, inputs, request.timeout_s)
        try:
            if sequence.start:
                state, result = await self._start(inner)
            else:
                state, result = await self._go_on(slot, sequence, inner)
            self._stage(slot, sequence, state, result.outputs)
        except BaseException:
            self._end_turn(slot, sequence)
            raise
        return replace(result, outputs={name: result.outputs[name] for name in names})

    def _sequence_of(self, request: InferRequest) -> SequenceRequest:
        if not ((sequence := request.sequence) and sequence.id):
            raise InputError(
                f"model {quoted(self._name)} is stateful: expected a sequence_id other than 0, "
                "with sequence_start on a sequence's first request"
            )
        if sequence.start and self._is_draining:
            raise ShuttingDownError
        return sequence

    async def _take_turn(
        self, sequence: SequenceRequest, inputs: Tensors, timeout_s: float
    ) -> Slot:
        size_bytes = sum(each.nbytes + string_bytes(each) for each in inputs.values())
        queued = self._waiting + sum(each.queued for each in self._batchers.values())
        self._limits.check_room(queued, self._held_bytes, size_bytes)
        slot = self._table.enter(sequence)
        timeout_s = min(timeout_s or self._limits.timeout_or_inf_s, self._limits.timeout_or_inf_s)
        self._waiting, self._held_bytes = self._waiting + 1, self._held_bytes + size_bytes
        try:
            async with asyncio.timeout(timeout_s if slot.turn.locked() else None):
                await slot.turn.acquire()
        except BaseException as error:
            self._table.leave(slot, sequence)
            if isinstance(error, TimeoutError):
                raise timed_out(timeout_s) from None
            raise
        finally:
            self._waiting, self._held_bytes = self._waiting - 1, self._held_bytes - size_bytes
        return slot

    def _end_turn(self, slot: Slot, sequence: SequenceRequest) -> None:
        slot.turn.release()
        self._table.leave(slot, sequence)

    async def _start(self, request: InferRequest) -> tuple[State, InferResult]:
        """On the NPC cluster with the fewest sequences. With no state yet, any other will do."""
        load, failure = self._table.load, None
        for npc_cluster in sorted(self._batchers, key=load.__getitem__):
            if npc_cluster.health().problem:
                continue
            load[npc_cluster] += 1  # So that those which start together are spread too.
            try:
                return await self._start_on(npc_cluster, request)
            except (CardFaultError, DeviceFullError) as error:
                failure = type(error)(str(error))  # Its traceback would keep the inputs.
            finally:
                load[npc_cluster] -= 1
        raise failure or fault_error(npc_cluster, npc_cluster.health().problem)

    async def _start_on(
        self, npc_cluster: HeldCluster, request: InferRequest
    ) -> tuple[State, InferResult]:
        state = State(npc_cluster, self._layout.initial_state(), self._memory)
        try:
            return state, await self._run(state, request)
        except BaseException:
            state.close()
            raise

    async def _go_on(
        self, slot: Slot, sequence: SequenceRequest, request: InferRequest
    ) -> tuple[State, InferResult]:
        if slot.state and slot.state.is_lost:
            self._table.end(slot, Ending.FAULT)
        if (state := slot.state) is None:
            raise self._table.unknown(sequence)
        try:
            return state, await self._run(state, request)
        except CardFaultError:
            self._table.end(slot, Ending.FAULT)
            raise self._table.unknown(sequence) from None

    async def _run(self, state: State, request: InferRequest) -> InferResult:
        batcher = self._batchers[state.npc_cluster]
        result = await batcher.infer(replace(request, inputs=request.inputs | state.values))
        if state.is_lost:
            raise fault_error(state.npc_cluster, state.npc_cluster.health().problem)
        return result

    def _stage(self, slot: Slot, sequence: SequenceRequest, state: State, outputs: Tensors) -> None:
        """Allocate whatever the commit will need, since that must not fail."""
        ran_with = state
        try:
            values = self._layout.next_state(outputs)
            if not (sequence.end or state.fits(values)):
                state = State(state.npc_cluster, values, self._memory)
        except BaseException:
            if sequence.start:
                ran_with.close()
            raise
        if sequence.start and state is not ran_with:
            ran_with.close()
        sequence.on_settle.append(partial(self._settle, slot, sequence, slot.state, state, values))

    def _settle(
        self,
        slot: Slot,
        sequence: SequenceRequest,
        before: State | None,
        state: State,
        values: Tensors,
        is_answered: bool,
    ) -> None:
        table = self._table
        if is_answered and (sequence.start or slot.state is before is not None):
            if sequence.start:
                table.end(slot, Ending.RESTARTED)
            if state is not slot.state:
                table.set_state(slot, state)
            if sequence.end:
                table.end(slot, Ending.FINISHED)
            else:
                state.overwrite(values)
        elif state is not before:
            state.close()
        self._end_turn(slot, sequence)
