"""The host's API to the card: devices, tensors in DDR, copies, streams, events and operators.

`streams` queues work and hands out `events`. `transfers` allocates and copies, and `operators` is
`ops`. Devices and tensors are the runtime's. docs/programming/host.md is the manual.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from npu.errors import DeviceError, DeviceMemoryError
from npu.host.events import Event, Launch
from npu.host.streams import Stream
from npu.host.transfers import copy, to_device, zeros
from npu.runtime.device.devices import Card, Device, cards, devices, get_device, set_device
from npu.runtime.eager.tensor import Tensor

if TYPE_CHECKING:
    from npu.host.operators import ops

__all__ = [
    "Card",
    "Device",
    "DeviceError",
    "DeviceMemoryError",
    "Event",
    "Launch",
    "Stream",
    "Tensor",
    "cards",
    "copy",
    "devices",
    "get_device",
    "ops",
    "set_device",
    "to_device",
    "zeros",
]


def __getattr__(name: str) -> object:
    if name == "ops":  # On demand: a program that runs only .stcm files starts sooner without onnx.
        return import_module("npu.host.operators").ops
    raise AttributeError(f"module 'npu.host' has no attribute {name!r}")
