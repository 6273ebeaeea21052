"""Source locations: finds the line of the user's code that is being traced."""

import sys
from pathlib import Path
from traceback import walk_tb

from npu.errors import KernelError
from npu.isa.origins import Source

_OWN_FOLDER = f"{Path(__file__).parent}/"
# Their frames lie between the user's and ours in `with k.when(...)` and in NumPy's operators.
_WRAPPER_MODULES = ("contextlib", "numpy")


def _is_users(path: str, module: object) -> bool:
    return (
        not path.startswith(_OWN_FOLDER) and str(module).partition(".")[0] not in _WRAPPER_MODULES
    )


def here() -> Source:
    frame = sys._getframe(1)
    while frame.f_back and not _is_users(frame.f_code.co_filename, frame.f_globals.get("__name__")):
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno)


def kernel_error(problem: str) -> KernelError:
    return KernelError(f"{here()}: {problem}")


def user_code_error(error: Exception, function: Source) -> KernelError:
    """Wrap an exception from the user's code, at its innermost line in the kernel's file."""
    frames = walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == function.path]
    source = Source(function.path, lines[-1]) if lines else function
    return KernelError(f"{source}: {type(error).__name__}: {error}")
