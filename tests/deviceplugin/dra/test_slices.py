"""The slices of Kubernetes 1.35 and later. test_publishing.py has 1.34's real API server."""

import asyncio

import pytest

from daemonkit.k8s import ApiError
from deviceplugin.dra.offers import Offer
from deviceplugin.dra.slices import Counters, Features, Pool, slice_contents, supported_features
from deviceplugin.resources import MAX_CARDS
from tests.deviceplugin.dra.cards import snapshot


class LaterApiServer:
    """Like the real one, it drops the fields of a closed gate before it validates."""

    def __init__(self, *dropped):
        self._dropped = dropped

    async def create(self, path, manifest, *, dry_run):
        assert dry_run
        spec = manifest["spec"]
        for holder in (spec, *spec["devices"]):
            for field in self._dropped:
                holder.pop(field, None)
        if "sharedCounters" in spec:
            raise ApiError("a slice has counters or devices", 422)
        return manifest


@pytest.mark.parametrize(
    ("dropped", "features"),
    [
        ([], Features(Counters.SEPARATE, taints=True)),
        (["taints"], Features(Counters.SEPARATE, taints=False)),
        (["sharedCounters", "consumesCounters"], Features(Counters.UNSUPPORTED, taints=True)),
    ],
)
def test_dry_runs_find_what_the_server_keeps(dropped, features):
    found = supported_features(LaterApiServer(*dropped), Pool("npu.stream.com", "node", "uid"))
    assert asyncio.run(found) == features


def test_the_largest_node_keeps_within_the_limits_of_separate_slices():
    devices, _ = snapshot(MAX_CARDS, {})
    contents = slice_contents(map(Offer, devices), {}, Counters.SEPARATE)
    for content in contents:
        ((field, items),) = content.items()
        assert len(items) <= {"sharedCounters": 8, "devices": 64}[field]
    sets = {s["name"]: s["counters"] for each in contents for s in each.get("sharedCounters", ())}
    published = [device for each in contents for device in each.get("devices", ())]
    assert [device["name"] for device in published] == [device.id for device in devices]
    consumers = {(name, counter): [] for name, counters in sets.items() for counter in counters}
    for device in published:
        (consumed,) = device["consumesCounters"]
        for counter, amount in consumed["counters"].items():
            assert amount == sets[consumed["counterSet"]][counter]
            consumers[consumed["counterSet"], counter].append(device["name"])
    expected = [[f"card-{number // 4}", f"cluster-{number}"] for number in range(4 * MAX_CARDS)]
    assert sorted(consumers.values()) == sorted(expected)


def test_every_device_has_the_same_attributes():
    devices, _ = snapshot(1, {})
    (content,) = slice_contents(map(Offer, devices), {}, Counters.WITH_DEVICES)
    kinds = [
        {name: list(value) for name, value in d["attributes"].items()} for d in content["devices"]
    ]
    assert kinds == [kinds[0]] * 5
    memory = [device["capacity"]["memory"]["value"] for device in content["devices"]]
    assert memory == ["16Gi", *["4Gi"] * 4]
