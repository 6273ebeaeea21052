"""The work of one trip of paged attention, counted from the instructions of its stages."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from npu.hardware.spec import CardSpec
from npu.isa import costs
from npu.isa.dtypes import DType
from npu.isa.instructions import BLOCK_TOKENS, Matmul, Vector
from npu.isa.looped.paged_attention import Trip
from npu.isa.looped.program import PagedAttention
from npu.isa.looped.rounds import Round
from npu.isa.program import Phase, Program
from npu.isa.tile import Space, Tile


class TripForm(NamedTuple):
    """All that a trip's work depends on, besides its tokens and blocks."""

    query_type: DType
    group: int
    size: int
    window: int | None
    most_blocks: int  # In one part.
    spec: CardSpec


class TripWork(NamedTuple):
    macs: int
    mme_cycles: int
    fetches: int
    fetched_bytes: int
    loads: int
    loaded_bytes: int
    vectors: int
    vme_cycles: int
    vme_operations: int


def paged_work(form: TripForm, tokens: int, most_tokens: int, blocks: int, copies: int) -> TripWork:
    """For all the tokens of so many `copies`, which are sequences times heads."""
    stages = [
        (_stage_work(form, own, part), copies * trips * parts)
        for own, trips in _pieces(tokens, most_tokens)
        for part, parts in ((0, 1), *_pieces(blocks, form.most_blocks))
    ]
    return TripWork(
        *(sum(x[n] * times for x, times in stages) for n in range(len(TripWork._fields)))
    )


def _pieces(length: int, step: int) -> Iterator[tuple[int, int]]:
    """The lengths that it is cut into, each with its count."""
    whole, rest = divmod(length, step)
    return ((size, count) for size, count in ((step, whole), (rest, 1)) if size and count)


@lru_cache(maxsize=1024)
def _stage_work(form: TripForm, tokens: int, blocks: int) -> TripWork:
    """Of a part of so many blocks or, with none, of the trip's beginning and end."""
    shape, now = (1, tokens, 1, form.group, form.size), Round(form.spec, 0)
    queries, cache, table, positions = (
        Tile.dense(Space.DDR, 0, *each)
        for each in (
            (form.query_type, shape),
            (DType.FP32, (1, 1, 2, BLOCK_TOKENS, form.size)),
            (DType.INT32, (1, blocks)),
            (DType.INT32, (1, tokens)),
        )
    )
    head = PagedAttention(queries, cache, table, positions, 1, form.window)
    trip = Trip(now, head, tuple(map(range, shape)), form.most_blocks, "")
    if blocks:
        trip.score(range(blocks))
        trip.weigh(range(blocks))
    else:
        trip.begin()
        trip.end(range(1))
    (issued,) = now.npcs
    totals = Program(form.spec, (Phase(tuple(now.dma_in), (), (tuple(issued),)),)).totals
    products = [costs.matmul_cycles(x, form.spec) for x in issued if isinstance(x, Matmul)]
    vectors = [costs.vector_cycles(x, form.spec) for x in issued if isinstance(x, Vector)]
    return TripWork(
        *(totals.macs, sum(products)),
        *(len(now.dma_in), totals.dma_bytes),
        *(len(issued) - len(products) - len(vectors), totals.mte_bytes),
        *(len(vectors), sum(vectors), totals.vme_operations),
    )
