"""Tiles as a kernel sees them: sliced like NumPy's arrays, and assigned expressions."""

from collections.abc import Callable, Iterator
from typing import Any

from npu.compiler.ir import custom_form as form
from npu.compiler.ir.custom_form import Cut, Number, Reorder, Reshape, View
from npu.isa import dims
from npu.isa.dims import Dim, Dims
from npu.isa.dtypes import DType, tensor_type
from npu.isa.tile import Space
from npu.kernels.expressions import Expression, Value, number
from npu.kernels.lengths import count_of, dim_of, shape_of, stored
from npu.kernels.lines import kernel_error
from npu.kernels.recording import Recording


def _in_place(operator: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "Tile", other: object) -> "Tile":
        assign(self, operator(self, other))
        return self

    return method


class Tile(Value):
    """An argument in DDR, a tile of LLB, L1 or IM, or a view of one."""

    def __init__(
        self, recording: Recording, space: Space, view: View, dtype: DType, shape: Dims
    ) -> None:
        super().__init__(dtype, shape)
        self._recording, self._space, self._view = recording, space, view

    def __repr__(self) -> str:
        return f"<Tile {tensor_type(self._dtype, self._shape)} in {self._space.name}>"

    def __len__(self) -> int:
        return len(range(self.shape[0]))

    def __iter__(self) -> Iterator["Tile"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> "Tile":
        """As in NumPy, except that a slice past the end is an error and is not clamped."""
        parts = list(key) if isinstance(key, tuple) else [key]
        dots = [place for place, part in enumerate(parts) if part is ...]
        spare = self.ndim - sum(part is not None and part is not ... for part in parts)
        if spare < 0 or len(dots) > 1:
            raise kernel_error(f"too many indices for {self!r}")
        for place in dots:
            parts[place : place + 1] = [slice(None)] * spare
        line, shape, axis = self._recording.line(), list(self._shape), 0
        steps: list[Cut | Reshape] = []
        for part in parts:
            if part is None:
                shape.insert(axis, 1)
                steps.append(Reshape(line, tuple(map(stored, shape))))
            elif not isinstance(part, slice):
                steps.append(Cut(line, axis, stored(_from_end(part, shape.pop(axis)))))
                continue
            elif not (part.start is part.stop is part.step is None):
                start, shape[axis], step = _range(part, shape[axis])
                steps.append(Cut(line, axis, stored(start), stored(shape[axis]), step))
            axis += 1
        return self._viewed(tuple(shape), *steps)

    def __setitem__(self, key: Any, value: object) -> None:
        target = self[key]
        # `tile[key] += x` ends by assigning the part to itself.
        if not (isinstance(value, Tile) and value._view == target._view):
            assign(target, value)

    def reshape(self, *shape: Any) -> "Tile":
        sizes = list(shape_of(shape[0] if len(shape) == 1 else shape))
        if -1 in sizes:
            others = dims.product(size for size in sizes if size != -1)
            sizes[sizes.index(-1)] = dims.product(self._shape) // dims.maximum(others, 1)
        step = Reshape(self._recording.line(), tuple(map(stored, sizes)))
        return self._viewed(tuple(sizes), step)

    def transpose(self, *axes: Any) -> "Tile":
        given = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        order = tuple(x + self.ndim if x < 0 else x for x in given or range(self.ndim)[::-1])
        if sorted(order) != list(range(self.ndim)):
            raise kernel_error(f"{list(given)} is not an order of the axes of {self!r}")
        step = Reorder(self._recording.line(), tuple(map(int, order)))
        return self._viewed(tuple(self._shape[axis] for axis in order), step)

    @property
    def T(self) -> "Tile":  # noqa: N802
        return self.transpose()

    __iadd__, __isub__ = _in_place(Value.__add__), _in_place(Value.__sub__)
    __imul__, __itruediv__ = _in_place(Value.__mul__), _in_place(Value.__truediv__)
    __iand__, __ior__ = _in_place(Value.__and__), _in_place(Value.__or__)
    __ixor__, __ipow__ = _in_place(Value.__xor__), _in_place(Value.__pow__)
    __ilshift__, __irshift__ = _in_place(Value.__lshift__), _in_place(Value.__rshift__)

    def _viewed(self, shape: Dims, *steps: Cut | Reorder | Reshape) -> "Tile":
        view = View(self._view.owner, self._view.number, self._view.steps + steps)
        return Tile(self._recording, self._space, view, self._dtype, shape)

    def _writes(self) -> int:
        return self._recording.writes[self._view.owner, self._view.number]


def _from_end(index: object, length: Dim) -> Dim:
    dim = dim_of(index)
    return dim + length * dims.less(dim, 0)


def _range(part: slice, length: Dim) -> tuple[Dim, Dim, int]:
    """A slice's start, count and step."""
    step = 1 if part.step is None else dim_of(part.step)
    if not isinstance(step, int) or not step:
        raise kernel_error("a slice's step must be a fixed number, and not zero")
    first, last = (0, length) if step > 0 else (length - 1, -1)
    start = first if part.start is None else _from_end(part.start, length)
    stop = last if part.stop is None else _from_end(part.stop, length)
    return start, count_of(start, stop, step), step


def view_of(recording: Recording, tile: object, role: str, *spaces: Space) -> View:
    """The view of an operand, after checking that it is a tile in one of these memories."""
    if not isinstance(tile, Tile) or tile._space not in spaces:
        got = repr(tile) if isinstance(tile, Tile) else type(tile).__name__.lower()
        raise kernel_error(
            f"{role} must be a tile in {' or '.join(x.name for x in spaces)}, not {got}"
        )
    if tile._recording is not recording:
        raise kernel_error(f"{role} is a tile of another NPC or call; do not reuse its tiles")
    return tile._view


def assign(target: Tile, value: object) -> None:
    recording = target._recording
    view = view_of(recording, target, "what the VME writes", Space.L1)
    root = value if isinstance(value, Value) else number(value, target._dtype.in_registers)
    if isinstance(root, Value) and root._dtype.in_registers is not target._dtype.in_registers:
        raise kernel_error(
            f"cannot assign {root._dtype.name} to {target!r}; convert it with astype"
        )
    order = _post_order(root)
    tiles = [each for each in order if isinstance(each, Tile)]
    views = [view_of(recording, x, "what the VME reads", Space.L1, Space.IM) for x in tiles]
    inputs = list(dict.fromkeys(views))
    numbers = list(dict.fromkeys(each for each in order if isinstance(each, Number)))
    steps = [each for each in order if isinstance(each, Expression)]
    places = {id(tile): inputs.index(own) for tile, own in zip(tiles, views, strict=True)}
    places |= {id(x): len(inputs) + numbers.index(x) for x in order if isinstance(x, Number)}
    places |= {id(x): n for n, x in enumerate(steps, len(inputs) + len(numbers))}
    axes = {each.axes for each in steps if each.axes is not None}
    if len(axes) > 1:
        raise kernel_error("the reductions of one assignment must all be over the same axes")
    operations = tuple(
        form.Operation(x.function, x._dtype, tuple(places[id(y)] for y in x.operands), bool(x.axes))
        for x in steps
    )
    parts = tuple(inputs), tuple(numbers), operations, min(axes, default=())
    recording.add(form.Compute(recording.line(), view, *parts), view)


def _post_order(root: Value | Number) -> list[Value | Number]:
    """The expression's values in topological order: each once, after its operands."""
    order: dict[int, Value | Number] = {}

    def visit(value: Value | Number) -> None:
        if id(value) in order:
            return
        if isinstance(value, Expression):
            for operand, writes in zip(value.operands, value.writes, strict=True):
                if isinstance(operand, Tile) and operand._writes() != writes:
                    raise kernel_error(
                        f"{operand!r} has been written since this expression was made of it, and "
                        "an expression is computed only when assigned; assign it before that"
                    )
                visit(operand)
        order[id(value)] = value

    visit(root)
    return list(order.values())
