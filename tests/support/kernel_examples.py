"""The kernels of examples/kernels/, and a short way to write others."""

import runpy

from npu.kernels import kernel
from tests.support.paths import REPOSITORY

EXAMPLES = REPOSITORY / "examples" / "kernels"

vector_add, matmul, softmax = (
    runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]
    for name in ("vector_add", "matmul", "softmax")
)


def in_l1(compute, **options):
    """A kernel for one NPC, in which `compute(k, *inputs, out)` finds its arguments in L1."""

    def staged(k, *arguments):
        stops = [k.llb(each.shape, each.dtype) for each in arguments]
        near = [k.l1(each.shape, each.dtype) for each in arguments]
        for stop, each in zip(stops, arguments[:-1], strict=False):
            k.dma(stop, each)
        k.barrier()
        for own, stop in zip(near, stops[:-1], strict=False):
            k.copy(own, stop)
        compute(k, *near)
        k.copy(stops[-1], near[-1])
        k.barrier()
        k.dma(arguments[-1], stops[-1])

    return kernel(npcs=1, **options)(staged)
