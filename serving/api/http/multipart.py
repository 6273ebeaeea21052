"""Reads a multipart/form-data body (RFC 7578) that has been received whole. It copies no part."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from npu.errors import InputError, quoted
from serving.api.converter import steps
from serving.core.tensors import Buffer

MAX_PARTS = 64
MAX_PART_HEADER_BYTES = 4096
MAX_FIELD_BYTES = 64 * 1024

_FORM = "multipart/form-data"
_MAX_BOUNDARY = 256  # RFC 2046 allows 70, which some clients exceed.
_SLICE_BYTES = 256 * 1024
_PARAMETER = re.compile(r';\s*+([^\s;="]++)\s*+=\s*+(?:"((?:[^"\\]|\\.)*+)"|([^\s;]*+))')
_DELIMITER_END = rb"(?:(--)|[ \t]{0,64}\r\n)"
_PLAIN_ENCODINGS = ("binary", "8bit", "7bit")


class Part(NamedTuple):
    """`data` is a view of the body. A part is a file if it has a file name."""

    name: str
    data: memoryview
    is_file: bool

    def text(self) -> str:
        if len(self.data) > MAX_FIELD_BYTES:
            raise InputError(
                f"{quoted(self.name)}: expected at most {MAX_FIELD_BYTES} bytes, "
                f"got {len(self.data)}"
            )
        try:
            return str(self.data, "utf-8-sig")
        except UnicodeError:
            raise InputError(f"{quoted(self.name)}: expected text in UTF-8") from None


def read_form(content_type: str | None, body: Buffer) -> list[Part]:
    """A long body is read in `steps`."""
    kind, parameters = _header_value(content_type or "")
    if kind != _FORM:
        raise InputError(f"expected a body of the type {_FORM}, got {quoted(kind or 'none')}")
    boundary = parameters.get("boundary", "")
    if not (0 < len(boundary) <= _MAX_BOUNDARY and boundary.isascii() and boundary.isprintable()):
        raise InputError("the Content-Type has no valid boundary; let the client write that header")
    view, start = memoryview(body), None
    parts: list[Part] = []
    for delimiter in _delimiters(view, boundary.encode()):
        if start is not None:
            if len(parts) == MAX_PARTS:
                raise InputError(f"expected a form of at most {MAX_PARTS} fields, got more")
            parts.append(_part(view[start : delimiter.start()]))
        if delimiter[1]:
            return parts
        start = delimiter.end()
    raise InputError("the form is truncated: it has no closing boundary")


def _delimiters(body: memoryview, boundary: bytes) -> Iterator[re.Match[bytes]]:
    """Each search covers one slice, since it holds the GIL."""
    pattern, position = b"--" + re.escape(boundary) + _DELIMITER_END, 0
    if first := re.match(pattern, body):
        position = first.end()
        yield first
    later, overlap = re.compile(rb"\r\n" + pattern), 2 * _MAX_BOUNDARY
    for end in steps(range(_SLICE_BYTES, len(body) + _SLICE_BYTES, _SLICE_BYTES)):
        while found := later.search(body, position, end + overlap):
            position = found.end()
            yield found
        position = max(position, end)


def _part(data: memoryview) -> Part:
    head, blank_line, _ = bytes(data[: MAX_PART_HEADER_BYTES + 4]).partition(b"\r\n\r\n")
    if not blank_line:
        raise InputError(
            f"expected a blank line after at most {MAX_PART_HEADER_BYTES} bytes of a field's "
            "headers"
        )
    lines = (line.partition(":") for line in head.decode(errors="replace").split("\r\n"))
    headers = {name.strip().lower(): value.strip() for name, _, value in lines}
    kind, parameters = _header_value(headers.get("content-disposition", ""))
    if kind != "form-data" or not (name := parameters.get("name")):
        raise InputError("a field of the form has no name in its Content-Disposition")
    if headers.get("content-transfer-encoding", "binary").lower() not in _PLAIN_ENCODINGS:
        raise InputError(f"{quoted(name)}: send it with no Content-Transfer-Encoding")
    is_file = "filename" in parameters or "filename*" in parameters
    return Part(name, data[len(head) + len(blank_line) :], is_file)


def _header_value(text: str) -> tuple[str, dict[str, str]]:
    """`form-data; name="a"` gives ("form-data", {"name": "a"})."""
    found = _PARAMETER.findall(text)
    parameters = {name.lower(): in_quotes or bare for name, in_quotes, bare in found}
    return text.partition(";")[0].strip().lower(), parameters
