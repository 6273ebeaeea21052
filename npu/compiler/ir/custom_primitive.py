"""The primitive that calls a custom kernel."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from npu.compiler.ir.custom_form import Definition, Length
from npu.compiler.ir.primitives import MAX_RANK, Type, require
from npu.isa import dims
from npu.isa.dims import Dim, Dims


@lru_cache(maxsize=4096)
def as_dim(length: Length) -> Dim:
    return length if isinstance(length, int) else dims.parse(length)


@dataclass(frozen=True)
class Custom:
    """The output at `position` of a kernel. `lengths` are the values of the kernel's symbols.

    Nodes with the same kernel and operands are outputs of one call.
    """

    kernel: Definition
    position: int
    lengths: Dims

    def infer(self, *operands: Type) -> Type:
        kernel = self.kernel
        sizes = dict(zip(kernel.symbols, self.lengths, strict=True))
        known = {name: size for name, size in sizes.items() if isinstance(size, int)}
        unknown = tuple(map(dims.symbol, kernel.symbols))
        require(len(known) == len(sizes) or self.lengths == unknown, "lengths are partly known")
        types = []
        for each in kernel.arguments:
            shape = tuple(map(as_dim, each.shape))
            fixed = tuple(dims.evaluate(size, known) for size in shape) if known else shape
            usable = len(fixed) <= MAX_RANK and not any(isinstance(n, int) and n < 0 for n in fixed)
            require(usable, "{} is not a usable shape", list(fixed))
            types.append(Type(each.dtype, fixed))
        inputs, outputs = types[: kernel.input_count], types[kernel.input_count :]
        require(0 <= self.position < len(outputs), "no such output")
        for expected, given in zip(inputs, operands, strict=True):
            suits = expected.dtype is given.dtype and len(expected.shape) == len(given.shape)
            suits = suits and not any(map(dims.differ, expected.shape, given.shape))
            require(suits, "the kernel takes {}, not {}", expected, given)
        return outputs[self.position]


def outputs_of(kernel: Definition) -> list[Custom]:
    lengths = tuple(map(dims.symbol, kernel.symbols))
    return [Custom(kernel, n, lengths) for n in range(len(kernel.arguments) - kernel.input_count)]


class CustomOperator(ABC):
    """The compiler's interface to a custom kernel that has not been traced yet."""

    operator: str  # Its domain and name, such as `com.example.Swish`.

    @abstractmethod
    def _define(self, inputs: Sequence[Type], attributes: Mapping[str, object]) -> Definition: ...
