"""What must hold of the timing of any compiled program."""

import time
from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.emulator.timing import npcs
from npu.emulator.timing.pmu import count_cycles
from npu.emulator.timing.simulation import simulate
from npu.emulator.timing.totals import busy_cycles, link_bytes
from npu.hardware.ids import ClusterId
from npu.hardware.spec import STCP920
from npu.hardware.telemetry import read_cards
from tests.support.onnx_models import ModelBuilder, normal, two_convolutions
from tests.support.random_graphs import RandomGraph

CARDS = [
    STCP920,
    replace(STCP920, ddr_gb_per_s=1),
    replace(STCP920, llb_bytes_per_cycle=2),
    replace(STCP920, mme_macs_per_cycle=32, vme_lanes=1, vme_special_lanes=1),
]


def random_program(seed):
    graph = RandomGraph(seed)
    shapes = {name: tensor.shape for name, tensor in graph.feeds.items()}
    return npu.compile(graph.model, "fp32" if seed % 3 == 0 else "fp16", shapes).programs[-1]


@pytest.mark.parametrize("seed", range(30))
def test_no_estimate_beats_the_roofline(seed):
    program = random_program(seed)
    work = program.totals
    for card in CARDS:
        # With set-up costs, small programs would pass whatever their rates.
        free = {name: 0 for name in vars(card) if name.endswith("_cycles")}
        timeline = simulate(replace(program, spec=replace(card, **free)))
        moved, count = link_bytes(timeline.events), card.npcs_per_cluster
        floors = [
            (work.macs - work.int8_macs / 2) / card.mme_macs_per_cycle / count,
            work.dma_bytes / card.ddr_bytes_per_cycle,
            work.mte_bytes / card.mte_bytes_per_cycle / count,
            sum(moved.values()) / card.llb_bytes_per_cycle,
        ]
        assert timeline.cycles >= max(floors) * (1 - 1e-9)


@pytest.mark.parametrize("seed", range(30, 45))
def test_the_short_cuts_change_no_figure(seed, monkeypatch):
    program = random_program(seed)
    quick = count_cycles(program)
    monkeypatch.setattr(npcs, "_have_same_timing", lambda *_: False)
    timeline = simulate(program)
    assert quick.total == pytest.approx(timeline.cycles)
    assert quick.busy == pytest.approx(busy_cycles(timeline.events, STCP920))


def test_halving_ddrs_bandwidth_about_doubles_the_time_of_a_model_that_it_bounds():
    m = ModelBuilder()
    x = m.input("x", [1, 2048])
    for layer in range(4):
        x = m.Relu(m.MatMul(x, normal(2048, 2048, seed=layer)))
    compiled = npu.compile(m.build(x))
    full, half = (
        simulate(compiled.lower({}, replace(STCP920, ddr_gb_per_s=rate))).cycles
        for rate in (108, 54)
    )
    assert 1.8 < half / full <= 2


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_each_run_adds_its_programs_cycles_to_the_counters(use_card, precision):
    state_dir = use_card(STCP920)
    compiled = npu.compile(two_convolutions(2), precision)
    session = npu.InferenceSession(compiled)
    for _ in range(3):
        session.run(None, {"x": np.ones((2, 3, 8, 8), np.float32)})
    (card,) = read_cards(state_dir, [ClusterId(0, 0)], time.time_ns())
    counters, timeline = card.clusters[0].usage.counters, simulate(compiled.programs[0])
    assert counters.cycles == 3 * round(timeline.cycles)
    assert counters.extrapolated_cycles == (counters.cycles if precision == "fp32" else 0)
    busy = {engine: 3 * x for engine, x in busy_cycles(timeline.events, STCP920).items()}
    assert counters.engine_cycles == pytest.approx(busy, abs=1.51)
    assert card.modelled_power_w > STCP920.idle_power_w
