"""Breakpoints, steps and the focus."""

import re
from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.hardware.spec import STCP920
from npu.isa.origins import node_of
from tests.host.test_tensors import kill
from tests.support.daemons import wait_until
from tests.support.narrow_models import narrow_tower
from tests.support.onnx_models import ModelBuilder, embedding, normal, small_classifier
from tests.support.overflowing import LARGE, residual_network
from tests.support.random_graphs import RandomGraph
from tests.tools.gdb.models import BAD, GOOD, logarithm


def here(gdb):
    """The cluster, the list and the node."""
    launch, place = gdb.debugger.launch, gdb.debugger.place
    return launch.cluster, place.owner.name, node_of(place.instruction.origin)


def assert_as_undebugged(gdb, model, feeds, **options):
    gdb.detach()
    expected = npu.InferenceSession(model, executor="reference", **options).run(None, feeds)
    for actual, wanted in zip(gdb.outputs(), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def test_a_node_stops_once_before_its_arithmetic(debug):
    gdb = debug(logarithm(), GOOD)
    assert re.search(r'in "head"\n=> +\S+ +matmul', gdb("break head", "run"))
    assert "The run has ended." in gdb("continue")
    assert_as_undebugged(gdb, logarithm(), GOOD)


def test_a_fused_node_stops_in_the_instruction_that_took_it_in(debug):
    assert 'node "relu", fused into "log"' in debug(logarithm(), GOOD)("break relu", "run")


@pytest.mark.usefixtures("scheduled")
def test_a_breakpoint_can_be_for_one_instruction_or_npc(debug):
    gdb = debug(logarithm(), GOOD)
    gdb("tbreak log npc 2", "run")
    assert here(gdb) == (0, "npc2", "log")
    place = str(gdb.debugger.place)
    gdb(f"break *{place}", "run")
    assert str(gdb.debugger.place) == place
    assert gdb("info breakpoints") == f"2   *{place} (hits: 1)\n"


def test_a_breakpoint_can_be_disabled_or_passed_and_is_named_if_never_hit(debug):
    gdb = debug(logarithm(), GOOD)
    gdb("break dense", "break log", "break head", "break nan", "disable 1", "ignore 2 1", "run")
    assert here(gdb)[2] == "head"
    assert gdb("continue").endswith("The run has ended.\nBreakpoint 4 was not hit: a NaN\n")
    gdb("enable 1", "run")
    assert here(gdb)[2] == "dense"


def test_stepi_stops_at_each_instruction_once_and_next_at_each_node(debug):
    gdb = debug(logarithm(), GOOD)
    gdb("start")
    count, places = len(list(gdb.debugger.launch.program.instructions())), []
    while gdb.debugger.is_running:
        places.append(str(gdb.debugger.place))
        gdb("stepi")
    assert len(set(places)) == len(places) == count
    nodes = re.findall(r'in "(\w+)"\n=> +\S+ +(?:matmul|vector)', gdb("start", *["next"] * 3))
    assert nodes == ["dense", "log", "head"]


@pytest.mark.usefixtures("scheduled")
def test_steps_keep_to_the_npc_in_focus(debug):
    gdb = debug(logarithm(), GOOD)
    said = gdb("focus npc 3", "start", *["stepi"] * 6)
    assert re.findall(r"cluster 0, (\S+),", said) == ["npc3"] * 7
    assert re.search(r"^\* npc3 +before", gdb("info npcs"), re.MULTILINE)


def test_the_focus_chooses_the_cluster_of_a_run(debug):
    gdb = debug(logarithm(), GOOD)
    gdb("focus cluster 2", "start")
    assert here(gdb)[0] == 2


def test_each_cluster_of_a_split_batch_has_its_own_rows(debug):
    gdb = debug(logarithm(), GOOD, clusters=2)
    for cluster, command in enumerate(["run", "continue"]):
        gdb(f"tbreak dense cluster {cluster}", command)
        np.testing.assert_array_equal(gdb.value("$input0"), np.split(GOOD["x"], 2)[cluster])
    gdb("continue")
    assert_as_undebugged(gdb, logarithm(), GOOD, clusters=2)


def test_a_node_of_a_later_layer_stops_on_the_cluster_that_has_it(debug, use_card):
    use_card(replace(STCP920, ddr_bytes=400_000))
    m = ModelBuilder()
    x = m.MatMul(m.input("x", [1, 256]), normal(256, 256, scale=0.1), name="first")
    model = m.build(m.MatMul(m.Relu(x), normal(256, 256, seed=1, scale=0.1), name="second"))
    gdb = debug(model, {"x": normal(1, 256)}, clusters=2)
    gdb("break second", "run")
    assert here(gdb)[::2] == (1, "second")


def test_the_focus_moves_between_the_programs_of_a_scripts_streams(debug):
    gdb = debug(
        "from npu import host\n"
        "streams = [host.Stream(), host.Stream()]\n"
        "tensors = [host.to_device([10.0 + n], n) for n in (0, 1)]\n"
        "launches = [s.launch(host.ops.Neg, x) for s, x in zip(streams, tensors)]\n"
        "print([each.result().numpy().item() for each in launches])\n"
    )
    gdb("start")
    while len(gdb.debugger.launches) < 2:
        gdb.debugger.admit(wait=True)
    assert gdb("info clusters").count("in phase 0") == 2
    assert gdb.value("$input0 cluster 0") == [10]
    gdb("focus cluster 1", "set $input0 = 5")
    assert "[-10.0, -5.0]\n" in gdb("continue")


def test_nan_names_the_instruction_that_makes_it_and_not_those_that_pass_it_on(debug):
    gdb = debug(logarithm(), BAD)
    assert "makes a NaN: $out[0,1] = nan, from $in0[0,1] = 0.25" in gdb("break nan", "run")
    assert here(gdb) == (0, "npc0", "log")
    assert "The run has ended." in gdb("continue")
    assert np.isnan(gdb.outputs()[0]).any(1).tolist() == [True, False, False, False]


@pytest.mark.usefixtures("scheduled")
def test_nan_names_the_first_use_of_one_that_came_with_the_data(debug):
    x = GOOD["x"].copy()
    x[2, 5] = np.nan
    gdb = debug(logarithm(), {"x": x})
    assert re.search(r"first to use a NaN.*from \$in0\[0,5\] = nan", gdb("break nan", "run"))
    assert here(gdb) == (0, "npc2", "dense")


def test_a_looped_program_is_stepped_at_the_lengths_of_its_run(debug):
    gdb = debug(logarithm(), {"x": GOOD["x"][:3]})
    assert re.search(r"matmul im@0x0 FP32 \[1,3,32\]", gdb("break dense", "run"))
    assert "The run has ended." in gdb("continue")
    assert_as_undebugged(gdb, logarithm(), {"x": GOOD["x"][:3]})


def test_nan_passes_over_rubbish_in_memory_that_no_result_depends_on(debug):
    gdb = debug(small_classifier(), {"x": normal(2, 3, 8, 8)})
    gdb("break nan", "start", "set llb@0 UINT8 [8388608] = 255")
    for npc in range(8):
        gdb(f"set l1@0 UINT8 [1310720] npc {npc} = 255", f"set im@0 FP32 [65536] npc {npc} = nan")
    assert "Breakpoint 1 was not hit" in gdb("continue")


def test_inf_names_a_division_by_zero_but_not_a_mask(debug):
    m = ModelBuilder()
    x = m.input("x", [1, 4])
    weights = m.Softmax(m.Where(m.Greater(x, 0.0), x, -np.inf))
    gdb = debug(m.build(m.Div(1.0, weights, name="invert")), {"x": np.float32([[1, 2, -1, 3]])})
    assert "makes an infinity: $out[" in gdb("break inf", "run")
    assert here(gdb)[2] == "invert"


def test_overflow_stops_at_the_node_and_the_run_goes_on_in_fp32(debug):
    gdb = debug(residual_network(), LARGE, precision="fp16")
    for command in ("break overflow", ""):
        assert "overflows FP16" in gdb(command, "run")
        assert here(gdb)[2] == "residual"
        assert "The run has ended." in gdb("continue")
    assert_as_undebugged(gdb, residual_network(), LARGE, precision="fp16")


def test_a_bad_index_stops_unasked_and_then_fails_the_run(debug):
    gdb = debug(embedding(), {"ids": np.int64([1, 12])})
    assert "Index 12 is not in -10 to 9" in gdb("run")
    with pytest.raises(npu.NpuError, match="index 12 is out of range"):
        gdb("continue")


@pytest.mark.usefixtures("scheduled")
def test_watch_stops_after_the_instruction_that_changes_the_element(debug):
    gdb = debug(logarithm(), GOOD)
    said = gdb("start", "set $output0 = 7", "watch $output0[2, 1]", "continue")
    assert re.search(r"changes ddr@\S+ FP32 \[\] from 7 to ", said)
    assert (gdb.value("$output0") == 7).all(1).tolist() == [False, False, False, True]


def test_a_cluster_that_dies_under_a_stopped_program_fails_the_run(debug, use_card):
    state_dir = use_card(STCP920)
    gdb = debug(logarithm(), GOOD)
    gdb("start")
    kill(state_dir, 0)
    wait_until(lambda: gdb.debugger.launch.outcome)
    with pytest.raises(npu.CardFaultError):
        gdb("continue")


@pytest.mark.parametrize("seed", range(6))
def test_no_order_of_steps_and_npcs_changes_the_answer(debug, seed):
    graph, random = RandomGraph(seed), np.random.default_rng(seed)
    gdb = debug(graph.model, graph.feeds)
    gdb("start")
    while gdb.debugger.is_running:
        gdb(f"focus npc {random.integers(8)}", f"stepi {random.integers(1, 9)}")
    assert_as_undebugged(gdb, graph.model, graph.feeds)


def test_a_nan_is_followed_through_narrow_weights(debug):
    model, feeds = narrow_tower(), {"x": normal(2, 128)}
    feeds["x"][1, 5] = np.nan
    gdb = debug(model, feeds)
    assert re.search(r"from \$in0\[.*5\] = nan", gdb("tbreak nan", "run"))
    assert "as NF4 by 64 times FP32" in gdb("break nf4", "continue")
    gdb("delete", "continue")
    assert_as_undebugged(gdb, model, feeds)
