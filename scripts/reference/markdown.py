"""The Markdown that the generated pages share."""

from collections.abc import Iterable, Sequence


def document(title: str, *blocks: str) -> str:
    """Empty blocks are left out."""
    notice = "<!-- Generated from the code by `make docs`. Do not edit. -->"
    return "\n\n".join(filter(None, [f"# {title}", notice, *blocks])) + "\n"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Empty if there are no rows."""
    body = [_row(cells) for cells in rows]
    return "\n".join([_row(header), "|" + "---|" * len(header), *body]) if body else ""


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(" ".join(x.split()).replace("|", r"\|") for x in cells) + " |"
