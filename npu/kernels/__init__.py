"""Kernels in Python: functions over the card's memories, traced into programs.

docs/programming/kernels.md is the manual. The names in `__all__` are public, and the
submodules are private.
"""

from npu.errors import KernelError
from npu.kernels.decorator import Kernel, kernel
from npu.kernels.npc import Npc
from npu.kernels.tiles import Tile

__all__ = ["Kernel", "KernelError", "Npc", "Tile", "kernel"]
