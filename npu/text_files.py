"""Reads the files that people write: settings, tokens, labels and lists of nodes."""

import io
from pathlib import Path

from npu.errors import InputError, quoted

MAX_FILE_BYTES = 64 << 10
_MAX_SHOWN_CHARACTERS = 100


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """UTF-8, with or without a byte-order mark. Every kind of line end becomes a newline."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > max_bytes:
        raise InputError(f"{path} is over {max_bytes >> 10:,} KiB, too large for this kind of file")
    return decoded(data, str(path))


def decoded(data: bytes, path: str) -> str:
    """As `read_text`, for the contents of the file that errors call `path`."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8 text, at line {line}; save it as UTF-8") from None
    if "\0" in text:  # UTF-16 without a byte-order mark decodes, into nonsense.
        raise InputError(f"{path} is not UTF-8 text: it has NUL bytes; save it as UTF-8")
    return text


def shown_line(text: str, number: int) -> str:
    """Quote a line for a syntax error, with invisible characters such as U+00A0 escaped."""
    line = "".join(text.split("\n")[number - 1 : number])
    return f"line {number} is {quoted(line[:_MAX_SHOWN_CHARACTERS])}"
