from functools import partial

import pytest

from npu.emulator.jit.executor import JitExecutor
from npu.emulator.jit.llvm.target import Target, host_target

BASELINE = frozenset({"64bit", "cmov", "cx8", "sse", "sse2"})
AVX2 = BASELINE | {"sse3", "ssse3", "sse4.1", "sse4.2", "crc32", "avx", "avx2", "fma", "f16c"}
X86_TARGETS = {"sse2": Target("x86-64", BASELINE), "avx2": Target("x86-64-v3", AVX2)}
TARGETS = {"host": host_target()} | {
    name: target
    for name, target in X86_TARGETS.items()
    if target.features <= host_target().features
}


@pytest.fixture(params=TARGETS)
def jit(request):
    """The JIT for the host, and for each older CPU whose code the host can run."""
    return partial(JitExecutor, target=TARGETS[request.param])
