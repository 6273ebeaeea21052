"""Finds data races: two lists of a phase that touch the same byte, where one of them writes it.

Extents rule out most pairs. Where extents overlap, as those of interleaved tiles do, each list
marks the elements that it writes in a shadow memory: exact, and linear in the elements moved.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from npu.isa.dtypes import Array
from npu.isa.program import Phase
from npu.isa.tile import SHARED_SPACES, Space, Tile

_Use = tuple[int, bool, Tile]  # A list's number, whether it writes, and what.


class _Access(NamedTuple):
    start: int
    end: int
    owner: int
    writes: bool
    tile: Tile


def find_race(phase: Phase) -> str | None:
    """Describe a race, if the phase has one. Its tiles must be within bounds."""
    lists = phase.lists
    uses: dict[Space, set[_Use]] = {space: set() for space in SHARED_SPACES}
    for owner, each in enumerate(lists, start=1):
        for instruction in each.instructions:
            if (tile := instruction.target).space in uses:
                uses[tile.space].add((owner, True, tile))
            for tile in instruction.reads:
                if tile.space in uses:
                    uses[tile.space].add((owner, False, tile))
    for space in SHARED_SPACES:
        if clash := _find_clash(frozenset(uses[space])):
            access, writer = clash
            verb = "writes" if access.writes else "reads"
            name, other = lists[access.owner - 1].name, lists[writer - 1].name
            return f"a race: {name} {verb} {access.tile}, part of which {other} writes"
    return None


@lru_cache(maxsize=256)  # Each layer of a network has much the same phases.
def _find_clash(uses: frozenset[_Use]) -> tuple[_Access, int] | None:
    accesses = sorted(_Access(*tile.extent, owner, writes, tile) for owner, writes, tile in uses)
    for group in _overlapping(accesses):
        shared = len({access.owner for access in group}) > 1
        if shared and any(access.writes for access in group) and (clash := _paint(group)):
            return clash
    return None


def _overlapping(accesses: list[_Access]) -> Iterator[list[_Access]]:
    """Cut sorted accesses into groups whose extents touch no other group's."""
    group: list[_Access] = []
    end = 0
    for access in accesses:
        if group and access.start >= end:
            yield group
            group = []
        group.append(access)
        end = max(end, access.end)
    if group:
        yield group


def _paint(group: list[_Access]) -> tuple[_Access, int] | None:
    """An access that meets another list's write, and that list."""
    cell_bytes = min(access.tile.dtype.size_bytes for access in group)
    start, end = group[0].start, max(access.end for access in group)
    owners = np.zeros((end - start) // cell_bytes, np.uint8)
    for access in sorted(group, key=lambda each: not each.writes):
        cells = _cells(owners, access.tile, start, cell_bytes)
        if cells.any():
            others = cells[(cells != 0) & (cells != access.owner)]
            if others.size:
                return access, int(others[0])
        if access.writes:
            cells[...] = access.owner
    return None


def _cells(owners: Array, tile: Tile, start: int, cell_bytes: int) -> Array:
    per_element = tile.dtype.size_bytes // cell_bytes
    shape = [size if stride else 1 for size, stride in zip(tile.shape, tile.strides, strict=True)]
    strides = [stride * per_element for stride in tile.strides]
    offset = (tile.address - start) // cell_bytes
    return np.ndarray((*shape, per_element), np.uint8, owners, offset, (*strides, 1))
