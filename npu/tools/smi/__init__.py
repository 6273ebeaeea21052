"""`stc smi`: the visible cards' health, utilisation and memory, and the processes that hold them.

`command` chooses a view, among `tables`, `details` and `csv_query`, which share `cells`.
"""

from npu.tools.smi.command import smi, summary

__all__ = ["smi", "summary"]
