from pathlib import Path

from npu.compiler.frontend import ops
from npu.compiler.frontend.context import OPERATORS


def test_every_family_of_operators_is_registered():
    files = {each.stem for each in Path(ops.__file__).parent.glob("[!_]*.py")}
    registered = {each.__module__.rpartition(".")[2] for each in OPERATORS.values()}
    assert files == registered
