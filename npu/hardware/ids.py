"""The one id of an NPC cluster, for the runtime, the plugin and the metrics alike."""

from dataclasses import dataclass

CLUSTERS_PER_CARD = 4


@dataclass(frozen=True, order=True)
class ClusterId:
    """An NPC cluster of a node: its card, and its index on that card."""

    card: int
    index: int

    @classmethod
    def from_number(cls, number: int) -> "ClusterId":
        return cls(*divmod(number, CLUSTERS_PER_CARD))

    def __int__(self) -> int:
        return CLUSTERS_PER_CARD * self.card + self.index

    def __str__(self) -> str:
        return f"cluster {int(self)} of card {self.card}"
