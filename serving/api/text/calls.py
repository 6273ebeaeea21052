"""Calls whose model is named in their body: JSON, a multipart form, or either."""

from typing import Any

import msgspec
from aiohttp import hdrs

from npu.hardware.spec import MIB
from serving.api.converter import INLINE_COPY_BYTES, INLINE_TEXT_BYTES, steps
from serving.api.http.call import HttpCall
from serving.api.http.multipart import Part, read_form
from serving.api.text.fields import (
    MAX_TEXT_REQUEST_BYTES,
    Fields,
    missing,
    parse_object,
    read_fields,
)
from serving.core.request_limits import SizeLimit
from serving.core.tensors import slices
from serving.errors import TooLargeError

# Parsing holds the GIL, so JSON with files in it has a limit too, and one on its values.
MAX_JSON_FILES_BYTES, MAX_JSON_FILES_VALUES = 16 * MIB, 4096


class _Envelope(msgspec.Struct):
    """All that it takes to route a body. The other fields are skipped."""

    model: Any = None


class _Named(Fields):
    model: str


class JsonCall(HttpCall):
    """The model is named in the path of a GET, and in the JSON of a POST."""

    takes_hub_names = True

    async def read(self, limit: SizeLimit) -> None:
        await super().read(limit)
        if self._request.method == hdrs.METH_POST:
            self.model = await self._model_in_body()

    def parsed(self, kind: Any = dict[str, Any]) -> Any:
        return parse_object(self.body, kind)

    async def _model_in_body(self) -> str:
        envelope = await self.convert(len(self.body) > INLINE_TEXT_BYTES, self.parsed, _Envelope)
        return read_fields(_Named, {"model": envelope.model}).model


class FormCall(JsonCall):
    """The model is named in a field of a multipart form."""

    protocol_headers = (hdrs.CONTENT_TYPE.lower(),)
    form: tuple[Part, ...] = ()

    async def _model_in_body(self) -> str:
        is_long, kind = len(self.body) > INLINE_COPY_BYTES // 8, self.header(hdrs.CONTENT_TYPE)
        self.form = tuple(await self.convert(is_long, read_form, kind, self.body))
        if not (model := next((each.text() for each in self.form if each.name == "model"), "")):
            raise missing("model")
        return model

    def release(self) -> None:
        self.form = ()
        super().release()


class FormOrJsonCall(FormCall):
    """Its JSON may be longer than any text, for files in base64. Then it has no `form`."""

    def parsed(self, kind: Any = dict[str, Any]) -> Any:
        if (size_bytes := len(self.body)) > MAX_TEXT_REQUEST_BYTES and not self._has_files():
            raise TooLargeError(
                f"expected JSON of at most {MAX_TEXT_REQUEST_BYTES} bytes, or "
                f"{MAX_JSON_FILES_BYTES} with images, got {size_bytes}; send less text, or the "
                "images as multipart/form-data"
            )
        return parse_object(self.body, kind, MAX_JSON_FILES_BYTES)

    def _has_files(self) -> bool:
        if len(self.body) > MAX_JSON_FILES_BYTES:
            return False
        pieces = map(bytes, steps(slices([self.body], MIB)))
        return sum(sum(map(each.count, b",[{")) for each in pieces) <= MAX_JSON_FILES_VALUES

    async def _model_in_body(self) -> str:
        is_form = self._request.content_type.startswith("multipart/")
        return await (FormCall if is_form else JsonCall)._model_in_body(self)
