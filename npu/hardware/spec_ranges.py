"""The valid range of each field of a `CardSpec`, in a user's file or in the card state."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import NamedTuple

from npu.errors import quoted
from npu.hardware.ids import CLUSTERS_PER_CARD
from npu.hardware.spec import GIB, KIB, MIB

_MAX_PRODUCT_CHARACTERS = 255  # A file's name may stand for it.


class _Range(NamedTuple):
    """With a `step` of None, fractions are allowed."""

    low: float
    high: float
    step: int | None = 1


_RATE, _DELAY = _Range(1, 2**20), _Range(0, 10**6)
# Wide enough for any chip that could be built. The smallest memories are what the tiler needs.
RANGES = {
    "clusters": _Range(1, 1024),
    "npcs_per_cluster": _Range(1, 64),
    "frequency_mhz": _Range(1, 100_000),
    "ddr_bytes": _Range(MIB, 1024 * GIB, KIB),
    "llb_bytes": _Range(256 * KIB, 4 * GIB, KIB),
    "l1_data_bytes": _Range(8 * KIB, GIB, KIB),
    "l1_weight_bytes": _Range(4 * KIB, GIB, KIB),
    "im_bytes": _Range(2 * KIB, GIB, KIB),
    "ddr_gb_per_s": _Range(0.1, 100_000, None),
    "llb_bytes_per_cycle": _RATE,
    "l1_bytes_per_cycle": _RATE,
    "mte_bytes_per_cycle": _RATE,
    "mme_macs_per_cycle": _Range(32, 2**20, 32),
    "vme_lanes": _RATE,
    "vme_special_lanes": _RATE,
    "mme_setup_cycles": _DELAY,
    "vme_setup_cycles": _DELAY,
    "mte_setup_cycles": _DELAY,
    "dma_setup_cycles": _DELAY,
    "barrier_cycles": _DELAY,
    "peer_bytes_per_cycle": _RATE,
    "pcie_gb_per_s": _Range(0.1, 100_000, None),
    "pcie_setup_cycles": _DELAY,
    "idle_power_w": _Range(1, 10_000),
    "max_power_w": _Range(1, 10_000),
    "idle_temperature_c": _Range(1, 200),
    "shutdown_temperature_c": _Range(1, 200),
}
# A card on a node has ids for only four clusters, and may have too little DDR for any model.
NODE_RANGES = RANGES | {
    "clusters": _Range(1, CLUSTERS_PER_CARD),
    "ddr_bytes": _Range(1, RANGES["ddr_bytes"].high),
}


def field_problem(key: str, value: object, ranges: Mapping[str, _Range] = RANGES) -> str | None:
    if key == "product":
        if isinstance(value, str) and len(value) <= _MAX_PRODUCT_CHARACTERS:
            return None
        return f'"product" must be text of at most {_MAX_PRODUCT_CHARACTERS} characters'
    if key not in ranges:
        known = ["product", *ranges]
        close = get_close_matches(key, known, n=1)
        advice = f'did you mean "{close[0]}"?' if close else f"the keys are {', '.join(known)}"
        return f"unknown key {quoted(key)}; {advice}"
    low, high, step = ranges[key]
    kinds = (int,) if step else (int, float)
    is_number = isinstance(value, kinds) and not isinstance(value, bool)
    if is_number and low <= value <= high and not (step and value % step):  # type: ignore[operator]
        return None
    kind = {None: "a number", 1: "a whole number"}.get(step, f"a multiple of {step}")
    shown = f"the text {quoted(value)}" if isinstance(value, str) else value
    return f'"{key}" must be {kind} from {low} to {high}, not {shown}'
