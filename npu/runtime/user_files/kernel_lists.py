"""A model's custom kernels, given as objects or as the paths of Python files."""

import os
import runpy
import sys
from collections.abc import Iterable
from pathlib import Path
from traceback import walk_tb
from typing import TypeAlias

from npu.compiler.ir.custom_primitive import CustomOperator
from npu.errors import InputError, quoted

_Entry: TypeAlias = CustomOperator | str | os.PathLike[str]
KernelList: TypeAlias = _Entry | Iterable[_Entry]


def kernels_of(given: KernelList | None) -> tuple[CustomOperator, ...]:
    """Collect the kernels, with at most one for each operator. Each file is executed."""
    entries: Iterable[object] = [] if given is None else [given]
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        entries = given
    found: dict[str, CustomOperator] = {}
    for entry in entries:
        for kernel in _in_file(Path(entry)) if isinstance(entry, str | os.PathLike) else [entry]:
            if not isinstance(kernel, CustomOperator):
                raise InputError(
                    "kernels are made by npu.kernels.kernel, or named by the path of a Python "
                    f"file; got {type(kernel).__name__}"
                )
            if (other := found.setdefault(kernel.operator, kernel)) is not kernel:
                raise InputError(
                    f"the operator {quoted(kernel.operator)} has two kernels: {other} and {kernel}"
                )
    return tuple(found.values())


def _in_file(path: Path) -> list[CustomOperator]:
    """Like a script it may import from its own folder, but its `__name__` is not `__main__`."""
    if not path.is_file():
        raise InputError(f"cannot read the kernels in {path}: there is no such file")
    whole = path.resolve()
    sys.path.insert(0, folder := str(whole.parent))
    try:
        names = runpy.run_path(str(whole), run_name="__kernels__")
    except (Exception, SystemExit) as error:
        frames = walk_tb(error.__traceback__)
        lines = [f":{line}" for frame, line in frames if frame.f_code.co_filename == str(whole)]
        raise InputError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
    finally:
        if folder in sys.path:
            sys.path.remove(folder)
    if not (kernels := [each for each in names.values() if isinstance(each, CustomOperator)]):
        raise InputError(f"{path} has no kernel: decorate a function with npu.kernels.kernel")
    return kernels
