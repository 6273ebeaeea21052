"""2,000 more random graphs than CI has time for. Each executor verifies every program it gets."""

import pytest

from tests.stack import test_free_lengths
from tests.stack.test_random_graphs import branching_case, check, check_branching
from tests.support.cards import TINY_CARD
from tests.support.random_graphs import RandomGraph


def chain(seed, use_card):
    if seed % 3 == 0:
        use_card(TINY_CARD)
    check(RandomGraph(seed), "fp32" if seed % 2 else "fp16")


def branching(seed, use_card):
    graph, spec = branching_case(seed)
    use_card(spec)
    check_branching(graph)


def free_lengths(seed, _):
    test_free_lengths.check(seed, "fp32" if seed % 2 else "fp16", tries=3)


KINDS = [
    (chain, "looped"),
    (chain, "scheduled"),
    (branching, "looped"),
    (branching, "scheduled"),
    (free_lengths, "looped"),
]


@pytest.mark.large
@pytest.mark.parametrize("seed", range(10_000, 12_000))
def test_a_random_graph(seed, use_card, request):
    run, program = KINDS[seed % len(KINDS)]
    if program == "scheduled":
        request.getfixturevalue("scheduled")
    run(seed, use_card)
