"""The JIT, with pages that may not be touched on both sides of each of its buffers."""

import ctypes
import mmap
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from npu.emulator.jit import executor
from npu.emulator.jit.dispatcher import MEMORIES
from npu.emulator.jit.table import encode
from npu.isa.status import Status, StatusWord
from npu.isa.tile import NPC_SPACES, Space
from tests.support.poison import BYTES, ON_CHIP

_GUARD_BYTES = 1 << 20
_NO_ACCESS = 0
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _in_pages(size_bytes):
    return -(-size_bytes // mmap.PAGESIZE) * mmap.PAGESIZE


def pitch_of(size_bytes):
    return _in_pages(size_bytes) + _GUARD_BYTES


def guarded(rows, pitch, at_end, protection=mmap.PROT_READ | mmap.PROT_WRITE):
    """Copies of the rows, `pitch` apart, each with a guard right before it or right after it."""
    count, size_bytes = rows.shape
    flags, room = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, _in_pages(size_bytes)
    pages = np.frombuffer(mmap.mmap(-1, _GUARD_BYTES + count * pitch, flags), np.uint8)
    start = _GUARD_BYTES + (room - size_bytes) * at_end
    copies = np.ndarray(rows.shape, np.uint8, pages, start, (pitch, 1))
    copies[...] = rows
    assert _mprotect(pages.ctypes.data, len(pages), _NO_ACCESS) == 0
    for row in range(count if room else 0):  # qemu rejects an empty range.
        assert _mprotect(pages.ctypes.data + _GUARD_BYTES + row * pitch, room, protection) == 0
    return copies


class GuardedExecutor(executor.JitExecutor):
    """Each memory is cut down to the bytes that calls name, and each NPC has guards of its own.

    A buffer is seldom whole pages, so a run is made twice: against each of its two guards.
    The two runs find different poison in LLB, L1, IM and the scratch, and must agree.
    """

    def _encode(self, program, target, locate):
        self.used = {}
        return encode(program, target, self._locate)

    def _locate(self, tile, npc, program):
        low, high = self.used.get(tile.space, tile.extent)
        self.used[tile.space] = min(low, tile.extent[0]), max(high, tile.extent[1])
        row = npc if tile.space in NPC_SPACES else 0
        return MEMORIES[tile.space], row * pitch_of(program.size_of(tile.space)) + tile.address

    def run(self, memory, word, team=None, bound=None):
        memory.check_holds(self._frame)
        with memory.copying(self._frame, bound):
            return self._run_twice(memory, word)

    def _run_twice(self, memory, word):
        _, first = self._run_against(memory, StatusWord(), at_end=False)
        outcome, second = self._run_against(memory, word, at_end=True)
        if Space.DDR in self.used:
            if outcome.status is not Status.CANCELLED:  # Only the second run can be cut short.
                assert np.array_equal(first[Space.DDR], second[Space.DDR])
            memory.ddr[slice(*self.used[Space.DDR])] = second[Space.DDR][0]
        return outcome

    def _run_against(self, memory, word, at_end):
        buffers, addresses, poison = {}, dict.fromkeys(Space, 0), np.uint8(BYTES[at_end])
        for space, (low, high) in self.used.items():
            rows = np.atleast_2d(getattr(memory, space))[:, low:high]
            rows = np.full_like(rows, poison) if space in ON_CHIP else rows
            access = mmap.PROT_READ | mmap.PROT_WRITE * (space is not Space.WEIGHTS)
            buffers[space] = guarded(rows, pitch_of(self._frame.size_of(space)), at_end, access)
            addresses[space] = buffers[space].ctypes.data - low
        size_bytes = self._table.scratch_bytes
        scratch = guarded(np.full((1, size_bytes), poison), pitch_of(size_bytes), at_end)
        stand_in = SimpleNamespace(
            addresses=[*addresses.values()],
            bound_addresses=lambda *_: [],
            check_holds=lambda *_: None,
        )
        with patch.object(executor._scratch, "address", lambda _: scratch.ctypes.data):
            return executor.TableExecutor.run(self, stand_in, word), buffers
