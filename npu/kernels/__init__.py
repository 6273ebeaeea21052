"""Custom kernels in Python: functions over the card's memories, traced into programs.

`decorator` makes and calls a kernel. `tracing` runs its function on an `npc`, with `tiles`,
`expressions` and symbolic `lengths`, which add statements to a `recording`, each with its source
line from `lines`. docs/programming/kernels.md is the manual.
"""

from npu.errors import KernelError
from npu.kernels.decorator import Kernel, kernel
from npu.kernels.npc import Npc
from npu.kernels.tiles import Tile

__all__ = ["Kernel", "KernelError", "Npc", "Tile", "kernel"]
