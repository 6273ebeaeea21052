"""Files of node names, one a line. A name that would be misread is written as a JSON string.

Empty lines, and lines that start with #, are skipped.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from npu.errors import InputError
from npu.files import output_file
from npu.hardware.spec import MIB
from npu.text_files import read_text

MAX_LIST_BYTES = 16 * MIB

# The names themselves, or the path of a file of them.
NodeList = str | os.PathLike[str] | Iterable[str]


def node_names(given: NodeList | None) -> tuple[str, ...]:
    if not isinstance(given, str | os.PathLike):
        return tuple(map(str, given or ()))
    text = read_text(Path(given), MAX_LIST_BYTES)
    return parse_node_list(text.split("\n"), os.fspath(given))


def parse_node_list(lines: Iterable[str], source: str) -> tuple[str, ...]:
    names = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            try:
                names.append(json.loads(line) if line.startswith('"') else line)
            except ValueError:
                raise InputError(f"{source}:{number}: expected one name in JSON's quotes") from None
    return tuple(names)


def write_node_list(path: Path, comment: str, names: Iterable[str]) -> None:
    with output_file(path) as file:
        file.write("".join(f"{x}\n" for x in (f"# {comment}", *map(_line, names))).encode())


def _line(name: str) -> str:
    plain = name.isprintable() and name == name.strip() and not name.startswith(("#", '"'))
    return name if plain else json.dumps(name)
