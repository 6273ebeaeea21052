"""The whole stack on random graphs: against ONNX Runtime, and each executor against the other."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.compiler.lowering import scheduled as lowering
from npu.compiler.lowering.grouping import scheduling
from npu.compiler.lowering.grouping.slices import elements
from npu.compiler.lowering.host_costs import HOST_COSTS
from npu.compiler.options import LEVELS
from npu.hardware.spec import STCP920
from npu.isa.instructions import Matmul, Vector
from npu.isa.tile import Space
from npu.runtime.programs.signature import Signature
from tests.support.cards import SLOW_LLB_CARD, SMALL_LLB_CARD, TINY_CARD
from tests.support.onnx_models import assert_close, oracle
from tests.support.random_graphs import COMPARISONS, BranchingGraph, RandomGraph

pytestmark = pytest.mark.slow


def assert_each_element_close(actual, expected, name=""):
    """For FP32. An element's rounding error follows the size of its terms, and not its own."""
    if expected.dtype.kind == "f":
        bound = 1e-5 * max(np.abs(expected).max(), 1)
        np.testing.assert_allclose(actual, expected, 0, bound, False, name, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, name, strict=True)


def assert_agree(outputs, expected, precision):
    assert_close(outputs, expected, precision)
    if precision == "fp32":
        for actual, wanted in zip(outputs, expected, strict=True):
            assert_each_element_close(actual, wanted)


def check(graph, precision):
    def run(**options):
        return npu.InferenceSession(graph.model, precision, **options).run(None, graph.feeds)

    expected = oracle(graph.model, graph.feeds)
    jit, reference = run(threads=1), run(executor="reference")
    assert_agree(jit, expected, precision)
    assert_agree(reference, expected, precision)
    assert_agree(jit, reference, precision)
    for one, two in zip(jit, run(threads=2), strict=True):
        assert one.tobytes() == two.tobytes()


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("seed", range(80))
@pytest.mark.usefixtures("either_program")
def test_awkward_sizes(seed, precision):
    check(RandomGraph(seed), precision)


@pytest.mark.parametrize("seed", range(100, 140))
@pytest.mark.usefixtures("either_program")
def test_a_card_with_tiny_memories(seed, use_card):
    use_card(TINY_CARD)
    check(RandomGraph(seed), "fp32" if seed % 2 else "fp16")


@pytest.mark.parametrize(
    ("seed", "shape", "larger_than_bytes"),
    [
        (200, [1, 67, 101, 103], STCP920.l1_bytes),
        (201, [700_001], STCP920.l1_bytes),
        (202, [3, 250_007], STCP920.l1_bytes),
        (203, [2, 31, 263, 269], STCP920.llb_bytes),
        (204, [2053, 2063], STCP920.llb_bytes),
        (205, [4_200_013], STCP920.llb_bytes),
    ],
)
@pytest.mark.usefixtures("either_program")
def test_tensors_larger_than_l1_and_llb(seed, shape, larger_than_bytes):
    assert np.prod(shape) * np.float16().itemsize > larger_than_bytes
    check(RandomGraph(seed, shape, max_elements=2 * np.prod(shape)), "fp16")


IMAGE_LAYERS = ("convolution", "convolution", "pool", "activation", "skip", "batch_norm")
TOKEN_LAYERS = ("matmul", "activation", "layer_norm", "softmax", "skip", "broadcast")


def scheduled_at_every_level(graph, precision, spec):
    """The programs, once each has given the right answer."""
    expected = oracle(graph.model, graph.feeds)
    shapes = {name: value.shape for name, value in graph.feeds.items()}
    programs = []
    for level in LEVELS:
        compiled = npu.compile(graph.model, precision, level=level)
        sizes = dict(Signature(compiled.graph).check_shapes(shapes))
        programs.append(compiled.lower(sizes, spec, host=replace(HOST_COSTS, min_share_rows=1)))
        session = npu.InferenceSession(replace(compiled, programs=(programs[-1],)), threads=2)
        assert_agree(session.run(None, graph.feeds), expected, precision)
    return programs


def scopes(program):
    return {tensor.scope for group in program.groups for tensor in group.tensors}


def split_axes(program):
    return {group.split_axis for group in program.groups if group.split_factor > 1}


def elements_computed(program):
    return sum(each.target.size for each in program.instructions() if isinstance(each, Vector))


@pytest.mark.parametrize("batch", [1, 2, 5, 8, 9, 16, 37])
@pytest.mark.usefixtures("scheduled")
def test_all_levels_agree(batch, use_card):
    use_card(SLOW_LLB_CARD)
    graph = RandomGraph(300 + batch, [batch, 3, 5, 7], max_elements=6000)
    scheduled_at_every_level(graph, "fp32" if batch % 2 else "fp16", SLOW_LLB_CARD)


@pytest.mark.parametrize(
    ("seed", "shape", "kinds", "spec"),
    [
        (400, [8, 5, 7, 6], IMAGE_LAYERS, SLOW_LLB_CARD),
        (411, [13, 11, 33], TOKEN_LAYERS, SLOW_LLB_CARD),
        (402, [8, 300, 131], TOKEN_LAYERS, STCP920),
    ],
)
@pytest.mark.usefixtures("scheduled")
def test_tensors_come_nearer_with_each_level(seed, shape, kinds, spec, use_card):
    use_card(spec)
    graph = RandomGraph(seed, shape, 6, 2 * np.prod(shape), kinds)
    o0, o1, o2, o3 = map(scopes, scheduled_at_every_level(graph, "fp16", spec))
    assert o0 == {Space.DDR}
    assert o1 == {Space.DDR, Space.LLB}
    assert Space.L1 in o2 & o3


@pytest.mark.parametrize(
    ("seed", "shape", "axis"),
    [
        (402, [12, 13, 90, 97], "batch"),
        (408, [1, 13, 450, 233], "rows"),
        (411, [1, 13, 450, 233], "rows"),
    ],
)
@pytest.mark.usefixtures("scheduled")
def test_images_go_through_llb_in_slices(seed, shape, axis):
    graph = RandomGraph(seed, shape, 5, 2 * np.prod(shape), IMAGE_LAYERS)
    _, o1, _, o3 = scheduled_at_every_level(graph, "fp32", STCP920)
    assert axis in split_axes(o3)
    assert not split_axes(o1)
    has_halos = elements_computed(o3) > elements_computed(o1)
    assert has_halos == (axis == "rows")


BRANCHES = ("scalar", "scalar", "output", "shared", "comparison", "decision")
BRANCHING_SEEDS = range(1000, 1048)


def branching_case(seed):
    """A graph and a card. Seeds take turns at the sizes that lead to each kind of slicing."""
    rng = np.random.default_rng(seed)
    batch, rows, length = (int(rng.integers(*each)) for each in ((5, 20), (30, 70), (250, 1200)))
    shape, kinds, spec = [
        (None, (), STCP920),
        (None, (), TINY_CARD),
        ([batch, 3, 5, 7], (), SLOW_LLB_CARD),
        ([batch, rows, 47], 2 * TOKEN_LAYERS + BRANCHES, SMALL_LLB_CARD),
        ([1, 5, 3 * rows, 47], 3 * IMAGE_LAYERS + BRANCHES[:4], SMALL_LLB_CARD),
        ([batch // 2, length], ("reduce", "top_k", *TOKEN_LAYERS, *BRANCHES), TINY_CARD),
    ][seed % 6]
    return BranchingGraph(seed, shape, 7, 2 * np.prod(shape or 3000), kinds), spec


def run_by_name(graph, precision, compiled=None, **options):
    outputs = npu.InferenceSession(compiled or graph.model, precision, **options).run(
        None, graph.feeds
    )
    return dict(zip(graph.outputs, outputs, strict=True))


def assert_decisions_follow_their_operands(graph, outputs):
    for name, (operands, function) in graph.decisions.items():
        expected = function(*(outputs[each] for each in operands))
        np.testing.assert_array_equal(outputs[name], expected, name, strict=True)


def check_branching(graph, compiled=None, **options):
    outputs = run_by_name(graph, "fp32", compiled, **options)
    for name, expected in zip(graph.outputs, oracle(graph.model, graph.feeds), strict=True):
        if name not in graph.decisions:
            assert_each_element_close(outputs[name], expected, name)
    assert_decisions_follow_their_operands(graph, outputs)


@pytest.mark.parametrize("seed", BRANCHING_SEEDS)
@pytest.mark.usefixtures("either_program")
def test_every_element_of_a_branching_graph_is_right(seed, use_card):
    graph, spec = branching_case(seed)
    use_card(spec)
    check_branching(graph)
    check_branching(graph, executor="reference")


@pytest.mark.parametrize("seed", BRANCHING_SEEDS)
@pytest.mark.usefixtures("either_program")
def test_in_fp16_a_tensor_has_one_value_for_all_its_readers(seed, use_card):
    graph, spec = branching_case(seed)
    use_card(spec)
    assert_decisions_follow_their_operands(graph, run_by_name(graph, "fp16"))


@pytest.mark.parametrize("seed", BRANCHING_SEEDS)
def test_a_program_that_is_made_for_the_card_alone_is_right_too(seed, use_card):
    graph, spec = branching_case(seed)
    use_card(spec := replace(spec, npcs_per_cluster=(2, 3, 8)[seed // 6 % 3]))
    shapes = {name: value.shape for name, value in graph.feeds.items()}
    compiled = npu.compile(graph.model, "fp32")
    program = compiled.lower(dict(Signature(compiled.graph).check_shapes(shapes)), spec, host=None)
    check_branching(graph, replace(compiled, programs=(program,)))


def count_slicings(monkeypatch):
    """Gives a counter of the kinds of slicing that the compiler makes from now on."""
    found, cut, factor = Counter(), scheduling._slices, lowering.factor_reductions

    def slices(group, slicing, operators, buffers, live_ranges):
        made = list(cut(group, slicing, operators, buffers, live_ranges))
        whole = [kernel for number in group for kernel in operators[number]]
        parts = [kernel for kernels in made for kernel in kernels]
        whole_sums, part_sums = (sum(elements(x) for x in y if x.head) for y in (whole, parts))
        targets = (x.expression.target for x in whole)
        kinds = {
            "even slices": len(set(slicing.sizes)) == 1,
            "uneven slices": len(set(slicing.sizes)) > 1,
            "halos": part_sums > whole_sums,
            "a scalar output": any(not x.shape and buffers.of(x).in_ddr for x in targets),
        }
        found.update({kind: int(is_so) for kind, is_so in kinds.items()})
        return made

    def factor_reductions(graph, row_bytes):
        result = factor(graph, row_bytes)
        found["factored reductions"] += len(result.nodes) > len(graph.nodes)
        return result

    monkeypatch.setattr(scheduling, "_slices", slices)
    monkeypatch.setattr(lowering, "factor_reductions", factor_reductions)
    return found


def test_the_branching_graphs_reach_every_kind_of_slicing(monkeypatch):
    found, operators = count_slicings(monkeypatch), set()
    for graph, spec in map(branching_case, BRANCHING_SEEDS):
        operators.update(node.op_type for node in graph.model.graph.node)
        shapes = {name: value.shape for name, value in graph.feeds.items()}
        compiled = npu.compile(graph.model, "fp32")
        program = compiled.lower(dict(Signature(compiled.graph).check_shapes(shapes)), spec)
        found.update(scopes(program))
        products = (each for each in program.instructions() if isinstance(each, Matmul))
        found["tiled depths"] += any(each.accumulate for each in products)
    assert {Space.L1, Space.LLB, Space.DDR, "halos"} <= found.keys()
    assert min(found.values()) > 0, found
    assert {"TopK", "Where", *COMPARISONS} <= operators
