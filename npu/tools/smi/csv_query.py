"""`--query-npu` and `--format`: a row of chosen fields for each card, under the vendor's names."""

import csv
import io
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from npu.errors import InputError, quoted
from npu.hardware.spec import MIB
from npu.hardware.telemetry import CardReading
from npu.tools.smi.cells import UNKNOWN


@dataclass(frozen=True)
class _Field:
    """Text, or a number that is shown times `scale` in `unit`. `source` goes in the header."""

    value: Callable[[CardReading], str | float | None]
    unit: str = ""
    scale: float = 1
    source: str = ""


FIELDS = {
    "index": _Field(lambda card: str(card.index)),
    "name": _Field(lambda card: card.product),
    "serial": _Field(lambda card: card.serial),
    "power.draw": _Field(lambda card: card.modelled_power_w, "W", source="modelled "),
    "temperature.npu": _Field(lambda card: card.modelled_temperature_c, "C", source="modelled "),
    "utilization.npu": _Field(lambda card: card.host_utilisation, "%", 100, source="host "),
    "memory.total": _Field(lambda card: card.memory_capacity_bytes, "MiB", 1 / MIB),
    "memory.used": _Field(lambda card: card.memory_used_bytes, "MiB", 1 / MIB),
}


def csv_view(fields: str, csv_format: str) -> tuple[str, Callable[[Sequence[CardReading]], str]]:
    """The heading, which is a whole line or nothing, and a function that formats the rows."""
    options = _choices("--format", csv_format, ("csv", "noheader", "nounits"))
    names = _choices("--query-npu", fields, FIELDS)

    def cell(field: _Field, card: CardReading) -> str:
        value = field.value(card)
        if value is None:
            return UNKNOWN
        if isinstance(value, str):
            return value
        number = f"{value * field.scale:.0f}"
        return number if "nounits" in options else f"{number} {field.unit}"

    def rows(cards: Sequence[CardReading]) -> str:
        return _csv([cell(FIELDS[x], card) for x in names] for card in cards).removesuffix("\n")

    return "" if "noheader" in options else _csv([map(_header, names)]), rows


def _choices(flag: str, given: str, known: Collection[str]) -> list[str]:
    words = [word.strip() for word in given.split(",")]
    for word in words:
        if word not in known:
            raise InputError(f"{flag}: {quoted(word)} is unknown; choose from {', '.join(known)}")
    return words


def _header(name: str) -> str:
    field = FIELDS[name]
    return f"{name} [{field.source}{field.unit}]" if field.unit else name


def _csv(rows: Iterable[Iterable[str]]) -> str:
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(rows)
    return output.getvalue()
