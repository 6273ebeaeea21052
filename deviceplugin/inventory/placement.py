"""The preferred allocation: which of the free devices a container should get."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from deviceplugin.config import Placement


def prefer(
    placement: Placement,
    cards: Mapping[str, int],
    available: Collection[str],
    required: Collection[str],
    size: int,
) -> list[str]:
    """Choose `size` device ids, or as many as there are, beginning with the required ones.

    `cards` gives the card of each healthy device, in the order that breaks ties. Any other id is
    a last resort.
    """
    chosen = list(dict.fromkeys(required))
    candidates = set(available).difference(chosen)
    taken = Counter(cards[device] for device in chosen if device in cards)
    free: dict[int, list[str]] = defaultdict(list)
    for device, card in cards.items():
        if device in candidates:
            free[card].append(device)

    def cost(card: int) -> tuple[int, ...]:
        room = len(free[card])
        if placement is Placement.SPREAD:
            return taken[card], -room
        shortfall = max(0, size - len(chosen) - room)
        return not taken[card], shortfall, room

    while free and len(chosen) < size:
        card = min(free, key=cost)
        chosen.append(free[card].pop(0))
        taken[card] += 1
        if not free[card]:
            del free[card]
    return chosen + sorted(candidates.difference(cards))[: max(0, size - len(chosen))]
