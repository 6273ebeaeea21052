"""The most FP32 multiply-adds that the CPU can do, from a loop that touches only registers."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import llvmlite.binding as llvm
from llvmlite import ir

from npu.emulator.jit.llvm.target import host_target

STEPS = 5_000_000
LANES = host_target().lanes
# Independent sums, enough of them to hide an FMA's latency on every port.
SUMS = host_target().vector_registers * 3 // 4


def macs_per_s(threads):
    _, loop = _compiled()

    def span(_):
        start = time.perf_counter()
        loop((ctypes.c_float * (SUMS * LANES))())
        return start, time.perf_counter()

    with ThreadPoolExecutor(threads) as pool:
        starts, ends = zip(*pool.map(span, range(threads)), strict=True)
    return threads * STEPS * SUMS * LANES / (max(ends) - min(starts))


def _loop_module():
    """Each sum comes from memory and goes back there, so none can be folded or merged."""
    vector, index, module = ir.VectorType(ir.FloatType(), LANES), ir.IntType(64), ir.Module()
    fma = ir.Function(module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{LANES}f32")
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [vector.as_pointer()]), "loop")
    entry, body, end = (function.append_basic_block() for _ in range(3))
    builder = ir.IRBuilder(entry)
    places = [builder.gep(function.args[0], [index(i)]) for i in range(SUMS)]
    firsts = [builder.load(place, align=4) for place in places]
    builder.branch(body)

    builder.position_at_end(body)
    step, sums = builder.phi(index), [builder.phi(vector) for _ in places]
    results = [builder.call(fma, [firsts[0], firsts[1], each]) for each in sums]
    results.append(builder.add(step, index(1)))
    for phi, first, result in zip([*sums, step], [*firsts, index(0)], results, strict=True):
        phi.add_incoming(first, entry)
        phi.add_incoming(result, body)
    builder.cbranch(builder.icmp_unsigned("<", results.pop(), index(STEPS)), body, end)

    builder.position_at_end(end)
    for result, place in zip(results, places, strict=True):
        builder.store(result, place, align=4)
    builder.ret_void()
    return module


@cache
def _compiled():
    """The engine owns the code, so it is kept too."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(_loop_module())), machine)
    engine.finalize_object()
    return engine, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("loop"))
