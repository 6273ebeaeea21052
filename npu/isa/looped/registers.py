"""The registers of a launch: every formula of a program, evaluated once by straight-line code."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce

from npu.isa.dims import Dim, Symbolic

_Function = Callable[[int, int], int]
Reader = Callable[[Sequence[int]], tuple[int, ...]]  # Picks some of the registers of a launch.


def _broadcast(a: int, b: int) -> int:
    if a != b and 1 not in (a, b):
        raise ValueError(f"lengths {a} and {b} do not broadcast")
    return b if a == 1 else a


_FUNCTIONS: dict[str, _Function] = {
    "floordiv": operator.floordiv,
    "min": min,
    "max": max,
    "broadcast": _broadcast,
}


def reader_of(numbers: Sequence[int]) -> Reader:
    """It gives a tuple however many there are, and can be pickled."""
    return operator.itemgetter(*numbers) if len(numbers) > 1 else partial(_few, tuple(numbers))


def _few(numbers: Sequence[int], values: Sequence[int]) -> tuple[int, ...]:
    return (values[numbers[0]],) if numbers else ()


class Registers:
    """Formulas share their common parts, so a model's layers cost no more than one of them."""

    def __init__(self) -> None:
        self._initial: list[int] = []
        self._symbols: dict[str, int] = {}
        self._steps: dict[tuple[_Function, int, int], int] = {}
        self._numbers: dict[Dim, int] = {}

    def number(self, dim: Dim) -> int:
        """That of the register which will hold its value."""
        if (found := self._numbers.get(dim)) is None:
            found = self._formula(dim) if isinstance(dim, Symbolic) else self._new(dim)
            self._numbers[dim] = found
        return found

    def numbers(self, lengths: Iterable[Dim]) -> tuple[int, ...]:
        return tuple(map(self.number, lengths))

    def reader(self, lengths: Iterable[Dim]) -> Reader:
        return reader_of(self.numbers(lengths))

    def evaluate(self, sizes: Mapping[str, int]) -> list[int] | None:
        """None if some formula has no value at these sizes."""
        values = self._initial.copy()
        for name, number in self._symbols.items():
            values[number] = sizes[name]
        try:
            for (function, a, b), number in self._steps.items():
                values[number] = function(values[a], values[b])
        except (ValueError, ZeroDivisionError):
            return None
        return values

    def _new(self, value: int = 0) -> int:
        self._initial.append(value)
        return len(self._initial) - 1

    def _formula(self, dim: Symbolic) -> int:
        terms = []
        for atoms, coefficient in dim.terms:
            factors = [
                self._fold(_FUNCTIONS[atom.function], self.numbers(atom.operands))
                if atom.function
                else self._symbol(str(atom))
                for atom in atoms
            ]
            if coefficient != 1 or not atoms:
                factors.append(self.number(coefficient))
            terms.append(self._fold(operator.mul, factors))
        return self._fold(operator.add, terms)

    def _symbol(self, name: str) -> int:
        if name not in self._symbols:
            self._symbols[name] = self._new()
        return self._symbols[name]

    def _fold(self, function: _Function, operands: Iterable[int]) -> int:
        def step(a: int, b: int) -> int:
            if (function, a, b) not in self._steps:
                self._steps[function, a, b] = self._new()
            return self._steps[function, a, b]

        return reduce(step, operands)
