"""Debug locations: an instruction's node in the model and, in a custom kernel, its Python line."""

import re
from typing import NamedTuple

# A line break sets the two apart, since node names hold nearly everything else.
_WITH_SOURCE = re.compile(r"(.*)\n([^\n]+):(\d{1,9})", re.DOTALL)


class Source(NamedTuple):
    path: str
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


def origin_of(node: str, source: Source) -> str:
    return f"{node}\n{source}"


def node_of(origin: str) -> str:
    found = "\n" in origin and _WITH_SOURCE.fullmatch(origin)
    return found[1] if found else origin


def source_of(origin: str) -> Source | None:
    found = "\n" in origin and _WITH_SOURCE.fullmatch(origin)
    return Source(found[2], int(found[3])) if found else None
