"""A transcript in each of OpenAI's response formats."""

import html
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from npu.tasks.audio.whisper.languages import language_name
from serving.api.converter import steps
from serving.tasks.transcription import Transcript

TextOf = Callable[[Iterable[int]], str]


class Format(NamedTuple):
    """`write` also takes Whisper's name of the task."""

    content_type: str
    is_timed: bool
    write: Callable[[Transcript, TextOf, str], bytes]


def _summary(transcript: Transcript, text_of: TextOf) -> dict[str, Any]:
    text = text_of(token for each in steps(transcript.segments) for token in each.tokens).strip()
    return {
        "text": text,
        "usage": {"type": "duration", "seconds": math.ceil(transcript.duration_s)},
    }


def _json(transcript: Transcript, text_of: TextOf, _: str) -> bytes:
    return msgspec.json.encode(_summary(transcript, text_of))


def _text(transcript: Transcript, text_of: TextOf, _: str) -> bytes:
    return f"{_summary(transcript, text_of)['text']}\n".encode()


def _verbose_json(transcript: Transcript, text_of: TextOf, task: str) -> bytes:
    windows = {each.seek: each.window for each in transcript.segments}
    texts = ((seek, text_of(each.tokens).strip().encode()) for seek, each in steps(windows.items()))
    ratios = {seek: len(text) / len(zlib.compress(text)) for seek, text in texts}
    segments = [
        {
            "id": number,
            "seek": each.seek,
            "start": each.start_s,
            "end": each.end_s,
            "text": text_of(each.tokens),
            "tokens": each.tokens,
            "temperature": each.window.temperature,
            "avg_logprob": each.window.mean_logprob,
            "compression_ratio": ratios[each.seek],
            "no_speech_prob": each.window.no_speech_probability,
        }
        for number, each in enumerate(steps(transcript.segments))
    ]
    language = language_name(transcript.language or "")
    about = {"task": task, "language": language, "duration": transcript.duration_s}
    return msgspec.json.encode({**about, **_summary(transcript, text_of), "segments": segments})


def _srt(transcript: Transcript, text_of: TextOf, _: str) -> bytes:
    cues = enumerate(_cues(transcript, text_of, ","), 1)
    return "".join(f"{n}\n{times}\n{text}\n\n" for n, (times, text) in cues).encode()


def _vtt(transcript: Transcript, text_of: TextOf, _: str) -> bytes:
    cues = _cues(transcript, text_of, ".")
    body = "".join(f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in cues)
    return f"WEBVTT\n\n{body}".encode()


def _cues(transcript: Transcript, text_of: TextOf, point: str) -> Iterator[tuple[str, str]]:
    """The times and the text of each. A blank line or an arrow would end a cue."""

    def clock(time_s: float) -> str:
        seconds, ms = divmod(round(time_s * 1000), 1000)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{ms:03}"

    for each in steps(transcript.segments):
        text = " ".join(text_of(each.tokens).split()).replace("-->", "-- >")
        yield f"{clock(each.start_s)} --> {clock(each.end_s)}", text


_JSON, _TEXT = "application/json", "text/plain; charset=utf-8"
FORMATS = {
    "json": Format(_JSON, False, _json),
    "text": Format(_TEXT, False, _text),
    "verbose_json": Format(_JSON, True, _verbose_json),
    "srt": Format(_TEXT, True, _srt),
    "vtt": Format("text/vtt; charset=utf-8", True, _vtt),
}
