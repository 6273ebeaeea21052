"""Parses and formats tiles and numbers. Nothing that is typed is ever evaluated as code."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from npu.errors import InputError, quoted
from npu.isa.dtypes import Array, DType
from npu.isa.tile import Space, Tile, dense_strides
from npu.isa.verification.verifier import MAX_ELEMENTS, MAX_RANK

_SHOWN_WHOLE, _EDGE_ITEMS, _MAX_SHOWN = 1000, 3, 100_000

_SLICE = r"\s*(?:\[(?P<slice>[^\[\]]*)\])?"
_NAMED = re.compile(r"\$?(?P<name>\w+)" + _SLICE)
_LITERAL = re.compile(
    r"(?P<space>\w+)@(?P<address>\w+)\s+(?P<dtype>\w+)\s*\[(?P<shape>[^\[\]]*)\]"
    r"\s*(?:by\s*\((?P<strides>[^()]*)\))?" + _SLICE
)


def parse_integer(text: str, what: str) -> int:
    """In decimal, or in hexadecimal after 0x."""
    if not re.fullmatch(r"[-+]?(0x[0-9a-f]{1,16}|[0-9]{1,20})", text := text.strip().lower()):
        raise InputError(f"expected {what}, got {quoted(text)}")
    return int(text, 16 if "x" in text else 10)


def parse_count(text: str, least: int = 1, most: int = 10**9) -> int:
    what = f"a number from {least} to {most:,}"
    if not least <= (count := parse_integer(text, what)) <= most:
        raise InputError(f"expected {what}, got {count}")
    return count


def parse_tile(text: str, named: Mapping[str, Tile]) -> Tile:
    """`$in0[2, :4]`, or `l1@0x40 FP16 [4,8] by (16,1) [2, :4]`."""
    if found := _LITERAL.fullmatch(text):
        tile = _literal(found)
    elif found := _NAMED.fullmatch(text):
        if (name := found["name"]) not in named:
            names = ", ".join(f"${each}" for each in named) or "none"
            raise InputError(f"there is no tile {quoted('$' + name)} here; there are: {names}")
        tile = named[name]
    else:
        raise InputError(
            f"expected a tile such as $out[0, :4] or l1@0x40 FP16 [4,8], got {quoted(text)}"
        )
    return _sliced(tile, found["slice"]) if found["slice"] else tile


def check_bounds(tile: Tile, size_bytes: int) -> None:
    start, stop = tile.extent
    if start < 0 or stop > size_bytes:
        raise InputError(
            f"{tile} is out of bounds: it reaches from {start:#x} to {stop:#x}, "
            f"and {tile.space} ends at {size_bytes:#x}"
        )


def parse_values(text: str, tile: Tile) -> Array:
    """One number for all of the tile, or one for each element in row-major order."""
    words = re.findall(r"[^\s,\[\]]+", text)
    if len(words) not in (1, tile.size):
        wanted = "one value" if tile.size == 1 else f"one value or {tile.size}"
        raise InputError(f"expected {wanted} for {tile}, got {len(words)}")
    values = np.array([_value(word, tile.dtype) for word in words], tile.dtype.numpy)
    return values.reshape(tile.shape if len(words) > 1 else ())


def format_values(array: Array, as_bits: bool = False) -> str:
    """A large tile is shown by its corners."""
    corners = math.prod(min(size, 2 * _EDGE_ITEMS) for size in array.shape)
    if corners > _MAX_SHOWN:
        raise InputError(f"{array.size:,} elements are too many to show: give a slice")
    digits = 2 * array.itemsize
    return np.array2string(
        array.view(f"u{array.itemsize}") if as_bits else array,
        max_line_width=100,
        threshold=_SHOWN_WHOLE,
        edgeitems=_EDGE_ITEMS,
        formatter={"all": (lambda bits: f"0x{bits:0{digits}x}") if as_bits else format_value},
    )


def format_value(value: object) -> str:
    """The fewest digits that give the same bits when typed."""
    return str(value).lower().removesuffix(".0")


def format_index(index: Sequence[int]) -> str:
    return f"[{','.join(map(str, index))}]" if len(index) else ""


def _literal(found: re.Match[str]) -> Tile:
    space, dtype = found["space"].upper(), found["dtype"].upper()
    if space not in Space.__members__:
        raise InputError(f"{quoted(found['space'])} is not a memory: use {', '.join(Space)}")
    if dtype not in DType.__members__:
        names = ", ".join(DType.__members__)
        raise InputError(f"{quoted(found['dtype'])} is not a type: use {names}")
    shape = _integers(found["shape"], "a length")
    if len(shape) > MAX_RANK or min(shape, default=1) < 1 or math.prod(shape) > MAX_ELEMENTS:
        raise InputError(
            f"a shape has up to {MAX_RANK} positive lengths and {MAX_ELEMENTS:,} elements"
        )
    given = found["strides"]
    strides = dense_strides(shape) if given is None else _integers(given, "a stride")
    if len(strides) != len(shape):
        raise InputError(f"expected a stride for each of {len(shape)} axes, got {len(strides)}")
    address = parse_integer(found["address"], "an address")
    return _tidy(Tile(Space[space], address, DType[dtype], shape, strides))


def _integers(text: str, what: str) -> tuple[int, ...]:
    return tuple(parse_integer(each, what) for each in text.split(",")) if text.strip() else ()


def _tidy(tile: Tile) -> Tile:
    """Reset the strides of axes of length one: they are unchecked, and could overflow in NumPy."""
    axes = zip(tile.shape, tile.strides, dense_strides(tile.shape), strict=True)
    return tile.viewed(tile.shape, [dense if size == 1 else given for size, given, dense in axes])


def _sliced(tile: Tile, text: str) -> Tile:
    items, rank = [each.strip() for each in text.split(",")], len(tile.shape)
    rest = items.index("...") if "..." in items else len(items)
    before, after = items[:rest], items[rest + 1 :]
    if len(before) + len(after) > rank:
        raise InputError(f"{quoted(text)} has too many indices for {tile}")
    items = [*before, *[":"] * (rank - len(before) - len(after)), *after]
    part = tile.part([_range(*each) for each in zip(items, tile.shape, strict=True)])
    kept = [axis for axis, item in enumerate(items) if ":" in item]
    return _tidy(part.transposed(kept))


def _range(item: str, size: int) -> range:
    """As in Python, but an index past the end is an error and is not clamped."""
    if ":" not in item:
        if not -size <= (index := parse_integer(item, "an index")) < size:
            raise InputError(f"index {index} is out of bounds for an axis of length {size}")
        return range(index % size, index % size + 1)
    words = [*item.split(":", 2), ""][:3]
    start, stop, step = (parse_integer(x, "an index") if x.strip() else None for x in words)
    if any(abs(each or 0) > size for each in (start, stop)):
        raise InputError(f"slice {quoted(item)} is out of bounds for an axis of length {size}")
    if step == 0 or not (indices := range(size)[start:stop:step]):
        raise InputError(f"slice {quoted(item)} has no elements")
    return indices


def _value(word: str, dtype: DType) -> float:
    if dtype is DType.BOOL:
        if word.lower() not in ("0", "1", "false", "true"):
            raise InputError(f"expected true or false, got {quoted(word)}")
        return word.lower() in ("1", "true")
    if dtype.kind == "f":
        try:
            value = float(word)
        except ValueError:
            raise InputError(f"expected a number, got {quoted(word)}") from None
        with np.errstate(over="ignore"):
            fits = "inf" in word.lower() or not np.isinf(dtype.numpy.type(value))
    else:
        value, limits = parse_integer(word, "an integer"), np.iinfo(dtype.numpy)
        fits = limits.min <= value <= limits.max
    if not fits:
        raise InputError(f"{word} does not fit in {dtype.name}")
    return value
