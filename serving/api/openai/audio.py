"""/v1/audio/transcriptions and /v1/audio/translations."""

from typing import Annotated, Literal

from aiohttp import hdrs, web
from msgspec import Meta

from npu.errors import InputError, quoted
from npu.tasks.audio.whisper.transcription import ENGLISH, Options
from serving.api.http.multipart import Part
from serving.api.http.response import respond
from serving.api.openai.transcripts import FORMATS
from serving.api.text.calls import FormCall
from serving.api.text.fields import Fields, invalid, missing, read_fields, unsupported
from serving.core.tensors import Buffer
from serving.models.served import ServedModel
from serving.tasks.transcription import TranscriptionTask

_GRANULARITIES = "timestamp_granularities"


class _Request(Fields):
    neutral = {"stream": ["false", "False"], _GRANULARITIES: ["segment"]}  # noqa: RUF012
    labels = ("model", "user")

    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, Meta(ge=0, le=1)] = 0


async def transcribe(task_name: str, model: ServedModel, call: FormCall) -> web.StreamResponse:
    """`task_name` is Whisper's: "transcribe" or "translate"."""
    task = model.task_of(TranscriptionTask, f"{task_name} audio")
    file, request = _read(call.form)
    special = task.special
    if task_name != "transcribe" and not (special.languages and task_name in special.task_to_id):
        raise invalid("model", f"{quoted(model.name)} cannot translate; use a multilingual Whisper")
    # A tag such as "en-GB" stands for its language.
    language = request.language and request.language.strip().lower().replace("_", "-").split("-")[0]
    if language is not None and language not in (codes := sorted(special.languages) or [ENGLISH]):
        raise invalid("language", f"expected {', '.join(codes)}, got {quoted(request.language)}")
    try:
        prompt = await task.prompt_tokens(request.prompt)
    except InputError as error:
        raise invalid("prompt", str(error)) from None
    form = FORMATS[request.response_format]
    options = Options(language, task_name, prompt, request.temperature, form.is_timed)
    try:
        transcript = await task.transcribe(file, options)
    except InputError as error:
        raise invalid("file", str(error)) from None
    is_long = len(transcript.segments) > 100
    body = await call.convert(is_long, form.write, transcript, task.text_of, task_name)
    return respond(call, [body], {hdrs.CONTENT_TYPE: form.content_type})


def _read(form: tuple[Part, ...]) -> tuple[Buffer, _Request]:
    """An empty field is the same as none. A list is sent as a field `name[]` for each item."""
    parts: dict[str, Part] = {}
    for part in form:
        name = part.name.removesuffix("[]")
        if name == _GRANULARITIES and part.text() != "segment":
            raise unsupported(name, 'leave it out, or send "segment"')
        if parts.setdefault(name, part).data != part.data:
            raise invalid(name, "it was given twice")
    if (file := parts.pop("file", None)) is None:
        raise missing("file")
    given = {name: part.text() or None for name, part in parts.items()}
    return file.data, read_fields(_Request, given, strict=False)
