"""Which devices are offered, for every state of a small node."""

from itertools import chain, combinations, product

import pytest

from deviceplugin.config import DraSettings
from deviceplugin.dra.offers import Roles, all_offers, assign_roles, publishable
from deviceplugin.inventory.device_ids import npc_clusters_of
from tests.deviceplugin.dra.cards import CARD_0, PARTS_0, PARTS_1, snapshot

NO_ROLES = Roles(frozenset(), frozenset())
SPLIT = Roles(frozenset(), frozenset({0}))
RESERVED = Roles(frozenset({0}), frozenset())


def offered(roles, dead=(), held=(), *, cards=1, partitions=False, taints=False):
    offers = all_offers(*snapshot(cards, dict.fromkeys(dead, 1)), roles)
    chosen = publishable(offers, roles, held, partitions=partitions, taints=taints)
    return {each.device.id: each for each in chosen}


def subsets(items):
    return chain.from_iterable(combinations(items, size) for size in range(len(items) + 1))


def overlap(first, second):
    return first != second and set(npc_clusters_of(first)) & set(npc_clusters_of(second))


@pytest.mark.parametrize(("partitions", "taints"), list(product([False, True], repeat=2)))
def test_the_scheduler_can_never_choose_an_overlapping_or_untainted_dead_device(partitions, taints):
    holdings = [["card-0"], *subsets(PARTS_0)]
    for roles, dead, held in product([NO_ROLES, SPLIT], subsets(range(4)), holdings):
        offers = offered(roles, dead, held, partitions=partitions, taints=taints)
        # It knows of an overlap only through the counters of two devices that are both published.
        for first, second in product(offers, [*offers, *held]):
            assert not overlap(first, second) or (partitions and second in offers)
        for each in offers.values():
            is_dead = any(int(npc_cluster) in dead for npc_cluster in each.device.npc_clusters)
            assert each.faulty == is_dead
            assert taints or not is_dead


def test_without_partitions_whole_cards_and_npc_clusters_come_from_different_cards():
    roles = assign_roles([0, 1], DraSettings(), [])
    assert list(offered(roles, cards=2)) == ["card-0", *PARTS_1]
    assert list(offered(roles, cards=2, partitions=True)) == [*CARD_0, "card-1", *PARTS_1]


def test_a_card_keeps_its_form_while_it_is_held():
    assert list(offered(SPLIT, held=["card-0"])) == ["card-0"]
    assert list(offered(NO_ROLES, held=["cluster-2"])) == PARTS_0


def test_a_fault_takes_the_card_and_only_the_affected_part():
    offers = offered(NO_ROLES, dead=[1], partitions=True, taints=True)
    assert [name for name in CARD_0 if offers[name].faulty] == ["card-0", "cluster-1"]
    assert list(offered(SPLIT, dead=[1])) == ["cluster-0", "cluster-2", "cluster-3"]


def test_a_card_is_dead_from_its_first_fault_but_the_daemons_only_from_its_last():
    def card(roles, deaths_s):
        offer = all_offers(*snapshot(1, deaths_s), roles)[0]
        return offer.faulty, offer.dead_since_s

    assert card(NO_ROLES, {0: 20, 1: 10}) == (True, 10)
    assert card(RESERVED, {0: 20, 1: 10, 2: 30}) == (False, None)
    assert card(RESERVED, {0: 20, 1: 10, 2: 40, 3: 30}) == (True, 40)


@pytest.mark.parametrize(
    ("cards", "settings", "last_reserved", "reserved", "split"),
    [
        ([4], {}, [], [], []),
        ([4], {"split_cards": 9}, [], [], [4]),
        ([4, 5, 6, 7, 8], {}, [], [], [7, 8]),
        ([4, 5], {"split_cards": 0}, [5], [], []),
        ([4, 5, 6], {"reserved_cards": 1}, [], [6], [5]),
        ([4, 5, 6], {"reserved_cards": 1}, [4], [4], [5]),
        ([4, 5, 6], {"reserved_cards": 1}, [5], [5], []),
        ([4, 5, 6], {"reserved_cards": 2}, [4, 9], [4, 6], []),
        ([4], {"reserved_cards": 2}, [], [4], []),
        ([], {"reserved_cards": 1}, [3], [], []),
    ],
)
def test_cards_are_reserved_and_split_as_set_and_a_reservation_stays(
    cards, settings, last_reserved, reserved, split
):
    roles = assign_roles(cards, DraSettings(**settings), last_reserved)
    assert (sorted(roles.reserved), sorted(roles.split)) == (reserved, split)
