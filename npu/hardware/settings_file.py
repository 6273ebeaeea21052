"""The text of a file that a person wrote, such as a card's description or a model's labels."""

import json
from pathlib import Path

from npu.errors import InputError, quoted
from npu.hardware.spec import KIB, format_size

MAX_FILE_BYTES = 64 * KIB
_MAX_SHOWN_CHARACTERS = 100


def read_settings(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """The text of a file that has a syntax, in which a no-break space is an ordinary one."""
    return with_plain_spaces(read_text(path, max_bytes))


def with_plain_spaces(text: str) -> str:
    """Settings that were copied from a web page have no-break spaces."""
    return text.replace("\xa0", " ")


def read_text(path: Path, max_bytes: int) -> str:
    """The text as it was written, whatever its byte-order mark and line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > max_bytes:
        raise InputError(f"{path} is over {format_size(max_bytes)}, too large for settings")
    try:
        # Windows PowerShell writes UTF-16, and this tells that from UTF-8 in any format.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8 text, at line {line}; save it as that") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def shown_line(text: str, number: int) -> str:
    """For a syntax error. Quoting brings out what the eye misses, such as a zero-width space."""
    line = "".join(text.split("\n")[number - 1 : number])
    return f"line {number} is {quoted(line[:_MAX_SHOWN_CHARACTERS])}"
