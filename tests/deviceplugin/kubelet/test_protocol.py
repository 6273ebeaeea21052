import pytest
from google.protobuf import descriptor_pool

from deviceplugin.kubelet import protocol
from tests.deviceplugin.wire import field


def test_the_kubelets_names_stay_out_of_the_global_pool():
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("v1beta1.Empty")


def test_messages_have_the_kubelets_field_numbers():
    """The fake kubelet shares the plugin's descriptors, so it cannot notice a wrong number."""
    mount = {"container_path": "c", "host_path": "h", "read_only": True}
    wish = {"available_deviceIDs": ["a"], "must_include_deviceIDs": ["m"], "allocation_size": 5}
    messages = [
        protocol.DevicePluginOptions(get_preferred_allocation_available=True),
        protocol.PreferredAllocationRequest(container_requests=[wish]),
        protocol.PreferredAllocationResponse(container_responses=[{"deviceIDs": ["i"]}]),
        protocol.RegisterRequest(version="v", endpoint="e", resource_name="r"),
        protocol.ListAndWatchResponse(devices=[{"ID": "i", "health": "h"}]),
        protocol.AllocateRequest(container_requests=[{"devices_ids": ["i"]}]),
        protocol.AllocateResponse(container_responses=[{"envs": {"k": "v"}, "mounts": [mount]}]),
    ]
    environment = field(1, field(1, b"k"), field(2, b"v"))
    assert [message.SerializeToString() for message in messages] == [
        b"\x10\x01",
        field(1, field(1, b"a"), field(2, b"m"), b"\x18\x05"),
        field(1, field(1, b"i")),
        field(1, b"v") + field(2, b"e") + field(3, b"r"),
        field(1, field(1, b"i"), field(2, b"h")),
        field(1, field(1, b"i")),
        field(1, environment, field(2, field(1, b"c"), field(2, b"h"), b"\x18\x01")),
    ]
