"""An emulated STCP920 NPU card. The names in `__all__` are public, and all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING

from npu.errors import CardFaultError, NpuError

if TYPE_CHECKING:
    from npu import fft, host, kernels, onnx_backend
    from npu.generation.generator import TextGenerator
    from npu.profiling.profile import profile
    from npu.runtime.ahead_of_time import compile
    from npu.runtime.session import InferenceSession

__all__ = [
    "CardFaultError",
    "InferenceSession",
    "NpuError",
    "TextGenerator",
    "compile",
    "fft",
    "host",
    "kernels",
    "onnx_backend",
    "profile",
]


def __getattr__(name: str) -> object:
    # On demand, so that the device plugin and `stc smi` load neither onnx nor LLVM.
    if name in ("fft", "host", "kernels", "onnx_backend"):
        return import_module(f"npu.{name}")
    if name == "profile":
        return import_module("npu.profiling.profile").profile
    if name == "compile":
        return import_module("npu.runtime.ahead_of_time").compile
    if name == "InferenceSession":
        return import_module("npu.runtime.session").InferenceSession
    if name == "TextGenerator":
        return import_module("npu.generation.generator").TextGenerator
    raise AttributeError(f"module 'npu' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
