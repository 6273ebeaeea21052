"""Runs the code on a page of docs/, so that the page stays true."""

import re
from textwrap import dedent

from tests.support.paths import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted(DOCS.rglob("*.md"))]


def code_blocks(page, language="python"):
    """The page's blocks in that language, each as its first line's number and its text."""
    text = (DOCS / page).read_text()
    fenced = re.finditer(rf"^ *```{language}\n(.*?)^ *```$", text, re.MULTILINE | re.DOTALL)
    return [(text.count("\n", 0, block.start(1)) + 1, dedent(block[1])) for block in fenced]


def run_manual(page, **names):
    """Run the page's Python blocks as one script that starts with `names`, and give its names.

    Tracebacks and `inspect` show the page's own lines. The caller picks the working directory.
    """
    blocks = code_blocks(page)
    assert blocks, f"{page} has no Python"
    names = {"__name__": "__main__", **names}
    for line, code in blocks:
        exec(compile("\n" * (line - 1) + code, str(DOCS / page), "exec"), names)
    return names
