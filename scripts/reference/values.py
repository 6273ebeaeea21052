"""values.md: the chart's values, from values.yaml.

A key with a comment directly above it is one value. Any other key must be a group of values.
"""

import json
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import yaml

from scripts.reference.markdown import document, table

_VALUES = Path(__file__).parents[2] / "helm/stream-npu/values.yaml"


def page() -> str:
    text = _VALUES.read_text()
    return document(
        "Chart values",
        "The values of [the Helm chart](../kubernetes/chart.md).",
        table(["Value", "Default", "Meaning"], _rows(yaml.compose(text), text.splitlines())),
    )


def _rows(group: yaml.Node, lines: list[str], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    for key, value in group.value:
        name = prefix + key.value
        if comment := _comment_above(lines, key.start_mark.line):
            default = yaml.safe_load(yaml.serialize(value))
            yield f"`{name}`", f"`{json.dumps(default)}`", comment
        elif isinstance(value, yaml.MappingNode) and value.value:
            yield from _rows(value, lines, f"{name}.")
        else:
            raise ValueError(f"{_VALUES}: describe {name} in a comment above it")


def _comment_above(lines: list[str], number: int) -> str:
    upwards = takewhile(lambda line: line.lstrip().startswith("#"), reversed(lines[:number]))
    return " ".join(line.lstrip(" #") for line in reversed(list(upwards)))
