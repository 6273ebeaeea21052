"""The program cache of one model, and the choice of a kind of program for each segment.

A segment with dynamic shapes gets a looped program, which takes nearly all sizes. One with static
shapes gets a scheduled program, which is faster on the card, unless that would be slow to compile.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import suppress

from npu.cancellation import holding
from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.graph import Graph
from npu.compiler.ir.primitives import Constant, Contract, View, fixed
from npu.compiler.lowering.expansion.specialise import specialise
from npu.compiler.lowering.looped.assumptions import NotLoopableError
from npu.errors import DeviceError, HostMemoryError, InputError, ModelError, ProgramError
from npu.forks import fork_safe
from npu.isa.looped.layout import Footprint
from npu.progress import working_on
from npu.runtime.programs.executables import (
    Executable,
    Variant,
    gc_paused,
    make_executable,
    stored_program,
)
from npu.runtime.programs.looped import LoopedExecutable
from npu.runtime.programs.signature import Sizes

MAX_PROGRAMS = 32
# A model of many segments needs a program for each in every run.
_PROGRAMS_PER_SEGMENT = 4
# Scheduling this many multiply-adds, or tensor elements, takes five to ten seconds.
_MAX_SCHEDULED_MACS, _MAX_SCHEDULED_ELEMENTS = 1 << 37, 1 << 31

# What a model, its shapes or the card can cause. A cancellation or a worker's failure is not.
REJECTIONS = (ModelError, InputError, ProgramError, DeviceError, HostMemoryError)

AnyExecutable = Executable | LoopedExecutable | None
ProgramFactory = Callable[[Variant], AnyExecutable]


def make_program(compiled: CompiledModel, executor: str, variant: Variant) -> AnyExecutable:
    """Compile one variant. None if it needs sizes and has none, or the host must run the loop."""
    segment, sizes = compiled.segment(variant.segment), dict(variant.sizes)
    has_dynamic_shapes = any(node.symbols for node in segment.graph.nodes)
    has_sizes = bool(sizes) or not (has_dynamic_shapes or segment.scan)
    is_stored = has_sizes and stored_program(compiled, variant)
    if segment.scan or (
        not is_stored and (has_dynamic_shapes or is_too_large_to_schedule(segment.graph))
    ):
        if has_sizes:  # Raises a precise error if the model cannot take these sizes.
            specialise(segment.graph, sizes)
        for exact in (False, True) if has_dynamic_shapes and has_sizes else (False,):
            if looped := _looped(compiled, executor, variant, has_sizes, exact):
                return looped
    return make_executable(compiled, executor, variant) if has_sizes and not segment.scan else None


@gc_paused()
def _looped(
    compiled: CompiledModel, executor: str, variant: Variant, has_sizes: bool, exact: bool
) -> LoopedExecutable | None:
    """None if it cannot be looped. `exact` uses numbers, where formulas are too hard to verify."""
    sizes, spec, half, segment = variant
    example = dict(sizes) if has_sizes else None
    with (
        working_on("Compiling the program"),
        suppress(NotLoopableError, ProgramError, ValueError, OverflowError),
    ):
        program = compiled.lower_looped(example, spec, half, segment, exact)
        looped = LoopedExecutable(program, executor, compiled.precision == "fp32" or not half)
        if example is None or looped.takes(example):
            return looped
    return None


def is_too_large_to_schedule(graph: Graph) -> bool:
    """Whether a graph of static shapes is too slow to schedule unless the user asks for it."""
    macs = elements = 0
    for node in graph.nodes:
        if not isinstance(node.op, View | Constant):
            elements += (size := math.prod(fixed(node.shape)))
            if isinstance(node.op, Contract):
                macs += size * math.prod(fixed(node.inputs[0].shape)[node.rank - 1 :])
    return macs > _MAX_SCHEDULED_MACS or elements > _MAX_SCHEDULED_ELEMENTS


class ProgramCache:
    """An LRU cache of executables. Compiling one does not block lookups of the others.

    The `stored` sizes have a scheduled program in the .stcm file, which `make` prefers.
    """

    def __init__(
        self, make: ProgramFactory, segments: int = 1, stored: Collection[Sizes] = ()
    ) -> None:
        self._make, self._stored = make, stored
        self._capacity = max(MAX_PROGRAMS, _PROGRAMS_PER_SEGMENT * segments)
        self._entries: OrderedDict[Variant, Executable] = OrderedDict()
        # By their variant without its sizes. A tuple is replaced whole, so reading needs no lock.
        self._looped: dict[Variant, tuple[LoopedExecutable, ...]] = {}
        self._latest: tuple[Variant, Executable] | None = None
        self._entries_lock = fork_safe(threading.Lock())
        self._compile_lock = fork_safe(threading.Lock())

    def get(self, variant: Variant) -> Executable:
        found = self.get_if_possible(variant)
        if found is None:
            raise ProgramError("no program can be made for these sizes")
        return found

    def get_if_possible(self, variant: Variant) -> Executable | None:
        if found := self._lookup(variant):
            return found
        with holding(self._compile_lock):
            return self._lookup(variant) or self._add(variant) or self._lookup(variant)

    def find(self, variant: Variant) -> Executable | None:
        """As `get`, but None instead of compiling or raising."""
        try:
            return self._lookup(variant)
        except REJECTIONS:
            return None

    def warm(self, variant: Variant) -> None:
        """Compile a variant without sizes. A rejection is left to the first run that needs it."""
        with holding(self._compile_lock), suppress(*REJECTIONS):
            if variant not in self._looped and not self._cached(variant):
                self._add(variant)

    def footprint(self, variant: Variant, may_make: bool) -> Footprint | None:
        """The memory that a looped program needs at these sizes. None if they are cached."""
        if self._cached(variant):
            return None
        if (found := self._footprint(variant)) or not may_make:
            return found
        with holding(self._compile_lock):
            if not (self._cached(variant) or self._footprint(variant)):
                self._add(variant)
        return self._footprint(variant)

    def _footprint(self, variant: Variant) -> Footprint | None:
        footprints = (each.footprint(dict(variant.sizes)) for each in self._candidates(variant))
        return next(filter(None, footprints), None)

    def _candidates(self, variant: Variant) -> tuple[LoopedExecutable, ...]:
        if variant.half and variant.sizes and variant.sizes in self._stored:
            return ()
        return self._looped.get(variant._replace(sizes=()), ())

    def _add(self, variant: Variant) -> Executable | None:
        """Compile a variant. Returns a scheduled program; a looped one is only registered."""
        made = self._make(variant)
        if isinstance(made, LoopedExecutable):
            made.load()
            # A stored program for another kind of card is of no use.
            self._stored = [sizes for sizes in self._stored if sizes != variant.sizes]
            # The first is the most general, and stays.
            first, *others = (*self._looped.get(key := variant._replace(sizes=()), ()), made)
            self._looped[key] = (first, *others[1 - MAX_PROGRAMS :])
            return None
        if made:
            self._store(variant, made)
        return made

    def _lookup(self, variant: Variant) -> Executable | None:
        if found := self._cached(variant):
            return found
        for looped in self._candidates(variant):
            if found := looped.at(dict(variant.sizes)):
                self._store(variant, found)
                return found
        return None

    def _cached(self, variant: Variant) -> Executable | None:
        # Most runs are like the one before, and comparing a variant is quicker than hashing it.
        if (latest := self._latest) and latest[0] == variant:
            return latest[1]
        with self._entries_lock:
            if found := self._entries.get(variant):
                self._entries.move_to_end(variant)
                self._latest = variant, found
            return found

    def _store(self, variant: Variant, executable: Executable) -> None:
        with self._entries_lock:
            self._entries[variant] = executable
            self._latest = variant, executable
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
