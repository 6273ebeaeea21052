"""`stc smi`: the visible cards, how well, busy and full they are, and who holds them."""

from npu.tools.smi.command import smi, summary

__all__ = ["smi", "summary"]
