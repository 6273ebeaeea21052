"""A card's description in a TOML file: the fields of `CardSpec` that differ from the STCP920's."""

import re
import tomllib
from dataclasses import replace
from pathlib import Path

from npu.errors import InputError
from npu.hardware.spec import STCP920, CardSpec
from npu.hardware.spec_ranges import field_problem
from npu.text_files import read_text, shown_line


def read_spec_file(path: Path) -> CardSpec:
    """Without a `product` the card is named after the file, so as not to pass for an STCP920."""
    text = read_text(path)
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        at = re.search(r"at line (\d+)", str(error))  # Only Python 3.14 has it as a field.
        line = f"; {shown_line(text, int(at[1]))}" if at else ""
        raise InputError(f"{path} is not TOML: {error}{line}") from None
    if not values:
        raise InputError(f"{path} sets nothing; give it a line such as `ddr_gb_per_s = 216`")
    for key, value in values.items():
        if problem := field_problem(key, value):
            raise InputError(f"{path}: {problem}")
    return replace(STCP920, **{"product": path.stem, **values})
