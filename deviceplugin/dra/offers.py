"""Which devices the scheduler is offered, given the cards' health and what the cluster supports."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from deviceplugin.config import DraSettings
from deviceplugin.inventory.card import Outage
from deviceplugin.inventory.device_ids import npc_clusters_of
from deviceplugin.inventory.devices import Device
from npu.hardware.ids import ClusterId


@dataclass(frozen=True)
class Offer:
    """A `reserved` device is only for the daemon. A `faulty` one must not be allocated.

    `dead_since_s` is the Unix time since which it has failed its holder too.
    """

    device: Device
    reserved: bool = False
    faulty: bool = False
    dead_since_s: float | None = None


@dataclass(frozen=True)
class Roles:
    """The cards that are kept for the daemon, and those that are split where that is a choice."""

    reserved: frozenset[int]
    split: frozenset[int]


def assign_roles(
    cards: Sequence[int], settings: DraSettings, last_reserved: Sequence[int]
) -> Roles:
    """The last cards are reserved, and those before them are split.

    The reservation follows the daemon, which moves to another card if its own has failed.
    """
    backwards = list(reversed(cards))
    candidates = dict.fromkeys([*(card for card in last_reserved if card in cards), *backwards])
    others = backwards[settings.reserved_cards :]
    split_count = len(others) // 2 if settings.split_cards is None else settings.split_cards
    reserved = frozenset(list(candidates)[: settings.reserved_cards])
    return Roles(reserved, frozenset(others[:split_count]) - reserved)


def is_whole_card(device: Device) -> bool:
    return len(device.npc_clusters) > 1


def all_offers(
    devices: Sequence[Device], outages: Mapping[ClusterId, Outage], roles: Roles
) -> list[Offer]:
    """Every card and every NPC cluster."""
    working = {device.card for device in devices if not device.problem}
    offers = []
    for device in devices:
        deaths_s = [outages[each].since_ns / 1e9 for each in device.npc_clusters if each in outages]
        reserved = device.card in roles.reserved
        if reserved and is_whole_card(device):  # The daemon serves while any NPC cluster is left.
            faulty = device.card not in working
            since_s = max(deaths_s) if len(deaths_s) == len(device.npc_clusters) else None
        else:
            faulty, since_s = bool(device.problem), min(deaths_s, default=None)
        offers.append(Offer(device, reserved, faulty, since_s))
    return offers


def publishable(
    offers: Iterable[Offer], roles: Roles, held: Collection[str], *, partitions: bool, taints: bool
) -> list[Offer]:
    """Those of the offers from which the scheduler can choose no overlapping or faulty devices."""
    offers = list(offers)
    if not partitions:
        # A card keeps the form in which it is held, whatever its role has become since.
        split = {each.device.card: each.device.card in roles.split for each in offers}
        split |= {o.device.card: not is_whole_card(o.device) for o in offers if o.device.id in held}
        offers = [each for each in offers if is_whole_card(each.device) != split[each.device.card]]
    if not taints:
        offers = [each for each in offers if not each.faulty]
    # The scheduler does not count what a device consumes once it is withdrawn.
    withdrawn = set(held).difference(each.device.id for each in offers)
    taken = {each for device_id in withdrawn for each in npc_clusters_of(device_id) or ()}
    return [each for each in offers if taken.isdisjoint(each.device.npc_clusters)]
