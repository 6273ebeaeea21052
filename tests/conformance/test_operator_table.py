from pathlib import Path

from npu.compiler.frontend import ops
from npu.compiler.frontend.context import OPERATORS
from scripts.operator_table import PAGE, current_page


def test_the_table_of_operators_is_current():
    assert "`Conv`" in current_page()
    assert PAGE.read_text() == current_page(), "run `make operators`"


def test_every_family_of_operators_is_registered():
    files = {each.stem for each in Path(ops.__file__).parent.glob("[!_]*.py")}
    registered = {each.__module__.rpartition(".")[2] for each in OPERATORS.values()}
    assert files == registered, "list each file in npu/compiler/frontend/ops/__init__.py"
