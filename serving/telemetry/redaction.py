"""Removes from a message what its reader must not see."""

import re
from pathlib import Path

from npu.sources.local.paths import real_path

_HIDDEN = "<path>"
_MAX_MESSAGE_CHARACTERS = 400
# A user name and password, or a query with a key, which libraries also quote after a bare path.
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s=]*=\S*[^\s:,;'\")]")
_QUERY = re.compile(r"(://[^\s?]*)\?\S*[^\s:,;'\")]")
# Names in double quotes come from the model or the caller, and nodes' often start with a slash.
_PATH_START = r"(?<![^\s'(])"
_NAME_OR_PATH = re.compile(rf"""("(?:[^"\\]|\\.)*")|{_PATH_START}/[^\s:;,']+(?: \S*/[^\s:;,']*)*""")


def without_credentials(text: str) -> str:
    """Parsers, libraries and servers quote addresses, whose query may be a signature."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


def for_clients(text: str, repository_root: Path | None) -> str:
    """The repository's files are named from its root, and the server's other files not at all."""
    for root in (repository_root, real_path(repository_root)) if repository_root else ():
        pattern = rf"{_PATH_START}{re.escape(str(root))}(/|(?![\w.-]))"
        text = re.sub(pattern, lambda found: "" if found[1] else _HIDDEN, text)
    return _NAME_OR_PATH.sub(lambda found: found[1] or _HIDDEN, without_credentials(text))


def for_status(text: str) -> str:
    """One short line for a Kubernetes object. Libraries quote addresses and headers in errors."""
    text = re.sub(r"(?<=Bearer )[^\s'\"]+", "...", text)
    text = without_credentials(text)
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    if len(text) <= _MAX_MESSAGE_CHARACTERS:
        return text
    half = _MAX_MESSAGE_CHARACTERS // 2 - 3  # The reason comes last, after a long address.
    return f"{text[:half]} ... {text[-half:]}"
