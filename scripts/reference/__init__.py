"""Generates the reference pages of the manual from the code: `make docs`.

Each module makes one page of docs/reference/, and `markdown` has what they share.
"""

from collections.abc import Callable
from pathlib import Path

from scripts.reference import cli, metrics, operators, python, values

_FOLDER = operators.PAGE.parent

# Each file, and the function that gives its current text.
PAGES: dict[Path, Callable[[], str]] = {
    _FOLDER / "cli.md": cli.page,
    _FOLDER / "metrics.md": metrics.page,
    _FOLDER / "python.md": python.page,
    _FOLDER / "values.md": values.page,
    operators.PAGE: operators.page,
}
