"""The one description of the card that everything else reads.

Figures are the vendor's own, but for those that docs/models/estimates.md gives as fitted or
assumed.
"""

from dataclasses import dataclass

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB


@dataclass(frozen=True)
class CardSpec:
    """A kind of card. DDR and LLB are per NPC cluster; L1, IM and the engines are per NPC."""

    product: str = "STCP920"
    clusters: int = 4
    npcs_per_cluster: int = 8
    frequency_mhz: int = 1000
    ddr_bytes: int = 4 * GIB
    llb_bytes: int = 8 * MIB
    l1_data_bytes: int = 1 * MIB
    l1_weight_bytes: int = 256 * KIB
    im_bytes: int = 256 * KIB
    mme_macs_per_cycle: int = 64 * 32
    mte_bytes_per_cycle: int = 64
    idle_power_w: int = 30
    max_power_w: int = 160
    idle_temperature_c: int = 30
    shutdown_temperature_c: int = 90
    ddr_gb_per_s: float = 108.0  # Of the whole card. DDR has a clock of its own.
    llb_bytes_per_cycle: int = 256
    l1_bytes_per_cycle: int = 512
    vme_lanes: int = 64
    vme_special_lanes: int = 16
    mme_setup_cycles: int = 26
    vme_setup_cycles: int = 10
    mte_setup_cycles: int = 67
    dma_setup_cycles: int = 67
    barrier_cycles: int = 134
    peer_bytes_per_cycle: int = 64  # Between two clusters of the card.
    pcie_gb_per_s: float = 31.5  # Each way.
    pcie_setup_cycles: int = 1000

    @property
    def l1_bytes(self) -> int:
        """All of one L1: the data buffer, then the weight buffer."""
        return self.l1_data_bytes + self.l1_weight_bytes

    @property
    def ddr_bytes_per_cycle(self) -> float:
        """The DDR bandwidth of one NPC cluster."""
        return self.ddr_gb_per_s * 1000 / self.frequency_mhz / self.clusters


STCP920 = CardSpec()


def format_size(size_bytes: int) -> str:
    """1536 -> '1.5 KiB'."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size_bytes >= unit:
            return f"{round(size_bytes / unit, 2):g} {name}"
    return f"{size_bytes} B"
