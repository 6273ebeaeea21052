import random

import pytest

from npu.errors import HostMemoryError, HostMemoryFullError
from npu.hardware.spec import MIB
from npu.memory_budget import SMALL_BYTES, MemoryBudget


def refusal(budget, size_bytes, **options):
    with pytest.raises(HostMemoryError) as caught:
        budget.reserve(size_bytes, "a thing", **options)
    return caught.value


def test_a_refusal_says_whether_a_retry_can_succeed():
    budget = MemoryBudget(160 * MIB, "get more")
    with budget.reserve(100 * MIB, "a run"):
        assert type(refusal(budget, 100 * MIB)) is HostMemoryFullError
        never = refusal(budget, 151 * MIB)
    assert type(never) is HostMemoryError
    assert "a thing needs 151" in str(never)
    assert str(never).endswith("get more")
    with budget.reserve(100 * MIB, "weights", lasting=True):
        assert type(refusal(budget, 100 * MIB)) is HostMemoryError
        assert type(refusal(budget, 100 * MIB, lasting=True)) is HostMemoryFullError


def test_small_reservations_pass_when_large_ones_have_taken_all_they_can():
    budget = MemoryBudget(160 * MIB)
    held = [budget.reserve(150 * MIB, "large")]
    refusal(budget, SMALL_BYTES + 1)
    held += [budget.reserve(SMALL_BYTES, "small") for _ in range(5)]
    refusal(budget, SMALL_BYTES)
    held += [budget.reserve(4096, "tiny") for _ in range(1000)]


def test_one_reservation_alone_may_pass_a_limit_that_admits_it_but_not_the_parents():
    parent = MemoryBudget(1000 * MIB)
    budget = MemoryBudget(100 * MIB, parent=parent, admits_one_larger=True)
    with budget.reserve(700 * MIB, "an answer"), budget.reserve(1000, "a small one"):
        assert parent.used_bytes == 700 * MIB + 1000
        assert type(refusal(budget, 2 * MIB)) is HostMemoryFullError
    assert type(refusal(budget, 1000 * MIB)) is HostMemoryError


def test_what_is_only_cached_is_reclaimed_before_anything_is_refused():
    budget = MemoryBudget(160 * MIB)
    first, second = (budget.reserve(60 * MIB, "a cache") for _ in range(2))
    budget.reclaimers += [first.release, second.release]
    with budget.reserve(80 * MIB, "a run"):
        assert (first.size_bytes, second.size_bytes) == (0, 60 * MIB)


@pytest.mark.parametrize("seed", range(20))
def test_the_sum_is_exact_and_within_the_limits_whatever_happens(seed):
    rng = random.Random(seed)
    parent = MemoryBudget(64 * MIB)
    child = MemoryBudget(24 * MIB, parent=parent)
    held = {parent: [], child: []}
    for _ in range(300):
        budget = rng.choice([parent, child])
        size_bytes = rng.randrange(rng.choice([SMALL_BYTES, 30 * MIB]))
        try:
            match rng.randrange(3) if held[budget] else 0:
                case 0:
                    held[budget].append(budget.reserve(size_bytes, "x", lasting=rng.random() < 0.2))
                case 1:
                    rng.choice(held[budget]).resize(size_bytes)
                case 2:
                    del held[budget][rng.randrange(len(held[budget]))]  # Released as garbage.
        except HostMemoryError:
            pass
        in_child, own = (sum(each.size_bytes for each in held[x]) for x in (child, parent))
        assert child.used_bytes == in_child <= 24 * MIB
        assert parent.used_bytes == in_child + own <= 64 * MIB
