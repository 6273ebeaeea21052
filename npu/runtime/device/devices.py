"""The devices that a process may use, and each thread's choice among them."""

import os
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import groupby
from numbers import Integral

from npu.errors import DeviceError, InputError
from npu.hardware.access.holder import HeldCluster, held_clusters
from npu.runtime.device.clusters import first_working, visibility_settings


class Device:
    """An NPC cluster that this process holds: it has its own DDR and runs one program at a time."""

    def __init__(self, cluster: HeldCluster) -> None:
        if not isinstance(cluster, HeldCluster):
            raise InputError("devices come from devices() and get_device(id)")
        self._held = cluster

    @property
    def _cluster(self) -> HeldCluster:
        return self._held.current()

    @property
    def id(self) -> int:
        """As in `stc smi` and STC_SET_DEVICES: 4 x the card, plus the cluster's index on it."""
        return int(self._cluster.id)

    @property
    def card(self) -> int:
        return self._cluster.id.card

    @property
    def npcs(self) -> int:
        return self._cluster.spec.npcs_per_cluster

    @property
    def total_bytes(self) -> int:
        return self._cluster.spec.ddr_bytes

    @property
    def free_bytes(self) -> int:
        """The DDR that no process has reserved."""
        return self._cluster.free_bytes()

    @property
    def problem(self) -> str | None:
        """Why it is unhealthy, or None if it is healthy."""
        return self._cluster.health().problem

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self._cluster is other._cluster

    def __hash__(self) -> int:
        return self.id

    def __repr__(self) -> str:
        return f"Device(id={self.id}, card={self.card})"


@dataclass(frozen=True)
class Card:
    """A card. `devices` are those of its NPC clusters that this process holds."""

    index: int
    product: str
    devices: tuple[Device, ...]


_chosen: ContextVar[Device | None] = ContextVar("device", default=None)
_listed: dict[tuple[str | None, ...], list[Device]] = {}  # What each environment last showed.


def devices() -> list[Device]:
    """Every visible cluster, in order, dead ones included."""
    found = _listed[visibility_settings()] = list(map(Device, held_clusters(os.environ)))
    return list(found)


def _known_devices() -> list[Device]:
    """The cached list: reading the card state takes many times as long as making a tensor."""
    known = _listed.get(visibility_settings())
    return devices() if not known or any(each._held.is_stale() for each in known) else known


def cards() -> list[Card]:
    """The cards that `devices` are on."""
    found = [(card, tuple(held)) for card, held in groupby(devices(), lambda each: each.card)]
    return [Card(card, held[0]._cluster.spec.product, held) for card, held in found]


def get_device(device: Device | int | None = None) -> Device:
    """The device with this id. By default the thread's: the one it set, or the first healthy."""
    if device is None:
        device = _chosen.get()
    if isinstance(device, Device):
        return device
    if isinstance(device, bool) or not isinstance(device, Integral | None):
        raise InputError(f"a device is a Device or its id, not {type(device).__name__}")
    visible = _known_devices()
    if device is None:
        working = first_working([each._cluster for each in visible])
        return Device(working) if working else visible[0]
    if all(each.id != device for each in visible):
        visible = devices()  # It may have been added or repaired since.
    by_id = {each.id: each for each in visible}
    if int(device) not in by_id:
        choices = ",".join(map(str, by_id))
        raise DeviceError(f"this process has no device {device}; choose from {choices}")
    return by_id[int(device)]


def set_device(device: Device | int | None) -> None:
    """Choose where this thread, or asyncio task, puts new tensors. None restores the default."""
    _chosen.set(None if device is None else get_device(device))


def chosen_cluster() -> HeldCluster | None:
    return device._cluster if (device := _chosen.get()) else None
