"""Debug information about a program's schedule, for the profiler. No executor reads it."""

from dataclasses import dataclass

from npu.isa.tile import Space


@dataclass(frozen=True)
class StoredTensor:
    """The result of the model's node `origin`, and the memory that it is kept in."""

    origin: str
    scope: Space
    size_bytes: int


@dataclass(frozen=True)
class Group:
    """Operators that are tiled and fused together, in `split_factor` slices along `split_axis`.

    `sources` are the numbers of the groups whose results it reads.
    """

    tensors: tuple[StoredTensor, ...]
    split_axis: str = ""
    split_factor: int = 1
    sources: tuple[int, ...] = ()


@dataclass(frozen=True)
class Occupancy:
    """The bytes that tensors hold during a phase. For L1, those of the fullest NPC."""

    ddr_bytes: int = 0
    llb_bytes: int = 0
    l1_bytes: int = 0
