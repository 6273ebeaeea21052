"""What a copy costs between the host and a cluster's DDR, or between two clusters'.

Costs are in cycles, for a copy that has its links to itself.
docs/models/estimates.md gives their sources.
"""

from npu.hardware.spec import CardSpec
from npu.isa.costs import dma_cycles

PCIE_EFFICIENCY = 0.8


def host_copy_cycles(size_bytes: int, spec: CardSpec) -> float:
    """In either direction."""
    return spec.pcie_setup_cycles + size_bytes / _pcie_bytes_per_cycle(spec)


def local_copy_cycles(size_bytes: int, spec: CardSpec) -> float:
    """Within one cluster, whose DDR has to give every byte and take it back."""
    return dma_cycles(2 * size_bytes, spec)


def peer_copy_cycles(size_bytes: int, source: CardSpec, target: CardSpec, same_card: bool) -> float:
    """On the source's clock. The bytes move at the rate of the slowest part of their way."""
    if same_card:
        rate = min(source.peer_bytes_per_cycle, source.ddr_bytes_per_cycle)
        return 2 * source.dma_setup_cycles + size_bytes / rate
    target_cycles = host_copy_cycles(size_bytes, target) - target.pcie_setup_cycles
    clock_ratio = source.frequency_mhz / target.frequency_mhz
    moving = max(size_bytes / _pcie_bytes_per_cycle(source), target_cycles * clock_ratio)
    return source.pcie_setup_cycles + target.pcie_setup_cycles * clock_ratio + moving


def _pcie_bytes_per_cycle(spec: CardSpec) -> float:
    """Between PCIe and one cluster's DDR."""
    link = PCIE_EFFICIENCY * spec.pcie_gb_per_s * 1000 / spec.frequency_mhz
    return min(link, spec.ddr_bytes_per_cycle)
