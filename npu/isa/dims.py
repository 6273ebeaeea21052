"""Symbolic lengths of axes, which depend on the input shapes, such as `batch*sequence + 1`.

A `Dim` is an int, or a polynomial over symbols and a few functions. Polynomials are kept in one
normal form, so equal ones compare equal; that they differ proves nothing until the sizes are known.
"""

import ast
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, reduce

_MAX_TEXT = 20_000
_LONG_TEXT = 1000  # A few more operators could take such a formula past the limit.
_SIGNED = "_i"
_LONGER_THAN_ANY_AXIS = 2**31 - 1  # Exporters write "to the end" as this, or larger.
_TYPICAL_LENGTH = 1024
_REMEMBERED = 1 << 13  # Layers repeat, and so does their arithmetic.


class TooComplexError(ValueError):
    pass


class _Atom(str):
    """A symbol, or a function of dims that has no simpler form.

    It is its own text, because atoms are hashed and sorted so often that compile time shows it.
    """

    function = ""
    operands: tuple["Dim", ...] = ()
    never_negative = True


_Product = tuple[_Atom, ...]


@dataclass(frozen=True, eq=False)
class Symbolic:
    """A sum of products of atoms, each with its coefficient."""

    terms: tuple[tuple[_Product, int], ...]
    _text: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __add__(self, other: "Dim") -> "Dim":
        return _add(self, other)

    def __mul__(self, other: "Dim") -> "Dim":
        return _multiply(self, other)

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    def __floordiv__(self, other: "Dim") -> "Dim":
        return _floordiv(self, other)

    def __rfloordiv__(self, other: "Dim") -> "Dim":
        return _floordiv(other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return self._text


Dim = int | Symbolic
Dims = tuple[Dim, ...]
Estimate = Callable[[Dim], int]  # The value to plan for, where that of a formula is not known.


def symbol(name: str) -> Dim:
    """`name` must be a Python identifier."""
    atom = _Atom(name)
    atom.never_negative = not name.startswith(_SIGNED)
    return Symbolic((((atom,), 1),), str(atom))


def private_name(number: int, signed: bool) -> str:
    """For a symbol that a run's data gives. A `signed` one is any integer, and not a length."""
    return f"{_SIGNED if signed else '_n'}{number}"


@lru_cache(maxsize=_REMEMBERED)
def symbols(dim: Dim) -> frozenset[str]:
    found: set[str] = set()
    for atoms, _ in _terms(dim):
        for atom in atoms:
            found.update(*map(symbols, atom.operands) if atom.function else [[str(atom)]])
    return frozenset(found)


def may_be_anything(dim: Dim) -> bool:
    """Whether it depends on a signed symbol: then a -1 or a 0 may mean what ONNX says of them."""
    return any(name.startswith(_SIGNED) for name in symbols(dim))


def symbol_name(dim: Dim) -> str | None:
    atom = _as_atom(dim)
    return str(atom) if atom and not atom.function else None


def public_text(dim: Dim) -> str | None:
    """Its formula, unless that has a symbol that the model left unnamed: those start with `_`."""
    return None if re.search(r"\b_", repr(dim)) else repr(dim)


def is_unwieldy(dim: Dim) -> bool:
    """Whether its formula is so long that it should be computed on the card, as a new symbol."""
    return isinstance(dim, Symbolic) and len(repr(dim)) > _LONG_TEXT


def product(dims: Iterable[Dim]) -> Dim:
    return reduce(operator.mul, dims, 1)


def differ(a: Dim, b: Dim) -> bool:
    """Whether they are already known to be unequal."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def may_reach(dim: Dim, length: int) -> bool:
    """Whether it is at least that, or could be once the sizes are known."""
    return isinstance(dim, Symbolic) or dim >= length


@lru_cache(maxsize=_REMEMBERED)
def typical(dim: Dim) -> int:
    """A stand-in for its value, by which strides can be put in order. It proves nothing."""
    return sum(c * _TYPICAL_LENGTH ** len(atoms) for atoms, c in _terms(dim))


def ceil_div(a: Dim, b: int) -> Dim:
    return (a + (b - 1)) // b


@lru_cache(maxsize=_REMEMBERED)
def quotient(a: Dim, b: Dim) -> Dim | None:
    """The formula that gives `a` when it is multiplied by `b`, if there is one."""

    def leading(dim: Dim) -> tuple[_Product, int]:
        return max(_terms(dim), key=lambda term: (len(term[0]), term[0]))

    found: Dim = 0
    divisor, scale = leading(b)
    while a != 0:
        atoms, coefficient = leading(a)
        if not scale or coefficient % scale or not Counter(divisor) <= Counter(atoms):
            return None
        left = tuple(sorted((Counter(atoms) - Counter(divisor)).elements()))
        term = _sum([(left, coefficient // scale)])
        found, a = found + term, a - term * b
    return found


@lru_cache(maxsize=_REMEMBERED)
def never_negative(dim: Dim) -> bool:
    return all(c >= 0 and all(atom.never_negative for atom in atoms) for atoms, c in _terms(dim))


def minimum(a: Dim, b: Dim) -> Dim:
    if _at_most(a, b) or _at_most(b, a):
        return a if _at_most(a, b) else b
    return _call("min", sorted((a, b), key=repr), never_negative(a) and never_negative(b))


def maximum(a: Dim, b: Dim) -> Dim:
    if _at_most(a, b) or _at_most(b, a):
        return b if _at_most(a, b) else a
    return _call("max", sorted((a, b), key=repr), never_negative(a) or never_negative(b))


def less(a: Dim, b: Dim) -> Dim:
    """One if a < b, else zero."""
    return 1 if _at_most(a + 1, b) else minimum(maximum(b - a, 0), 1)


def equal(a: Dim, b: Dim) -> Dim:
    """One if a == b, else zero."""
    return 1 - less(a, b) - less(b, a)


@lru_cache(maxsize=_REMEMBERED)
def broadcast(*dims: Dim) -> Dim:
    """The length that NumPy's broadcasting gives these. Raises ValueError if it cannot."""
    found: set[Dim] = set()
    for dim in dims:
        atom = _as_atom(dim)
        found |= set(atom.operands) if atom and atom.function == "broadcast" else {dim}
    found.discard(1)
    known = sorted(dim for dim in found if isinstance(dim, int))
    if len(known) > 1:
        raise ValueError(f"lengths {known[0]} and {known[1]} do not broadcast")
    # Beside n, min(n, limit) is n or one, or else the model cannot run.
    found -= {dim for dim in found if _is_clamp_of(dim, found)}
    if known or len(found) <= 1:
        return [*known, *found, 1][0]
    return _call("broadcast", sorted(found, key=repr), True)


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    def value(atom: _Atom) -> int:
        if not atom.function:
            return sizes[atom]
        return evaluate(_FUNCTIONS[atom.function](*(evaluate(x, sizes) for x in atom.operands)), {})

    if not isinstance(dim, Symbolic):
        return dim
    return sum(c * math.prod(map(value, atoms)) for atoms, c in dim.terms)


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """A key is a symbol's name, or the text of a call such as `min(n, 8)`. Others stay."""

    def value(atom: _Atom) -> Dim:
        if atom in values or not atom.function:
            return values[atom] if atom in values else symbol(atom)
        return _FUNCTIONS[atom.function](*(substitute(x, values) for x in atom.operands))

    if not isinstance(dim, Symbolic) or not any(key in repr(dim) for key in values):
        return dim
    return sum(c * product(map(value, atoms)) for atoms, c in dim.terms)


def is_broadcast(dim: Dim) -> bool:
    return (atom := _as_atom(dim)) is not None and atom.function == "broadcast"


def parse(text: str) -> Dim:
    """The inverse of `repr`."""
    operators = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}

    def walk(node: ast.expr) -> Dim:
        match node:
            case ast.Constant(int(value)):
                return int(value)
            case ast.Name(name):
                return symbol(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -walk(operand)
            case ast.BinOp(left, op, right) if type(op) in operators:
                result: Dim = operators[type(op)](walk(left), walk(right))
                return result
            case ast.Call(ast.Name(name), operands, []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(walk, operands))
        raise ValueError(f"{text!r} is not a length")

    if len(text) <= _MAX_TEXT:
        with suppress(MemoryError):  # Python's parser says so when its stack is full.
            return walk(ast.parse(text, mode="eval").body)
    raise TooComplexError("a length's formula is too long")


def _terms(dim: Dim) -> tuple[tuple[_Product, int], ...]:
    return dim.terms if isinstance(dim, Symbolic) else (((), dim),)


@lru_cache(maxsize=_REMEMBERED)
def _add(a: Symbolic, b: Dim) -> Dim:
    return _sum([*a.terms, *_terms(b)])


@lru_cache(maxsize=_REMEMBERED)
def _multiply(a: Symbolic, b: Dim) -> Dim:
    return _sum((tuple(sorted(p + q)), c * d) for p, c in a.terms for q, d in _terms(b))


def _sum(terms: Iterable[tuple[_Product, int]]) -> Dim:
    total: dict[_Product, int] = {}
    for atoms, coefficient in terms:
        total[atoms] = total.get(atoms, 0) + coefficient
    constant = total.pop((), 0)
    if not (kept := sorted(term for term in total.items() if term[1])):
        return constant
    if constant:
        kept.append(((), constant))
    parts = []
    for atoms, coefficient in kept:
        factors = (str(abs(coefficient)),) if abs(coefficient) != 1 or not atoms else ()
        parts.append(("- " if coefficient < 0 else "+ ") + "*".join(factors + atoms))
    if len(text := " ".join(parts).removeprefix("+ ")) > _MAX_TEXT:
        raise TooComplexError("a length depends on the input shapes in too complex a way")
    return Symbolic(tuple(kept), text)


def _as_atom(dim: Dim) -> _Atom | None:
    match _terms(dim):
        case [([atom], 1)]:
            return atom
    return None


def _call(function: str, operands: list[Dim], is_never_negative: bool) -> Dim:
    atom = _Atom(f"{function}({', '.join(map(repr, operands))})")
    atom.function, atom.operands, atom.never_negative = function, tuple(operands), is_never_negative
    return _sum([((atom,), 1)])


def _at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b is certain."""
    if isinstance(a, Symbolic) and isinstance(b, int) and b >= _LONGER_THAN_ANY_AXIS:
        return symbol_name(a) is not None and never_negative(a)
    return never_negative(b - a)


def _is_clamp_of(dim: Dim, others: set[Dim]) -> bool:
    atom = _as_atom(dim)
    return bool(atom and atom.function == "min" and others.intersection(atom.operands))


@lru_cache(maxsize=_REMEMBERED, typed=True)
def _floordiv(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise ValueError("a length is divided by zero")
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if isinstance(b, Symbolic) and (exact := quotient(a, b)) is not None:
        return exact
    whole: list[tuple[_Product, int]] = []
    rest = list(_terms(a))
    if len(_terms(b)) == 1:
        ((divisor, scale),) = _terms(b)
        for atoms, coefficient in _terms(a):
            if coefficient % scale == 0 and Counter(divisor) <= Counter(atoms):
                rest.remove((atoms, coefficient))
                left = Counter(atoms) - Counter(divisor)
                whole.append((tuple(sorted(left.elements())), coefficient // scale))
    remainder = _sum(rest)
    if isinstance(remainder, int) and (isinstance(b, int) or remainder == 0):
        return _sum(whole) + (remainder // b if isinstance(b, int) else 0)
    positive = never_negative(remainder) and never_negative(b)
    return _sum(whole) + _call("floordiv", [remainder, b], positive)


_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "floordiv": _floordiv,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}
