"""An executor that reads the host's clock around every native kernel, for the profiler."""

from dataclasses import replace

import numpy as np

from npu.emulator.jit.dispatcher import dispatcher
from npu.emulator.jit.executor import JitExecutor
from npu.emulator.jit.llvm.target import host_target
from npu.isa.dtypes import Array
from npu.isa.program import Program


class TimedExecutor(JitExecutor):
    """It keeps the times of its last launch, so only one may be under way."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.calls = tuple(self._table.entries())
        words = self._table.words
        self._table = replace(self._table, words=np.concatenate([words, np.zeros_like(words)]))
        self._dispatcher = dispatcher(host_target(), timed=True)
        positions = np.array([call.position for call in self.calls], np.int64)
        self._stamps = len(words) + positions + np.arange(3)[:, None]

    def stamps(self) -> Array:
        """Three rows, with a column for each call: its start and end in ns, and its thread."""
        return np.take(self._table.words, self._stamps)
