import re
from pathlib import Path

from npu.compiler.frontend import ops
from npu.compiler.frontend.context import OPERATORS


def test_every_family_of_operators_is_registered():
    """Only in a domain's own folder may a file have helpers alone."""
    folder = Path(ops.__file__).parent
    files = {
        ".".join([ops.__name__, *each.relative_to(folder).with_suffix("").parts])
        for each in folder.rglob("[!_]*.py")
        if each.parent == folder or re.search(r"^@(operator|contrib)\(", each.read_text(), re.M)
    }
    assert files == {each.__module__ for each in OPERATORS.values()}
