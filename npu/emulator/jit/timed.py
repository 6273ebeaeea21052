"""An executor that reads the host's clock around every kernel call, for the profiler."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from npu.emulator.jit.dispatcher import dispatcher
from npu.emulator.jit.executor import JitExecutor
from npu.emulator.jit.forwarding import forward_weights
from npu.emulator.jit.target import host_target
from npu.isa.dtypes import Array
from npu.isa.program import Program


class Call(NamedTuple):
    """A kernel call: its place in the table, and the phase and node that it works for."""

    position: int
    phase: int
    origin: str


class TimedExecutor(JitExecutor):
    """It keeps the times of its last run, so only one may be under way."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.calls = tuple(self._calls(program))
        words = self._table.words
        self._table = replace(self._table, words=np.concatenate([words, np.zeros_like(words)]))
        self._dispatcher = dispatcher(host_target(), timed=True)
        positions = np.array([call.position for call in self.calls], np.int64)
        self._stamps = len(words) + positions + np.arange(3)[:, None]

    def stamps(self) -> Array:
        """Three rows, with a column for each call: its start and end in ns, and its thread."""
        return np.take(self._table.words, self._stamps)

    def _calls(self, program: Program) -> Iterator[Call]:
        # The table leaves out the lists that forwarding has emptied.
        owners = [number for number, phase in enumerate(program.phases) for _ in phase.lists]
        phases = [n for n, left in zip(owners, forward_weights(program), strict=True) if left]
        words = self._table.words.tolist()
        for number, phase in zip(range(words[0]), phases, strict=True):
            position, end = words[1 + 3 * number : 3 + 3 * number]
            while position < end:
                _, operand_count, parameter_count, label = words[position : position + 4]
                yield Call(position, phase, self._table.labels[label].origin)
                position += 4 + 2 * operand_count + parameter_count
