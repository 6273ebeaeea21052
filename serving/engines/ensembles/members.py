"""Finds an ensemble's members among the loaded models, and checks that they fit together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from npu.errors import ModelError, quoted
from npu.isa.tile import Shape
from serving.core.config import MAX_ENSEMBLE_STEPS, EnsembleStep, ModelConfig
from serving.core.interface import ModelInterface, compatible
from serving.core.request import InferRequest
from serving.engines.engine import InferResult
from serving.errors import UnknownModelError

MAX_DEPTH = 8


class Member(Protocol):
    """A served model, which is a layer above."""

    name: str
    config: ModelConfig
    interface: ModelInterface

    @property
    def generator(self) -> object: ...

    def can_run(self) -> bool: ...

    def held(self) -> AbstractContextManager[None]: ...

    def in_use(self) -> AbstractContextManager[None]: ...

    async def run(self, request: InferRequest) -> InferResult: ...


# By name and version. It raises UnknownModelError.
Find = Callable[[str, str], Member]


def member_of(step: EnsembleStep, find: Find) -> Member:
    try:
        return find(step.model, step.version)
    except UnknownModelError:
        which = f"version {step.version} of its model" if step.version else "its model"
        raise ModelError(f"step {quoted(step.model)}: {which} is not loaded") from None


def all_members(name: str, steps: Sequence[EnsembleStep], find: Find) -> list[Member]:
    """One for each step, of this ensemble and of those inside it."""
    found = []

    def visit(own: Sequence[EnsembleStep], path: tuple[str, ...]) -> None:
        for step in own:
            check_nesting(path, step.model)
            found.append(member := member_of(step, find))
            if len(found) > MAX_ENSEMBLE_STEPS:
                raise ModelError(f"expected at most {MAX_ENSEMBLE_STEPS} steps in all, got more")
            visit(member.config.steps, (*path, step.model))

    visit(steps, (name,))
    return found


def check_nesting(path: Sequence[str], member: str) -> None:
    """`path` has the ensembles that lead to the member, from the outermost."""
    if member in path or len(path) > MAX_DEPTH:
        problem = "contains itself" if member in path else f"is nested over {MAX_DEPTH} deep"
        raise ModelError(f"an ensemble {problem}: {' -> '.join(map(quoted, (*path, member)))}")


def check_members(name: str, config: ModelConfig, interface: ModelInterface, find: Find) -> None:
    """Raises ModelError unless the models that are loaded now can do its steps."""
    stateful = [
        each.name for each in all_members(name, config.steps, find) if each.config.sequences
    ]
    for twice in (each for each in stateful if stateful.count(each) > 1):
        raise ModelError(f"model {quoted(twice)} is stateful, so only one step may use it")
    given = {x: _End.of(interface, "input", x, "the ensemble") for x in interface.inputs}
    for step in config.steps:
        member = member_of(step, find)
        try:
            _check_step(step, member, interface.max_batch_size)
        except ModelError as error:
            raise ModelError(f"step {quoted(step.model)}: {error}") from None
        for own, tensor in step.inputs.items():
            _check_ends(tensor, given[tensor], _End.in_member(member, "input", own))
        given |= {x: _End.in_member(member, "output", own) for own, x in step.outputs.items()}
    for tensor in interface.outputs:
        _check_ends(tensor, given[tensor], _End.of(interface, "output", tensor, "the ensemble"))


def _check_step(step: EnsembleStep, member: Member, max_batch_size: int) -> None:
    interface = member.interface
    if member.generator:
        raise ModelError("a language model has several responses, so it cannot be a member")
    if 0 < (limit := interface.max_rows or 0) < max_batch_size:
        raise ModelError(
            f"its max_batch_size is {limit}, less than the ensemble's {max_batch_size}"
        )
    maps = ("input", step.inputs, interface.inputs), ("output", step.outputs, interface.outputs)
    for role, mapped, tensors in maps:
        for name in (each for each in mapped if each not in tensors):
            known = ", ".join(map(quoted, tensors))
            raise ModelError(f"there is no {role} {quoted(name)}: the model has {known}")
    for name in interface.inputs:
        if name not in step.inputs and name not in interface.optional_inputs:
            raise ModelError(f"its input {quoted(name)} is not in the input_map")


class _End(NamedTuple):
    """What gives a tensor or takes it. `shape` has any batch axis, and `dims` has none."""

    place: str
    datatype: str
    shape: Shape
    dims: Shape

    @classmethod
    def of(cls, interface: ModelInterface, role: str, name: str, owner: str) -> "_End":
        view = (interface.inputs if role == "input" else interface.outputs)[name]
        shape = view.model_shape if owner == "the ensemble" else view.shape
        dims = shape[bool(interface.max_batch_size) :] or (1,)
        return cls(f"{role} {quoted(name)} of {owner}", view.datatype, shape, dims)

    @classmethod
    def in_member(cls, member: Member, role: str, name: str) -> "_End":
        return cls.of(member.interface, role, name, f"model {quoted(member.name)}")

    def __str__(self) -> str:
        return f"{self.datatype} {list(self.shape)} as {self.place}"


def _check_ends(tensor: str, source: _End, target: _End) -> None:
    """As in Triton, a model with a batch axis may be joined to one without."""
    fits = compatible(source.shape, target.shape) or compatible(source.dims, target.dims)
    if source.datatype != target.datatype or not fits:
        raise ModelError(f"tensor {quoted(tensor)} is {source}, but {target}")


def shapes_across(shape: Shape) -> Iterator[Shape]:
    """A tensor's shape, and those that it may take at a join of that kind."""
    yield shape
    yield (1, *shape)
    if shape[:1] == (1,):
        yield shape[1:]
    if len(shape) == 1:
        yield (*shape, 1)
    if shape[1:] == (1,):
        yield shape[:1]
