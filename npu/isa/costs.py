"""What one instruction costs on the card. The timing model and the scheduler both ask here."""

from enum import StrEnum


class Engine(StrEnum):
    MME = "mme"
    VME = "vme"
    MTE = "mte"
    DMA_IN = "dma_in"
    DMA_OUT = "dma_out"
