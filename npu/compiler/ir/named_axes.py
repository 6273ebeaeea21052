"""The names that an ONNX file gives its inputs' axes, and setting lengths by them (`--dim`).

A name is any text, such as `past_sequence_length + 1`, so it need not be a symbol of the graph.
"""

import json
from collections.abc import Iterable, Mapping
from numbers import Integral

import msgspec

from npu.compiler.ir.graph import Graph
from npu.errors import InputError, quoted
from npu.isa import dims
from npu.isa.storage import stcm
from npu.isa.tile import Shape

# For each input, by name. An axis is its fixed length, its name, or None if it has neither.
Axes = tuple[int | str | None, ...]
Declared = Mapping[str, Axes]

_WORDS_FOR_UNKNOWN = ("unk", "unknown", "dynamic", "none", "any", "?", "*", "-1")


def means_unknown(name: str) -> bool:
    """Whether it is an exporter's placeholder for any dynamic length, and so ties no axes."""
    return name.lower() in _WORDS_FOR_UNKNOWN


def declared_by(graph: Graph) -> dict[str, Axes]:
    """The names that survive in a graph: those of its symbols."""
    return {
        name: tuple(x if isinstance(x, int) else dims.public_text(x) for x in node.shape)
        for name, node in graph.named_inputs.items()
    }


def with_lengths(declared: Declared, lengths: Mapping[str, int]) -> dict[str, Axes]:
    """With a length in place of each name that has one."""
    known = _names_in(declared.values())
    for name, length in lengths.items():
        if name not in known:
            advice = (
                f"its inputs have {', '.join(map(quoted, known))}"
                if known
                else "its inputs have no named axis, so give the shape of any that is not fixed"
            )
            raise InputError(f"the model has no axis {quoted(name)}: {advice}")
        if isinstance(length, bool) or not isinstance(length, Integral) or length < 0:
            raise InputError(f"axis {quoted(name)}: {length!r} is not a length")
    return {
        key: tuple(int(lengths[x]) if isinstance(x, str) and x in lengths else x for x in axes)
        for key, axes in declared.items()
    }


def fixed_shapes(declared: Declared) -> dict[str, Shape]:
    known = {key: tuple(x for x in axes if isinstance(x, int)) for key, axes in declared.items()}
    return {key: shape for key, shape in known.items() if len(shape) == len(declared[key])}


def known_shapes(
    declared: Declared, shapes: Mapping[str, Shape], lengths: Mapping[str, int]
) -> dict[str, Shape]:
    """`shapes`, and those of the other inputs that `lengths` leaves with no free axis."""
    found = fixed_shapes(with_lengths(declared, lengths)) if lengths else {}
    return {**found, **shapes}


def all_shapes(
    declared: Declared, shapes: Mapping[str, Shape], lengths: Mapping[str, int]
) -> dict[str, Shape]:
    """As `known_shapes`, but if there are any `lengths`, no axis may be left free."""
    known = known_shapes(declared, shapes, lengths)
    if lengths and known.keys() < declared.keys():  # A misspelt input gets an error of its own.
        free = {k: v for k, v in with_lengths(declared, lengths).items() if k not in known}
        raise InputError(f"some axes are still free: {_how_to_fix(free)}")
    return known


def _how_to_fix(free: Declared) -> str:
    """The flags that would give these inputs their lengths."""
    advice = []
    if names := _names_in(axes for axes in free.values() if None not in axes):
        advice.append(f"--dim NAME=LENGTH for {', '.join(map(quoted, names))}")
    if unnamed := [key for key, axes in free.items() if None in axes]:
        listed = ", ".join(map(quoted, unnamed))
        advice.append(f"--shape NAME=8x128 for each input with an unnamed axis: {listed}")
    return f"give {'; and '.join(advice)}"


def _names_in(inputs: Iterable[Axes]) -> list[str]:
    return list(dict.fromkeys(x for axes in inputs for x in axes if isinstance(x, str)))


def encode(declared: Declared) -> bytes:
    return json.dumps(declared).encode()


def decode(data: bytes, graph: Graph) -> dict[str, Axes]:
    try:
        declared = msgspec.json.decode(data, type=dict[str, Axes])
    except stcm.SIGNS_OF_DAMAGE:
        declared = None
    if declared is None or _fixed_lengths(declared) != _fixed_lengths(declared_by(graph)):
        raise stcm.damaged("its names of axes are malformed")
    return declared


def _fixed_lengths(declared: Declared) -> dict[str, list[int | None]]:
    return {k: [x if isinstance(x, int) else None for x in axes] for k, axes in declared.items()}
