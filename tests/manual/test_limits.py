"""docs/reference/limits.md against the code.

A row's value ends with a comment that names a constant for each of its numbers, in order:

    | Cards; their memory | 64; 16 GiB <!-- a.module:MAX_CARDS a.module:Class.size_bytes --> | ...
"""

import pkgutil
import re

import pytest

from tests.support.manuals import DOCS

UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
NUMBER = re.compile(r"\b(\d+(?:,\d{3})*(?:\.\d+)?)(?:\^(\d+))?(?: ([KMGT]iB))?")


def rows():
    """Without the table's head, and the bold rows that head its groups."""
    lines = [
        line for line in (DOCS / "reference/limits.md").read_text().splitlines() if line[:1] == "|"
    ]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]
    return [each for each in cells if not each[0].startswith("**")]


@pytest.mark.parametrize("row", rows(), ids=lambda row: row[0][:50])
def test_a_limit_has_the_value_that_the_manual_gives(row):
    _, value, past_it, to_raise_it = row
    text, _, constants = value.removesuffix("-->").partition("<!--")
    stated = [
        float(digits.replace(",", "")) ** int(power or 1) * UNITS[unit]
        for digits, power, unit in NUMBER.findall(text)
    ]
    assert stated == [pkgutil.resolve_name(name) for name in constants.split()]
    assert all([stated, past_it, to_raise_it])
