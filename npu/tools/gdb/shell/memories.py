"""Reading and writing the tiles that a command names."""

from pathlib import Path
from typing import NamedTuple

from npu.errors import InputError, quoted
from npu.isa.dtypes import Array
from npu.isa.tile import NPC_SPACES, Space, Tile
from npu.runtime.user_files.tensor_files import read_inputs
from npu.tools.gdb.breakpoints.breakpoint import Scope
from npu.tools.gdb.debuggee.launch import Launch
from npu.tools.gdb.debugger import Debugger
from npu.tools.gdb.shell.views import named_tiles
from npu.tools.gdb.tile_syntax import check_bounds, parse_tile, parse_values


class Located(NamedTuple):
    """A tile in one cluster's memory and, if that is L1 or IM, one NPC's."""

    tile: Tile
    launch: Launch
    npc: int | None

    @property
    def scope(self) -> Scope:
        return Scope(self.launch.cluster, self.npc)

    @property
    def array(self) -> Array:
        return self.launch.array(self.tile, self.npc)

    def __str__(self) -> str:
        return f"{self.tile} on {self.scope}"


def locate(debugger: Debugger, text: str) -> Located:
    """Resolve `TILE [cluster N] [npc N]`. What is left out comes from the focus."""
    text, scope = Scope.split(text.strip())
    debugger.check(scope)
    launch = debugger.stopped(scope.cluster)
    tile = parse_tile(text, named_tiles(launch, debugger.place))
    check_bounds(tile, launch.program.size_of(tile.space))
    if tile.space not in NPC_SPACES:
        return Located(tile, launch, None)
    npc = debugger.npc if scope.npc is None else scope.npc
    if npc is None or npc >= launch.program.spec.npcs_per_cluster:
        raise InputError(f"say whose {tile.space} is meant: add `npc N`, or use `focus npc N`")
    return Located(tile, launch, npc)


def assign(debugger: Debugger, text: str) -> None:
    """`TILE = VALUES`, or `TILE = FILE.npy`."""
    left, equals, right = (each.strip() for each in text.partition("="))
    if not equals:
        raise InputError(f"expected TILE = VALUES, such as $in0[0, 1] = 2.5; got {quoted(text)}")
    located = locate(debugger, left)
    tile = located.tile
    values = _from_file(Path(right), tile) if right.endswith(".npy") else parse_values(right, tile)
    if tile.space is Space.WEIGHTS:
        debugger.own_weights(located.launch)
    located.array[...] = values


def _from_file(path: Path, tile: Tile) -> Array:
    values = read_inputs([f"tile={path}"], ["tile"])["tile"]
    if (values.dtype, values.shape) != (tile.dtype.numpy, tile.shape):
        raise InputError(
            f"{path} has {values.dtype} {list(values.shape)}, "
            f"and the tile is {tile.dtype.numpy} {list(tile.shape)}"
        )
    return values
