"""Programs whose cycles can be worked out on paper, and the constants behind them."""

import re
from dataclasses import asdict, replace

import pytest

from npu.emulator.timing import links, simulation
from npu.emulator.timing.pmu import count_cycles
from npu.emulator.timing.simulation import simulate
from npu.emulator.timing.totals import busy_cycles, link_bytes
from npu.hardware.spec import STCP920
from npu.isa import costs
from npu.isa.dtypes import DType
from npu.isa.instructions import Copy, Gather, Matmul, Step, Vector
from npu.isa.program import Phase
from tests.support import programs
from tests.support.paths import REPOSITORY
from tests.support.programs import on_npcs, program

FP16, FP32, INT8 = DType.FP16, DType.FP32, DType.INT8
BARRIER = 134


def tile(space, address, *shape, dtype=FP16):
    return programs.tile(space, address, *shape, dtype=dtype)


def copy(source, target, size_bytes, at=0, **options):
    return Copy(*(tile(x, at, size_bytes, dtype=INT8) for x in (source, target)), **options)


def matmul(rows, depth, panels, dtype=FP16, at=0, sums_at=0):
    shape = (-(-depth // 4), 128) if dtype is INT8 else (depth, 32)
    right = tile("l1", STCP920.l1_data_bytes, 1, panels, *shape, dtype=dtype)
    sums = tile("im", sums_at, 1, rows, 32 * panels, dtype=DType.INT32 if dtype is INT8 else FP32)
    return Matmul(tile("l1", at, rows, depth, dtype=dtype), right, sums, False)


def vector(elements, *steps, dtype=FP16, source="l1", at=0, to=500_000):
    """Each step is a function and its operands. Value 0 is the input."""
    operand = tile(source, at, elements, dtype=FP32 if source == "im" else dtype)
    listed = tuple(Step(function, FP32, tuple(operands)) for function, *operands in steps)
    return Vector((elements,), (operand,), (), listed, (), tile("l1", to, elements, dtype=dtype))


def spans(phase, spec=STCP920):
    return [(x.start, x.end) for x in simulate(replace(program(phase), spec=spec)).events]


def cycles(instruction):
    ((_, end),) = spans(on_npcs([instruction]))
    return end


def test_the_vendors_small_samples():
    assert cycles(matmul(1, 8, 1)) == 28
    assert cycles(vector(1, source="im")) == 11
    assert 51 <= cycles(copy("l1", "llb", 2)) <= 84


@pytest.mark.parametrize(
    ("product", "expected"),
    [
        (matmul(128, 256, 4), 128 * 4 * 4),
        (matmul(128, 193, 4), 128 * 4 * 4),
        (matmul(128, 3, 1), 128),
        (matmul(128, 256, 4, INT8), 128 * 2 * 4),
        (matmul(128, 64, 4, INT8), 128 * 1 * 4),
        (matmul(128, 256, 4, FP32), 128 * 4 * 4 * 4),
        (matmul(1, 256, 4), 256 * (1 + 128) * 2 / 512),
    ],
    ids=["whole", "padded", "shallow", "int8", "int8-padded", "fp32", "bound-by-l1"],
)
def test_the_mme_takes_a_cycle_for_each_row_and_block(product, expected):
    assert cycles(product) == 26 + expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (vector(6400, ("neg", 0)), 110),
        (vector(6401, ("neg", 0)), 111),
        (vector(6400, ("neg", 0), dtype=FP32), 210),
        (vector(6400, ("neg", 0), source="im"), 110),
        (vector(6400, ("exp", 0), ("neg", 1)), 410 + 110),
        (vector(6400, ("erf", 0)), 2 * 410 + 7 * 110),
        (vector(6400, ("mul", 0, 0), ("add", 0, 1)), 110),
        (vector(6400, ("mul", 0, 0), ("add", 1, 1)), 220),
    ],
    ids=["plain", "ragged", "fp32", "sums", "special", "series", "fused", "product-used-twice"],
)
def test_the_vme_takes_a_pass_for_each_step(expression, expected):
    assert cycles(expression) == expected


def test_a_step_on_reduced_values_takes_a_pass_over_the_rows():
    steps = (Step("add", FP32, (0,), reduces=True), Step("sqrt", FP32, (1,)))
    operand, target = tile("l1", 0, 32, 640), tile("l1", 100_000, 32, 1)
    assert cycles(Vector((32, 640), (operand,), (), steps, (1,), target)) == 330 + 12


def test_three_engines_work_at_once_on_addresses_of_their_own():
    work = [matmul(128, 64, 1), vector(6400, at=100_000), copy("llb", "l1", 6400, at=200_000)]
    assert spans(on_npcs(work)) == [(0, 154), (0, 110), (0, 167)]


@pytest.mark.parametrize(
    ("first", "second", "start"),
    [
        (copy("llb", "l1", 6400), matmul(128, 64, 1), 167),
        (matmul(128, 64, 1), copy("llb", "l1", 6400), 154),
        (matmul(128, 64, 1), vector(64, source="im"), 154),
        (vector(6400, to=100_000), copy("llb", "l1", 64, at=100_000), 110),
        (matmul(128, 64, 1), copy("l1", "llb", 6400), 0),
        (copy("llb", "l1", 6400), matmul(128, 64, 1, at=6400), 0),
        (copy("llb", "l1", 6400), vector(64, source="im"), 0),
    ],
    ids=["reads-it", "overwrites-it", "sums", "both-write", "both-read", "adjacent", "l1-and-im"],
)
def test_an_instruction_waits_while_its_addresses_overlap_one_in_flight(first, second, start):
    assert spans(on_npcs([first, second]))[1][0] == start


def test_an_instruction_that_waits_holds_up_those_behind_it():
    work = [matmul(128, 64, 1), matmul(128, 64, 1, sums_at=65536), vector(64, at=100_000)]
    assert [start for start, _ in spans(on_npcs(work))] == [0, 154, 154]


@pytest.mark.parametrize(("npcs", "expected"), [(1, 100), (4, 100), (8, 200)])
def test_npcs_share_llb(npcs, expected):
    lists = [[copy("llb", "l1", 6400, at=6400 * npc)] for npc in range(npcs)]
    assert spans(on_npcs(*lists)) == [(0, 67 + expected)] * npcs


def test_sysdma_takes_its_part_of_llb_for_as_long_as_it_works():
    phase = replace(
        on_npcs(*[[copy("llb", "l1", 229 * 10 + 3200)]] * 8), dma_in=(copy("ddr", "llb", 27 * 80),)
    )
    assert spans(phase) == [(0, 67 + 80)] + [(0, 67 + 80 + 100)] * 8


def test_a_broadcast_waits_for_every_npc_and_is_charged_once():
    load = copy("llb", "l1", 6400, broadcast=True)
    phase = on_npcs(*[[load]] * 7, [matmul(128, 64, 1), load])
    assert spans(phase) == [(154, 321)] * 7 + [(0, 154), (154, 321)]
    assert link_bytes(simulate(program(phase, phase)).events)["from_llb"] == 2 * 6400


def test_a_broadcast_shares_llb_with_the_npcs_that_take_no_part():
    own, together = copy("llb", "l1", 6400), copy("llb", "l1", 6400, broadcast=True)
    assert spans(on_npcs(*[[together]] * 4, *[[own]] * 4)) == [(0, 67 + 125)] * 8


def test_the_sysdmas_share_ddr_while_both_move_bytes():
    inward, outward = copy("weights", "llb", 27_000), copy("llb", "ddr", 2700)
    assert spans(Phase(dma_in=(inward, inward))) == [(0, 1067), (1067, 2134)]
    assert spans(Phase((inward,), (outward,))) == [(0, 67 + 200 + 900), (0, 67 + 200)]


def test_ddr_keeps_its_own_clock_and_cannot_outrun_llb():
    phase = Phase(dma_in=(copy("ddr", "llb", 27 * 256),))
    assert spans(phase, replace(STCP920, frequency_mhz=500)) == [(0, 67 + 128)]
    assert spans(phase, replace(STCP920, ddr_gb_per_s=10_000)) == [(0, 67 + 27)]


def test_a_gather_takes_a_cycle_for_each_index():
    table, indices = tile("weights", 0, 100, 27), tile("ddr", 0, 10, dtype=DType.INT64)
    assert spans(Phase((Gather(table, indices, tile("llb", 0, 10, 27)),))) == [(0, 67 + 10 + 20)]


def test_a_phase_takes_its_slowest_list_and_a_barrier():
    first = replace(on_npcs([vector(6400)], [matmul(128, 64, 1)]), dma_in=(copy("ddr", "llb", 27),))
    timed = program(first, on_npcs([vector(6400)], [vector(6400)]))
    timeline = simulate(timed)
    assert timeline.phase_ends == (154 + BARRIER, 154 + 110 + 2 * BARRIER)
    assert timeline.events[-1].start == 154 + BARRIER
    busy = {"mme": 154 / 8, "vme": 3 * 110 / 8, "mte": 0, "dma_in": 68, "dma_out": 0}
    assert busy_cycles(timeline.events, STCP920) == busy
    assert count_cycles(timed) == (timeline.cycles, busy)


def test_the_manual_has_every_constant_with_its_value_and_source():
    manual = (REPOSITORY / "docs/models/estimates.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| ([\d,.]+) \| (?:Published|Fitted|Assumed)", manual, re.M)
    in_code = {
        name: value
        for name, value in (vars(costs) | vars(simulation) | vars(links)).items()
        if name.isupper() and name[0] != "_" and name != "PANEL"
    }
    numbers = {k: v for k, v in (asdict(STCP920) | in_code).items() if isinstance(v, int | float)}
    assert {name: float(value.replace(",", "")) for name, value in rows} == numbers
