"""Triton's generate extension."""

from aiohttp import hdrs, web
from msgspec.json import encode

from serving.api.converter import INLINE_TEXT_BYTES
from serving.api.http.adapter import Json
from serving.api.http.call import HttpCall
from serving.api.http.response import event, respond
from serving.api.kserve import generation
from serving.api.kserve.generation import Inputs, Outputs
from serving.api.text.fields import hold_parsed, invalid, parse_object
from serving.api.text.prompts import generator_of
from serving.core.tensors import Buffer
from serving.models.served import ServedModel


async def generate(model: ServedModel, call: HttpCall) -> web.StreamResponse:
    generator, parts = generator_of(model), list[Buffer]()
    header, inputs = await _read(model, call)
    if inputs.stream:
        raise invalid("stream", "this route gives one response; call generate_stream")

    async def keep(outputs: Outputs, _: bool) -> None:
        parts.append(encode({**header, **outputs}))

    await generation.generate(generator, call, inputs, keep)
    return respond(call, parts, {hdrs.CONTENT_TYPE: "application/json"})


async def generate_stream(model: ServedModel, call: HttpCall) -> web.StreamResponse:
    generator = generator_of(model)
    header, inputs = await _read(model, call)
    await generation.generate(
        generator, call, inputs, lambda outputs, _: call.send(event(encode({**header, **outputs})))
    )
    return call.events


async def _read(model: ServedModel, call: HttpCall) -> tuple[Json, Inputs]:
    """The fields that every response has, and the request."""
    hold_parsed(call, len(call.body))
    request_id, inputs = await call.convert(len(call.body) > INLINE_TEXT_BYTES, _parse, call.body)
    header = {"model_name": model.name, "model_version": model.version}
    return header if request_id is None else {"id": request_id, **header}, inputs


def _parse(body: Buffer) -> tuple[str | None, Inputs]:
    given = parse_object(body)
    request_id, parameters = given.pop("id", None), given.pop("parameters", None)
    if not isinstance(request_id, str | None):
        raise invalid("id", "expected a string")
    return request_id, generation.read_inputs(generation.merged(given, "parameters", parameters))
