"""The programs of one model: made on the first use of each set of input shapes, and kept."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from npu.compiler import dims
from npu.compiler.compiled import CompiledModel
from npu.emulator.jit.executor import JitExecutor
from npu.emulator.reference import ReferenceExecutor
from npu.hardware.spec import CardSpec
from npu.isa.program import Program

MAX_PROGRAMS = 32

Executor = JitExecutor | ReferenceExecutor


class Executable(NamedTuple):
    program: Program
    executor: Executor


class ProgramCache:
    """Keeps the MAX_PROGRAMS that were used last. Making one does not hold up users of the rest."""

    def __init__(self, compiled: CompiledModel, prepare: Callable[[Program], Executor]) -> None:
        self._compiled = compiled
        self._prepare = prepare
        self._entries: OrderedDict[Hashable, Executable] = OrderedDict()
        self._entries_lock = threading.Lock()
        self._making_lock = threading.Lock()

    def get(self, sizes: Mapping[str, int], spec: CardSpec, half: bool) -> Executable:
        key = (tuple(sizes.values()), spec, half)
        if found := self._find(key):
            return found
        with self._making_lock:
            if found := self._find(key):
                return found
            stored = self._stored(sizes, spec) if half else None
            program = stored or self._compiled.lower(sizes, spec, half)
            made = Executable(program, self._prepare(program))
            with self._entries_lock:
                self._entries[key] = made
                if len(self._entries) > MAX_PROGRAMS:
                    self._entries.popitem(last=False)
            return made

    def _find(self, key: Hashable) -> Executable | None:
        with self._entries_lock:
            if found := self._entries.get(key):
                self._entries.move_to_end(key)
            return found

    def _stored(self, sizes: Mapping[str, int], spec: CardSpec) -> Program | None:
        """The program that came with the model for this card and these shapes, if one did."""
        graph = self._compiled.graph
        inputs = [(x.dtype, tuple(dims.evaluate(n, sizes) for n in x.shape)) for x in graph.inputs]
        outputs = [node.dtype for node in graph.outputs.values()]
        for program in self._compiled.programs:
            if (
                program.spec == spec
                and [(tile.dtype, tile.shape) for tile in program.inputs] == inputs
                and [tile.dtype for tile in program.outputs] == outputs
            ):
                return program
        return None
