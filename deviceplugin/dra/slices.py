"""Offers as ResourceSlices, in the form that the API server supports."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from http import HTTPStatus

from daemonkit.k8s import Api, ApiError, Json
from deviceplugin.dra.allocations import RESOURCE_API
from deviceplugin.dra.offers import Offer, is_whole_card
from deviceplugin.inventory.device_ids import id_of_card
from deviceplugin.inventory.devices import Device
from deviceplugin.resources import Mode
from npu.hardware.ids import ClusterId
from npu.hardware.spec import GIB, STCP920
from npu.hardware.state.node import card_clusters

SLICES_PATH = f"{RESOURCE_API}/resourceslices"

# A slice holds 32 counters in Kubernetes 1.34. Later it holds 8 counter sets, or 64 devices.
_CARDS_PER_SLICE = 8
_DEVICE_FIELDS = ("name", "attributes", "capacity", "consumesCounters", "taints")


class Counters(StrEnum):
    """Where the counters go by which the scheduler knows that a card and its parts overlap."""

    UNSUPPORTED = "not partitionable"
    WITH_DEVICES = "partitionable, with counters in the devices' slices"  # Kubernetes 1.34
    SEPARATE = "partitionable, with counters in slices of their own"


@dataclass(frozen=True)
class Features:
    counters: Counters
    taints: bool


@dataclass(frozen=True)
class Pool:
    """A node's devices. Its slices go when its Node does."""

    driver: str
    node: str
    node_uid: str

    def manifest(self, content: Json, generation: int, slice_count: int) -> Json:
        owner = {"apiVersion": "v1", "kind": "Node", "name": self.node, "uid": self.node_uid}
        pool = {"name": self.node, "generation": generation, "resourceSliceCount": slice_count}
        return {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {
                # A name that is known in advance could be taken first by another node.
                "generateName": f"{self.node.partition('.')[0]}-{self.driver}-",
                "ownerReferences": [owner | {"controller": True}],
            },
            "spec": {"driver": self.driver, "nodeName": self.node, "pool": pool, **content},
        }


def slice_contents(
    offers: Iterable[Offer], taints: Mapping[str, Sequence[Json]], counters: Counters
) -> list[Json]:
    """The devices and counters of each slice, given the taints by device id.

    A card is never spread over slices, so no mix of old and new slices has it in two forms.
    """
    groups = defaultdict(list)
    for offer in offers:
        groups[offer.device.card // _CARDS_PER_SLICE].append(offer)
    contents: list[Json] = []
    for group in groups.values():
        devices = [_device(each, taints.get(each.device.id, ()), counters) for each in group]
        counter_sets = [
            {"name": id_of_card(card), "counters": _counters(card_clusters(card))}
            for card in sorted({each.device.card for each in group})
        ]
        match counters:
            case Counters.UNSUPPORTED:
                contents += [{"devices": devices}]
            case Counters.WITH_DEVICES:
                contents += [{"sharedCounters": counter_sets, "devices": devices}]
            case Counters.SEPARATE:
                contents += [{"sharedCounters": counter_sets}, {"devices": devices}]
    return contents


def content_of(manifest: Json) -> Json:
    """What `slice_contents` gave for a stored slice, without any field that the server added."""
    spec = manifest["spec"]
    devices = [
        {field: device[field] for field in _DEVICE_FIELDS if device.get(field)}
        for device in spec.get("devices") or ()
    ]
    for device in devices:
        if "taints" in device:
            device["taints"] = list(map(_without_default_time, device["taints"]))
    content = {"sharedCounters": spec.get("sharedCounters"), "devices": devices}
    return {field: value for field, value in content.items() if value}


def taints_of(offer: Offer, driver: str, evict_at_s: float | None) -> list[Json]:
    """`evict_at_s` is the Unix time at which its holder's eviction fell due, if it has."""
    key = f"{driver}/unhealthy"
    taints = [{"key": key, "effect": "NoSchedule"}] if offer.faulty else []
    if evict_at_s is not None:  # A toleration's seconds count from this time.
        added = f"{datetime.fromtimestamp(evict_at_s, UTC):%Y-%m-%dT%H:%M:%SZ}"
        taints.append({"key": key, "effect": "NoExecute", "timeAdded": added})
    return taints


async def supported_features(api: Api, pool: Pool) -> Features:
    """Found by dry runs, since a server silently drops the fields of a feature that is off."""
    card = Device(id_of_card(0), Mode.DRA, tuple(card_clusters(0)))
    offer = Offer(card, faulty=True)
    taints = {card.id: taints_of(offer, pool.driver, None)}

    async def try_form(counters: Counters) -> Features:
        manifest = pool.manifest(slice_contents([offer], taints, counters)[-1], 1, 1)
        (kept,) = content_of(await api.create(SLICES_PATH, manifest, dry_run=True))["devices"]
        return Features(
            counters if "consumesCounters" in kept else Counters.UNSUPPORTED, "taints" in kept
        )

    try:
        return await try_form(Counters.WITH_DEVICES)
    except ApiError as error:
        if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
            raise
        return await try_form(Counters.SEPARATE)


def _device(offer: Offer, taints: Sequence[Json], counters: Counters) -> Json:
    """Every device has every attribute: a selector that reads a missing one is an error."""
    device = offer.device
    size = len(device.npc_clusters)
    entry: Json = {
        "name": device.id,
        "attributes": {
            "type": {"string": "card" if is_whole_card(device) else "npc-cluster"},
            "product": {"string": STCP920.product},
            "card": {"int": device.card},
            "firstNpcCluster": {"int": int(device.npc_clusters[0])},
            "npcClusters": {"int": size},
            "npcs": {"int": size * STCP920.npcs_per_cluster},
            "reserved": {"bool": offer.reserved},
        },
        "capacity": {"memory": {"value": f"{size * STCP920.ddr_bytes // GIB}Gi"}},
    }
    if counters is not Counters.UNSUPPORTED:
        consumed = _counters(device.npc_clusters)
        entry["consumesCounters"] = [{"counterSet": id_of_card(device.card), "counters": consumed}]
    if taints:
        entry["taints"] = list(taints)
    return entry


def _without_default_time(taint: Json) -> Json:
    if taint["effect"] == "NoExecute":
        return taint
    return {field: value for field, value in taint.items() if field != "timeAdded"}


def _counters(npc_clusters: Iterable[ClusterId]) -> Json:
    return {f"npc-cluster-{each.index}": {"value": "1"} for each in npc_clusters}
