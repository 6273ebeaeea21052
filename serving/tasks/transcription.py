"""Speech to text with Whisper, as the daemon runs it."""

import asyncio
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

from npu.compiler.decoding.encoder_decoder import CROSS, STEP
from npu.errors import InputError, ModelError
from npu.runtime.loading.task_files import TOKENISER
from npu.tasks.audio.whisper.model import Whisper
from npu.tasks.audio.whisper.settings import WhisperSettings
from npu.tasks.audio.whisper.transcription import Options, Segment, Transcription
from npu.tokenising.model_files import json_object
from npu.tokenising.tokeniser import Tokeniser
from serving.core.tensors import Buffer
from serving.tasks.audio import AudioTask, load_log_mel, load_resampler, one_program
from serving.tasks.task import TaskKind, TaskSource


@dataclass(frozen=True)
class Transcript:
    """It has no `language` if that was to be detected and nobody spoke."""

    segments: Sequence[Segment]
    language: str | None
    duration_s: float


class TranscriptionTask(AudioTask):
    name = "transcription"

    def __init__(self, whisper: Whisper, tokeniser: Tokeniser) -> None:
        self._whisper, self._tokeniser = whisper, tokeniser
        self.special = whisper.settings.tokens
        own = {"language": whisper.settings.language} if whisper.settings.language else {}
        self.settings = {"multilingual": bool(self.special.languages), **own}
        self._added_tokens = len(tokeniser.encode(""))
        self._tokenising = asyncio.Lock()  # Its process takes one text at a time.

    async def prompt_tokens(self, prompt: str) -> list[int]:
        """Spaces and accents are made as Whisper writes them, since it imitates a prompt."""
        if not (words := unicodedata.normalize("NFC", prompt).split()):
            return []
        async with self._tokenising:
            encoded = await asyncio.to_thread(self._tokeniser.encode, " ".join(["", *words]))
        tokens = [each for each in encoded if each < self.special.end]
        if len(tokens) + self._added_tokens != len(encoded):
            raise InputError("expected plain text, got one of the model's special tokens")
        if len(tokens) > (most := self._whisper.settings.max_prompt_tokens):
            raise InputError(f"expected at most {most} tokens, got {len(tokens)}")
        return tokens

    async def transcribe(self, file: Buffer, options: Options) -> Transcript:
        async with self._decoded(file) as clip:
            work = Transcription(self._whisper, clip, options)
            await self._run(work.steps, [clip], self._whisper.state_bytes(clip))
        spoken = [each for each in work.segments if self.text_of(each.tokens).strip()]
        return Transcript(spoken, work.language, clip.duration_s)

    def text_of(self, tokens: Iterable[int]) -> str:
        return self._tokeniser.decode(each for each in tokens if each < self.special.end)


def _recognises(files: Mapping[str, bytes]) -> bool:
    return json_object(files, "config.json").get("model_type") == "whisper"


def _load(source: TaskSource) -> TranscriptionTask:
    companions = source.compiled.companions
    if not ({CROSS, STEP} <= companions.keys() and TOKENISER in source.files):
        raise ModelError("it has no decoder; give Whisper's folder or repository, and not one file")
    settings = WhisperSettings.read(source.files)
    whisper = Whisper(
        settings,
        load_resampler(source, settings.mel.sampling_rate),
        load_log_mel(source, settings.mel),
        source.model,
        *(one_program(source.place(companions[name])) for name in (CROSS, STEP)),
    )
    whisper.prepare()
    tokeniser = source.resources.enter_context(
        closing(Tokeniser(source.files, source.target.budget))
    )
    return TranscriptionTask(whisper, tokeniser)


TRANSCRIPTION = TaskKind(TranscriptionTask.name, _recognises, _load)
