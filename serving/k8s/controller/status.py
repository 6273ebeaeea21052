"""Aggregates the daemons' reports into an NPUModel's status."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto

from daemonkit.k8s import Json
from npu.errors import quoted
from serving.k8s.controller.fleet import DaemonNode, Pod
from serving.k8s.npu_model import MAX_FAILURES, NpuModel
from serving.k8s.report import Phase, Report


class _Reason(Enum):
    """Why a node is not ready, most serious first."""

    LoadFailed = auto()
    NoHealthyCluster = auto()
    NoDaemon = auto()
    DaemonNotReady = auto()
    Loading = auto()


@dataclass(frozen=True)
class _Problem:
    node: str
    reason: _Reason
    message: str


@dataclass(frozen=True)
class Summary:
    generation: int
    desired_nodes: int
    problems: Sequence[_Problem]
    was_served: bool = False

    @classmethod
    def of(cls, model: NpuModel, nodes: Sequence[DaemonNode]) -> "Summary":
        selected = [target for target in nodes if model.is_meant_for(target.node.labels)]
        problems = filter(None, (_problem_at(target, model) for target in selected))
        reports = (report for target in nodes for _, report in target.daemons if report)
        was_served = model.was_served or any(each.serves(model) for each in reports)
        return cls(model.generation, len(selected), sorted(problems, key=_rank), was_served)

    @property
    def ready_nodes(self) -> int:
        return self.desired_nodes - len(self.problems)

    @property
    def failed_nodes(self) -> int:
        return sum(problem.reason is _Reason.LoadFailed for problem in self.problems)

    def status(self, previous: Json, now: datetime) -> Json:
        """Equal to `previous` if nothing has changed."""
        condition = {"type": "Ready", "observedGeneration": self.generation, **self._condition()}
        before, time = ready_condition(previous), now.strftime("%Y-%m-%dT%H:%M:%SZ")
        since = before.get("status") == condition["status"] and before.get("lastTransitionTime")
        condition["lastTransitionTime"] = since or time
        # It is never cleared: new daemons go by it after the ones that served the model are gone.
        served = previous.get("firstServedTime") or (self.was_served and time)
        return {
            **({"firstServedTime": served} if served else {}),
            "observedGeneration": self.generation,
            "desiredNodes": self.desired_nodes,
            "readyNodes": self.ready_nodes,
            "conditions": [condition],
            "failures": [
                {"node": each.node, "reason": each.reason.name, "message": each.message}
                for each in self.problems[:MAX_FAILURES]
                if each.reason is not _Reason.Loading
            ],
        }

    def _condition(self) -> Json:
        if not self.desired_nodes:
            message = "no Ready node both runs the daemon and matches spec.nodeSelector"
            return {"status": "False", "reason": "NoMatchingNodes", "message": message}
        if not self.problems:
            return {"status": "True", "reason": "Ready", "message": ""}
        first = self.problems[0]
        message = f"{first.node}: {first.message}"
        return {"status": "False", "reason": first.reason.name, "message": message}


def ready_condition(status: Json) -> Json:
    return next((each for each in status.get("conditions", ()) if each["type"] == "Ready"), {})


def _rank(problem: _Problem) -> int:
    return problem.reason.value


def _problem_at(target: DaemonNode, model: NpuModel) -> _Problem | None:
    """Of two daemons on a node, the one that is closer to ready counts."""
    problems = []
    for pod, report in target.daemons:
        if (found := _problem_of(pod, report, model)) is None:
            return None
        problems.append(_Problem(target.node.name, *found))
    absent = _Problem(target.node.name, _Reason.NoDaemon, "no daemon pod runs on the node")
    return max(problems, key=_rank, default=absent)


def _problem_of(pod: Pod, report: Report | None, model: NpuModel) -> tuple[_Reason, str] | None:
    if report is None:
        return _Reason.DaemonNotReady, f"pod {pod.name} has not reported"
    if not report.healthy:
        return _Reason.NoHealthyCluster, f"pod {pod.name} has no healthy NPC cluster"
    state = report.models.get(model.name)
    if state and (state.uid, state.generation) == (model.uid, model.generation):
        old = state.serving_generation
        meanwhile = f" (generation {old} is still served)" if old else ""
        if model.name in report.waiting_for:
            meanwhile += f" (pod {pod.name} is not ready without this model)"
        if state.phase is Phase.FAILED:
            return _Reason.LoadFailed, state.message + meanwhile
        if state.phase is Phase.LOADING:
            return _Reason.Loading, "loading" + meanwhile
        if state.phase is Phase.READY and pod.ready and report.ready:
            return None
    if not (pod.ready and report.ready):
        why = f": it lacks the model {quoted(report.waiting_for[0])}" if report.waiting_for else ""
        return _Reason.DaemonNotReady, f"pod {pod.name} is not ready{why}"
    return _Reason.Loading, "the daemon has yet to begin"
