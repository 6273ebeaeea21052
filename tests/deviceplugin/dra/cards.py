"""What the inventory gives for cards with `mode: dra`, with no files behind it."""

from deviceplugin.inventory.card import Outage
from deviceplugin.inventory.device_ids import npc_clusters_of
from deviceplugin.inventory.devices import Device
from deviceplugin.resources import Mode
from npu.hardware.ids import ClusterId


def parts(card):
    return [f"cluster-{4 * card + index}" for index in range(4)]


PARTS_0, PARTS_1 = parts(0), parts(1)
CARD_0 = ["card-0", *PARTS_0]


def snapshot(cards, deaths_s):
    """The devices and the outages, given when each dead NPC cluster died."""
    outages = {
        ClusterId.from_number(number): Outage("it broke", since_s * 10**9)
        for number, since_s in deaths_s.items()
    }
    devices = []
    for card in range(cards):
        for name in (f"card-{card}", *parts(card)):
            npc_clusters = npc_clusters_of(name)
            problem = "it broke" if outages.keys() & npc_clusters else None
            devices.append(Device(name, Mode.DRA, npc_clusters, problem))
    return devices, outages
