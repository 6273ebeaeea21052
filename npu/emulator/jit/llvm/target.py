"""The CPU that native kernels are compiled for, and the step from LLVM IR to machine code."""

import ctypes
import hashlib
import os
import threading
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

TOOLCHAIN = (llvmlite.__version__, llvm.llvm_version_info, llvm.get_process_triple())
MAX_LANES = 16  # So many FP32 values are whole vectors on any CPU.

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


@dataclass(frozen=True)
class Target:
    """A CPU of the host's architecture, in LLVM's words."""

    cpu: str
    features: frozenset[str]

    @property
    def is_x86(self) -> bool:
        return "sse2" in self.features

    @property
    def lanes(self) -> int:
        """How many FP32 values fill a vector register."""
        return 16 if "avx512f" in self.features else 8 if "avx" in self.features else 4

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and "avx512f" not in self.features else 32

    @property
    def converts_fp16(self) -> bool:
        return not self.is_x86 or "f16c" in self.features


@cache
def host_target() -> Target:
    with _lock:
        cpu, features = llvm.get_host_cpu_name(), _host_features()
    return Target(cpu, frozenset(name for name in features if features[name]))


def _host_features() -> dict[str, bool]:
    features = dict(llvm.get_host_cpu_features())
    triple = llvm.get_process_triple()
    if triple.startswith("aarch64") and "linux" in triple:
        # LLVM leaves this one to the CPU's name, and to it a new CPU is "generic".
        features["dotprod"] = bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)
    return features


class MachineCode(NamedTuple):
    """An object file with one function, whose name is a digest of what it was made from."""

    name: str
    object_file: bytes


# For every use of LLVM. A fork waits for it, or the child would have LLVM in mid-change.
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_addresses: dict[str, int] = {}


def compile_function(function: ir.Function, target: Target) -> MachineCode:
    text = str(function.module)
    digest = hashlib.sha256(repr((text, target.cpu, sorted(target.features))).encode())
    name = f"{function.name}_{digest.hexdigest()[:32]}"
    with _lock:
        return MachineCode(name, _emit(text, function.name, name, _machine(target)))


def _emit(text: str, old_name: str, name: str, machine: llvm.TargetMachine) -> bytes:
    """A function of its own, so that LLVM's objects are freed under the lock."""
    module = llvm.parse_assembly(text)
    module.get_function(old_name).name = name
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels arrive vectorised and unrolled, so a few cheap passes do as well as -O2.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_new_gvn_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
    object_file: bytes = machine.emit_object(module)
    return object_file


def load(code: MachineCode) -> int:
    """The function's address, where it stays for the life of the process."""
    target = host_target()
    with _lock:
        if code.name not in _addresses:
            engine = _engine(target)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
            engine.finalize_object()
            _addresses[code.name] = engine.get_function_address(code.name)
        return _addresses[code.name]


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # A virtual machine may hide features that its CPU's name implies, so each is set on or off.
    names = sorted(target.features.union(_host_features()))
    features = ",".join(("+" if name in target.features else "-") + name for name in names)
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=target.cpu, features=features, opt=2, jit=True
    )


@cache
def _engine(target: Target) -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
