"""The names that Kubernetes knows the cards by: extended resources, node labels, the DRA driver."""

import re
from collections.abc import Collection
from enum import StrEnum, auto

from npu.errors import quoted
from npu.hardware.access.visibility import RESOURCE_NAME
from npu.hardware.spec import MIB, STCP920

DEFAULT_PREFIX = RESOURCE_NAME.partition("/")[0]
MAX_CARDS = 64

_DNS_PART = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_MAX_DNS_NAME = 253
_MAX_DRIVER_NAME = 63
_QUOTA_PREFIX = "requests."  # A resource's name must still be valid with this before it.


class Mode(StrEnum):
    """How a card is advertised. It has one mode, as the kubelet counts each resource separately."""

    WHOLE = auto()
    CLUSTER = auto()
    SHARED = auto()
    DRA = auto()  # Published in ResourceSlices, and not by the device plugin.

    def resource(self, prefix: str) -> str:
        """The name under which the kubelet reports the devices."""
        return driver_name(prefix) if self is Mode.DRA else self._name(prefix)

    def label(self, prefix: str) -> str:
        """The label of the nodes that have a card in this mode."""
        return f"{self._name(prefix)}.offered"

    def _name(self, prefix: str) -> str:
        return f"{prefix}/npu" if self is Mode.WHOLE else f"{prefix}/npu-{self}"


def driver_name(prefix: str) -> str:
    """The DRA driver's name, in slices, claims and the kubelet's pod-resources API."""
    return f"npu.{prefix}"


def resource_names(prefix: str) -> frozenset[str]:
    """Every name under which the kubelet may report a device of ours."""
    return frozenset(mode.resource(prefix) for mode in Mode)


def prefix_of(resource: str) -> str:
    """The prefix of one of `resource_names`."""
    return resource.partition("/")[0] if "/" in resource else resource.removeprefix("npu.")


def node_labels(prefix: str, cards: int, offered: Collection[Mode]) -> dict[str, str | None]:
    """All of the plugin's labels. None marks one that the node must not have."""
    return {
        f"{prefix}/npu.product": STCP920.product,
        f"{prefix}/npu.count": str(cards),
        f"{prefix}/npu.memory-mib": str(STCP920.clusters * STCP920.ddr_bytes // MIB),
        **{mode.label(prefix): "true" if mode in offered else None for mode in Mode},
    }


def label_names(prefix: str) -> list[str]:
    return list(node_labels(prefix, 0, ()))


def check_dns_name(name: str, max_length: int = _MAX_DNS_NAME) -> str:
    """Raises ValueError, for the caller to say which setting it was."""
    if len(name) > max_length or not re.fullmatch(rf"{_DNS_PART}(\.{_DNS_PART})*", name):
        raise ValueError(
            f"expected a lower-case DNS name of at most {max_length} characters, got {quoted(name)}"
        )
    return name


def check_prefix(prefix: str, *, for_dra: bool = False) -> str:
    """Raises ValueError for a prefix that the kubelet would refuse."""
    check_dns_name(prefix, _MAX_DNS_NAME - len(_QUOTA_PREFIX))
    if for_dra:
        check_dns_name(prefix, _MAX_DRIVER_NAME - len(driver_name("")))
    if prefix.endswith("kubernetes.io") or prefix.startswith(_QUOTA_PREFIX):
        raise ValueError(f"Kubernetes reserves {quoted(prefix)}; use a domain of your own")
    return prefix
