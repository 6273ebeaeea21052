"""Spoils ONNX's node tests, random graphs and other domains' operators, and runs what compiles."""

import random
from collections import defaultdict

from hypothesis import strategies as st

from tests.conformance.node_cases import as_arrays, cases
from tests.fuzz import other_domains
from tests.fuzz.child import SMALL_CARD, child_process
from tests.fuzz.onnx_mutations import WEIGHTS_FILE, mutated
from tests.fuzz.onnx_uses import use
from tests.support.random_graphs import RandomGraph

_MAX_NODES, _MAX_ELEMENTS = 30, 5000


def originals():
    """Models with their inputs, in a list for each operator: some have a hundred node tests."""
    kinds = defaultdict(list)
    for case in cases().values():
        graph, inputs = case.model.graph, as_arrays(case.data_sets[0][0])
        if len(graph.node) <= _MAX_NODES and sum(each.size for each in inputs) <= _MAX_ELEMENTS:
            feeds = {info.name: each for info, each in zip(graph.input, inputs, strict=True)}
            kinds[graph.node[-1].op_type].append((case.model.SerializeToString(), feeds))
    for seed in range(30):
        graph = RandomGraph(seed, layers=3, max_elements=_MAX_ELEMENTS)
        kinds[seed].append((graph.model.SerializeToString(), graph.feeds))
    for family in other_domains.families():
        for model, feeds in family:
            kinds[model.graph.node[-1].op_type].append((model.SerializeToString(), feeds))
    # The more attributes and operands, the more there is to get wrong.
    return [each for each in kinds.values() for _ in range(1 + min(len(each), 20) // 5)]


def spoil_and_use(call, kinds, folder, seed):
    rng = random.Random(seed)
    data, feeds = mutated(*rng.choice(rng.choice(kinds)), rng)
    (folder / "spoiled.onnx").write_bytes(data)
    return call(use, folder / "spoiled.onnx", feeds, rng)


def test_a_spoiled_model_runs_or_is_refused(fuzz, use_card, tmp_path):
    use_card(SMALL_CARD)
    (tmp_path / WEIGHTS_FILE).write_bytes(bytes(range(256)) * 100)
    kinds = originals()
    with child_process() as call:
        reached = fuzz(
            lambda seed: spoil_and_use(call, kinds, tmp_path, seed),
            st.binary(min_size=8, max_size=8),
            quick=100,
        )
    assert reached.keys() == {"refused", "refused for its inputs", "ran"}
