"""The tables in docs/reference/operators.md, from the converters."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

import onnx

from npu.compiler.frontend import catalogue
from npu.compiler.frontend.context import OPERATORS
from npu.compiler.frontend.remedies import REMEDIES, remedy_for

PAGE = Path(__file__).parents[2] / "docs/reference/operators.md"
_TITLES = {"gguf": "GGUF", "contrib": "Fused by ONNX Runtime", "classical": "Classical models"}


def rows() -> dict[str, list[str]]:
    kinds = defaultdict(list)
    for name, converter in sorted(OPERATORS.items()):
        family = converter.__module__.partition(".ops.")[2].partition(".")[0]
        kinds[_TITLES.get(family, family.replace("_", " ").capitalize())].append(name)
    return {
        **dict(sorted(kinds.items())),
        "Through ONNX's own function bodies": sorted(catalogue.expandable()),
    }


def unsupported() -> dict[str, list[str]]:
    """By remedy: the operators that onnx defines, and the patterns for those of other domains."""
    defined = {
        f"{each.domain}.{each.name}".removeprefix(".")
        for each in onnx.defs.get_all_schemas()
        if each.domain in ("", "ai.onnx.ml")
    }
    missing = sorted(defined - OPERATORS.keys() - catalogue.expandable())
    names = {
        remedy: [x for x in patterns if not any(fnmatchcase(name, x) for name in missing)]
        for patterns, remedy in REMEDIES
    }
    for name in reversed(missing):
        names.setdefault(remedy_for(name), []).insert(0, name)
    return {remedy[0].upper() + remedy[1:]: each for remedy, each in names.items()}


def _with_table(text: str, heading: str, lines: Iterable[tuple[str, str]]) -> str:
    table = "".join(f"| {left} | {right} |\n" for left, right in lines)
    return re.sub(rf"(?<=\| {heading} \|\n\|---\|---\|\n)(\|.*\n)*", table, text)


def _listed(names: list[str]) -> str:
    return " ".join(f"`{name}`" for name in names)


def page() -> str:
    text = _with_table(PAGE.read_text(), "Operators", ((k, _listed(v)) for k, v in rows().items()))
    return _with_table(text, "Remedy", ((_listed(v), k) for k, v in unsupported().items()))
