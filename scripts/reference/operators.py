"""The table in docs/reference/operators.md, from the converters."""

import re
from collections import defaultdict
from pathlib import Path

import onnx

from npu.compiler.frontend import catalogue
from npu.compiler.frontend.context import OPERATORS

PAGE = Path(__file__).parents[2] / "docs/reference/operators.md"
_ACRONYMS = {"gguf": "GGUF"}
_TABLE = re.compile(r"(?<=\| Operators \|\n\|---\|---\|\n)(\|.*\n)*")


def rows() -> dict[str, list[str]]:
    kinds = defaultdict(list)
    for name, converter in sorted(OPERATORS.items()):
        family = converter.__module__.rpartition(".")[2]
        kinds[_ACRONYMS.get(family, family.replace("_", " ").capitalize())].append(name)
    standard = {each.name for each in onnx.defs.get_all_schemas() if not each.domain}
    return {
        **dict(sorted(kinds.items())),
        "Through ONNX's own function bodies": sorted(catalogue.expandable()),
        "**Refused**": sorted(standard - OPERATORS.keys() - catalogue.expandable()),
    }


def page() -> str:
    cells = {kind: " ".join(f"`{name}`" for name in names) for kind, names in rows().items()}
    table = "".join(f"| {kind} | {names} |\n" for kind, names in cells.items())
    return _TABLE.sub(table, PAGE.read_text())
