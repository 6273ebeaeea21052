"""Takes one request through an ensemble's steps, each as soon as its inputs are there."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, replace

from npu.errors import DeviceFullError, NpuError, quoted
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array
from npu.isa.tile import Shape
from serving.core.config import EnsembleStep
from serving.core.interface import compatible
from serving.core.request import InferRequest
from serving.core.tensors import Tensors
from serving.engines.engine import InferResult
from serving.engines.ensembles.members import Member, shapes_across
from serving.engines.ensembles.tensors import RequestTensors
from serving.errors import MemberError, outcome_of


@dataclass(frozen=True, eq=False)
class BoundStep:
    step: EnsembleStep
    member: Member
    is_stateful: bool


def needed_steps(steps: Sequence[BoundStep], outputs: Collection[str]) -> list[BoundStep]:
    """With only the outputs that are needed. A stateful step must see its whole sequence."""
    wanted, needed = set(outputs), []
    for each in reversed(steps):
        own = {name: tensor for name, tensor in each.step.outputs.items() if tensor in wanted}
        if own or each.is_stateful:
            needed.append(replace(each, step=replace(each.step, outputs=own)))
            wanted.update(each.step.inputs.values())
    return needed[::-1]


class EnsembleRun:
    """`request` has checked inputs, and names every output that is wanted."""

    def __init__(
        self,
        steps: Sequence[BoundStep],
        request: InferRequest,
        npc_clusters: Sequence[HeldCluster],
        make_room: Callable[[], Awaitable[bool]],
    ) -> None:
        self._waiting, self._request, self._make_room = list(steps), request, make_room
        self._running: dict[asyncio.Task[InferResult], BoundStep] = {}
        self._tensors = RequestTensors(npc_clusters)
        self._readers = Counter(x for each in steps for x in set(each.step.inputs.values()))
        self._unmade = {x for each in steps for x in each.step.outputs.values()}
        self.outputs: Tensors = {}
        self.labels: dict[str, Sequence[str]] = {}
        self.last: HeldCluster | None = None
        self.queue_ns = self.compute_ns = 0

    async def run(self) -> None:
        """If a step fails, or this is cancelled, the other steps are cancelled."""
        try:
            for name, tensor in self._request.inputs.items():
                self._tensors.put(name, tensor)
            while self._waiting or self._running:
                self._start_ready_steps()
                done, _ = await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    await self._finish(self._running.pop(task), task.result())
        finally:
            for task in self._running:
                task.cancel()
            self._tensors.close()
            await asyncio.gather(*self._running, return_exceptions=True)

    def _start_ready_steps(self) -> None:
        for each in [x for x in self._waiting if self._unmade.isdisjoint(x.step.inputs.values())]:
            self._waiting.remove(each)
            views = each.member.interface.inputs
            inputs = {
                name: fitted(self._tensors[tensor], views[name].shape)
                for name, tensor in each.step.inputs.items()
                if tensor in self._tensors  # Or else it is an optional input that was left out.
            }
            request = replace(
                self._request,
                inputs=inputs,
                outputs=dict.fromkeys(each.step.outputs, 0),
                sequence=self._request.sequence if each.is_stateful else None,
            )
            self._running[asyncio.create_task(_call(each.member, request))] = each

    async def _finish(self, each: BoundStep, result: InferResult) -> None:
        self.queue_ns += result.queue_ns
        self.compute_ns += result.run.total_ns
        self.last = result.npc_cluster
        for tensor in set(each.step.inputs.values()):
            await self._tensors.count_read(tensor, result.npc_cluster)
            self._readers[tensor] -= 1
            if not self._readers[tensor]:
                self._tensors.free(tensor)
        for name, tensor in each.step.outputs.items():
            if tensor in self._request.outputs:
                self.outputs[tensor] = result.outputs[name]
                own = each.member.interface.outputs[name].labels
                self.labels[tensor] = own or result.labels.get(name, ())
            if self._readers[tensor]:
                await self._keep(tensor, result.outputs[name], result.npc_cluster)
            self._unmade.remove(tensor)

    async def _keep(self, name: str, data: Array, npc_cluster: HeldCluster | None) -> None:
        while True:
            try:
                return self._tensors.put(name, data, npc_cluster)
            except DeviceFullError as error:
                if not await self._make_room():
                    raise MemberError(outcome_of(error), str(error)) from None


async def _call(member: Member, request: InferRequest) -> InferResult:
    try:
        with member.in_use():
            return await member.run(request)
    except NpuError as error:
        raise MemberError(outcome_of(error), f"step {quoted(member.name)}: {error}") from None


def fitted(tensor: Array, shape: Shape) -> Array:
    """With an axis of 1 more or less, if only that keeps it from having this shape."""
    found = next((x for x in shapes_across(tensor.shape) if compatible(x, shape)), tensor.shape)
    return tensor.reshape(found)
