"""Verifies a kernel's `independent_rows=True`, by taint analysis of its unrolled statements.

Every element of every tile has a label: it depends on no row of the batch, on one row, or on more.
Each row of an output may depend only on the same row of the inputs. The analysis runs whenever a
program is made for some shapes, so no program in which the claim is false exists.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from functools import reduce

import numpy as np

from npu.compiler.custom.engines import LoweredStatement
from npu.compiler.custom.tiles import MisuseError, Operand, Storage, elements_of
from npu.compiler.ir.custom_form import Compute, Definition, Length, Line, Repeat, Statement
from npu.compiler.ir.custom_primitive import as_dim
from npu.isa import dims
from npu.isa.dtypes import Array
from npu.isa.instructions import Matmul, Vector

_NO_ROW = 0  # Row r has the label r + 1.


def batch_symbols(kernel: Definition) -> list[str]:
    """The symbols along which the kernel may be batched, and for which its claim is verified.

    Such a length is only ever a factor of a first axis, and the kernel does not compute with it.
    """

    def counts_rows(name: str) -> bool:
        batch = dims.symbol(name)
        for argument in kernel.arguments:
            for axis, size in enumerate(map(as_dim, argument.shape)):
                if name in dims.symbols(size) and (axis or not _is_multiple(size, batch)):
                    return False
        return not any(_computes_with({name}, body.statements) for body in kernel.bodies)

    return list(filter(counts_rows, kernel.symbols)) if kernel.independent_rows else []


def _computes_with(names: Set[str], statements: Sequence[Statement]) -> bool:
    """Whether a VME operand comes from these symbols, or from the counter of a loop over them."""
    for each in statements:
        if isinstance(each, Compute) and any(_mentions(x.length, names) for x in each.numbers):
            return True
        if isinstance(each, Repeat):
            inner = names | {each.symbol} if _mentions(each.count, names) else names
            if _computes_with(inner, each.body):
                return True
    return False


def _mentions(length: Length | None, names: Set[str]) -> bool:
    return length is not None and not names.isdisjoint(dims.symbols(as_dim(length)))


def _is_multiple(size: dims.Dim, batch: dims.Dim) -> bool:
    factor = size // batch
    return factor * batch == size and not dims.symbols(factor) & dims.symbols(batch)


def check_rows(
    kernel: Definition,
    sizes: Mapping[str, int],
    storages: Sequence[Storage],
    statements: Sequence[LoweredStatement],
) -> None:
    """`storages` are its arguments, and `statements` are in a valid order of execution."""
    for batch in batch_symbols(kernel):
        if sizes[batch] > 1:
            batched = [
                storage
                for argument, storage in zip(kernel.arguments, storages, strict=True)
                if storage.tile.size and any(_mentions(size, {batch}) for size in argument.shape)
            ]
            labels = _Labels(sizes[batch], [each for each in batched if each.is_input])
            labels.follow(statements)
            for output in (each for each in batched if not each.is_input):
                labels.check(output, kernel.line)


class _Labels:
    def __init__(self, rows: int, inputs: Sequence[Storage]) -> None:
        self._rows = rows
        self._mixed = np.array(rows + 1, np.min_scalar_type(rows + 1))
        self._clean = np.zeros_like(self._mixed)
        self._labels = {storage: self._numbered(storage) for storage in inputs}

    def _numbered(self, storage: Storage) -> Array:
        labels = np.arange(1, self._rows + 1, dtype=self._mixed.dtype)
        return labels.repeat(storage.tile.size // self._rows)

    def follow(self, statements: Iterable[LoweredStatement]) -> None:
        for lowered in statements:
            labels, storage = self._result(lowered), lowered.target.storage
            if storage not in self._labels:
                self._labels[storage] = np.zeros(storage.tile.size, self._mixed.dtype)
            elements_of(lowered.target, self._labels[storage])[...] = labels

    def check(self, output: Storage, line: Line) -> None:
        found, own = self._labels[output], self._numbered(output)
        if not (wrong := (found != own) & (found != _NO_ROW)).any():
            return
        first = wrong.argmax()
        source = "several rows" if found[first] == self._mixed else f"row {found[first] - 1}"
        raise MisuseError(
            line,
            f"it declares independent_rows=True, but row {own[first] - 1} of the output "
            f"{output.name} depends on {source} of the inputs; remove independent_rows, or keep "
            "the rows apart",
        )

    def _result(self, lowered: LoweredStatement) -> Array:
        reads = list(map(self._read, lowered.reads))
        match lowered.instructions[0]:
            case Matmul():
                left, right, *sums = reads
                depth = (0, 2)[: right.ndim - 1]  # Bytes come as (depth / 4, columns, 4).
                columns = self._reduced(right, depth).reshape(-1)
                return self._merged(self._reduced(left, (1,)), columns, *sums)
            case Vector() as vector:
                values = [*reads, *[self._clean] * len(vector.scalars)]
                values = [x[(None,) * (len(vector.shape) - x.ndim)] for x in values]
                for step in vector.steps:
                    value = self._merged(*(values[each] for each in step.operands))
                    values.append(self._reduced(value, vector.row_axes) if step.reduces else value)
                return values[-1]
        return reads[0]

    def _read(self, operand: Operand) -> Array:
        if operand.storage not in self._labels or not operand.tile.size:
            return np.broadcast_to(self._clean, operand.tile.shape)
        return elements_of(operand, self._labels[operand.storage])

    def _merged(self, *labels: Array) -> Array:
        def merge(a: Array, b: Array) -> Array:
            low, high = np.minimum(a, b), np.maximum(a, b)
            return np.where((low == _NO_ROW) | (low == high), high, self._mixed)

        return reduce(merge, labels)

    def _reduced(self, labels: Array, axes: tuple[int, ...]) -> Array:
        high = labels.max(axes, keepdims=True, initial=_NO_ROW)
        agree = ((labels == high) | (labels == _NO_ROW)).all(axes, keepdims=True)
        return np.where(agree, high, self._mixed)
