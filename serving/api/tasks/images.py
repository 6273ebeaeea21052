"""The images of a request: files in a multipart form, or base64 in JSON. None is ever fetched."""

import re
from collections.abc import Sequence
from typing import Annotated, ClassVar, NamedTuple

from msgspec import Meta

from serving.api.converter import INLINE_TEXT_BYTES, steps
from serving.api.http.multipart import Part
from serving.api.text.calls import FormOrJsonCall
from serving.api.text.fields import (
    MAX_TEXT_REQUEST_BYTES,
    Fields,
    hold_parsed,
    invalid,
    missing,
    read_fields,
)
from serving.core.tensors import Buffer

_SCHEME = re.compile(r"\s{0,64}([A-Za-z][A-Za-z0-9+.-]{0,30}):")
_DATA_URL = re.compile(r"\s*data:[^,]{0,256};base64,", re.IGNORECASE)
# The body, a copy to parse, its strings, and those as bytes. A string may take 4 bytes a character.
_JSON_COPIES = 7


class ImageOptions(Fields, kw_only=True):
    top_k: Annotated[int, Meta(ge=1)] | None = None
    use_activation: bool | None = None
    raw_scores: bool | None = None

    neutral: ClassVar = {"priority": [0]}
    labels: ClassVar = ("model", "user")


class _Json(ImageOptions, kw_only=True):
    input: str | list[str]


class ImageRequest(NamedTuple):
    """`param` is the field that has the files."""

    files: Sequence[Buffer]
    is_base64: bool
    param: str
    options: ImageOptions


async def read_images(call: FormOrJsonCall) -> ImageRequest:
    if call.form:
        return _from_form(call.form)
    size_bytes = len(call.body)
    if size_bytes <= MAX_TEXT_REQUEST_BYTES:
        hold_parsed(call, size_bytes)
    else:
        call.hold(_JSON_COPIES * size_bytes)
    request = await call.convert(size_bytes > INLINE_TEXT_BYTES, _from_json, call)
    call.hold(2 * size_bytes)
    return request


def _from_form(form: Sequence[Part]) -> ImageRequest:
    files = [each for each in form if each.name == "file"]
    if stray := next((x for x in form if x.is_file != (x.name == "file")), None):
        raise invalid(stray.name, 'send each image as a file named "file": -F file=@PATH in curl')
    if not files:
        raise missing("file")
    fields = {each.name: each.text() for each in form if not each.is_file}
    options = read_fields(ImageOptions, fields, strict=False)
    return ImageRequest([each.data for each in files], False, "file", options)


def _from_json(call: FormOrJsonCall) -> ImageRequest:
    request = read_fields(_Json, call.parsed())
    texts = [request.input] if isinstance(request.input, str) else request.input
    request.input = []
    return ImageRequest([_base64_in(each) for each in steps(texts)], True, "input", request)


def _base64_in(text: str) -> Buffer:
    start = 0
    if scheme := _SCHEME.match(text):
        if scheme[1].lower() != "data":
            raise invalid(
                "input",
                "the daemon fetches no URL and reads no path; send the image itself, in base64, "
                "as a data: URL or as multipart/form-data",
            )
        if not (header := _DATA_URL.match(text)):
            raise invalid("input", "expected a data: URL that starts like data:image/png;base64,")
        start = header.end()
    return memoryview(text.encode("ascii", "replace"))[start:]
