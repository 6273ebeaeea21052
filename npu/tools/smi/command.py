"""The flags of `stc smi`, and the choice of a view."""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from npu.errors import InputError
from npu.hardware.access.visibility import visible_clusters
from npu.hardware.faults.injection import reset_card
from npu.hardware.ids import ClusterId
from npu.hardware.telemetry import CardReading, read_cards
from npu.tools.smi.csv_query import FIELDS, csv_view
from npu.tools.smi.details import as_json, as_text

_REFRESH_S = 1.0


def smi(
    card: Annotated[
        int | None, typer.Option("-i", "--id", metavar="CARD", help="Only this card.")
    ] = None,
    listing: Annotated[bool, typer.Option("-l", "--list", help="A line for each card.")] = False,
    query: Annotated[
        bool, typer.Option("-q", "--query", help="Every reading, with counters and faults.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", help="The same, as one line of JSON.")] = False,
    fields: Annotated[
        str | None,
        typer.Option("--query-npu", metavar="FIELD,...", help=f"Any of: {', '.join(FIELDS)}."),
    ] = None,
    csv_format: Annotated[
        str | None,
        typer.Option("--format", metavar="csv,...", help="csv, then noheader or nounits, or both."),
    ] = None,
    live: Annotated[
        bool, typer.Option("--live", help="Read again every second, until Ctrl-C.")
    ] = False,
    reset: Annotated[
        bool, typer.Option("-r", "--reset", help="End the faults of the card that -i names.")
    ] = False,
) -> None:
    """Show the cards' health, memory and utilisation, and the processes that hold them.

    Utilisation is measured in host time. Cycles, power and temperature are modelled.
    """
    if listing + query + json + reset + (fields is not None) > 1 or (reset and live):
        raise InputError(
            "choose one of -l, -q, --json, --query-npu and -r; --live goes with any but -r"
        )
    if csv_format is not None and fields is None:
        raise InputError("--format needs --query-npu, such as --query-npu=index,name")
    if reset:
        if card is None:
            raise InputError("-r needs the card to reset, such as `stc smi -r -i 0`")
        state_dir, _ = _select(os.environ, card)
        reset_card(state_dir, card)
        print(f"card {card} is reset")
        return
    view: Callable[[Sequence[CardReading]], str]
    heading, view = "", as_json if json else as_text if query else _listing if listing else _tables
    if fields is not None:
        heading, view = csv_view(fields, csv_format or "csv")

    def frame() -> str:
        return view(_read(os.environ, card))

    if live:
        with suppress(KeyboardInterrupt):
            _watch(heading, frame)
    else:
        print(heading + frame())


def summary(environ: Mapping[str, str]) -> str:
    """The tables as plain text, with no final newline. Reading them holds no cluster."""
    return _tables(_read(environ, card=None))


def _tables(cards: Sequence[CardReading]) -> str:
    from npu.tools.smi.tables import tables  # `stc --help` need not wait for rich.

    return tables(cards)


def _listing(cards: Sequence[CardReading]) -> str:
    return "\n".join(
        f"NPU {card.index}: {card.product or 'N/A'} (serial {card.serial}, bus {card.bus_id})"
        for card in cards
    )


def _read(environ: Mapping[str, str], card: int | None) -> list[CardReading]:
    return read_cards(*_select(environ, card), time.time_ns())


def _select(environ: Mapping[str, str], card: int | None) -> tuple[Path, list[ClusterId]]:
    state_dir, visible = visible_clusters(environ)
    selected = [each for each in visible if card in (None, each.card)]
    if not selected:
        choices = ", ".join(map(str, sorted({each.card for each in visible})))
        raise InputError(f"-i: there is no card {card} here; choose from {choices}")
    return state_dir, selected


def _watch(heading: str, frame: Callable[[], str]) -> None:
    """Redraw a terminal. Append to anything else, with the heading only once."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(force_terminal=sys.stdout.isatty())
    if console.is_interactive:
        with Live(console=console, auto_refresh=False) as screen:
            while True:
                screen.update(Text(heading + frame()), refresh=True)
                time.sleep(_REFRESH_S)
    while True:
        print(heading + frame(), flush=True)
        heading = ""
        time.sleep(_REFRESH_S)
