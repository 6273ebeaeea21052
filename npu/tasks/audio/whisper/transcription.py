"""Transcribes one clip, a window at a time: transformers' sequential long-form algorithm."""

import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from npu.hardware.access.holder import HeldCluster
from npu.runtime.device.tensor import DeviceTensor
from npu.tasks.audio.clips import Clip
from npu.tasks.audio.whisper.model import Whisper, Window
from npu.tasks.audio.whisper.segments import spans_of
from npu.tasks.audio.whisper.tokens import allowed, log_sum_exp, loop_length, pick

ENGLISH = "en"

# Whisper hears words in digital silence. This is the level of a tone at -83 dBFS, above dither.
_SILENT_LEVEL = -6
# OpenAI's rule for a window without speech.
_NO_SPEECH_PROBABILITY, _UNSURE_LOGPROB = 0.6, -1.0
_HOTTER = (0.2, 0.4, 0.6, 0.8, 1.0)  # The temperatures at which a loop is decoded again.
# A window may advance by as little as one timestamp. Past this many, each advances by its length.
_WINDOWS_PER_LENGTH, _SPARE_WINDOWS = 4, 16


@dataclass(frozen=True)
class Options:
    """With no `language`, it is the model's own or is detected. A long clip is always `timed`."""

    language: str | None = None
    task: str = "transcribe"
    prompt: Sequence[int] = ()
    temperature: float = 0
    timed: bool = False


@dataclass(frozen=True)
class Decoded:
    """What one window gave, without the end token."""

    tokens: Sequence[int]
    temperature: float
    mean_logprob: float
    no_speech_probability: float
    has_looped: bool


@dataclass(frozen=True)
class Segment:
    """`seek` is the frame at which its `window` starts."""

    tokens: Sequence[int]
    start_s: float
    end_s: float
    seek: int
    window: Decoded


class Transcription:
    """The `segments` and the `language` are final once `steps` has run to its end."""

    def __init__(self, whisper: Whisper, clip: Clip, options: Options) -> None:
        self._whisper, self._clip, self._options = whisper, clip, options
        self._settings, self._special = whisper.settings, whisper.settings.tokens
        mel = whisper.settings.mel
        self._length = whisper.resampler.length(clip)
        self._frames = self._length // mel.hop_length
        self._timed = (
            options.timed or self._settings.is_always_timed or self._frames > mel.window_frames
        )
        self._windows_left = (
            _WINDOWS_PER_LENGTH * self._frames // mel.window_frames + _SPARE_WINDOWS
        )
        self._seek = 0
        language = options.language or self._settings.language
        self.language = language if self._special.languages else ENGLISH
        self.segments: list[Segment] = []

    def steps(self, npc_cluster: HeldCluster) -> Generator[None, None, None]:
        """Yields between runs on that NPC cluster. Closing it frees all that it has there.

        After a failure it may be called again, and goes on from the start of the current window.
        """
        if self._seek >= self._frames:
            return
        with ExitStack() as of_clip:
            with ExitStack() as of_samples:
                waveform = yield from self._whisper.resampler.steps(
                    self._clip, npc_cluster, of_samples
                )
                levels = yield from self._whisper.log_mel.steps(waveform, self._length, of_clip)
            while self._seek < self._frames:
                yield
                self._advance((yield from self._window(levels)))

    def _window(self, levels: DeviceTensor) -> Generator[None, None, Decoded | None]:
        """None if it has no speech."""
        features, loudest = self._whisper.log_mel.window(levels, self._length, self._seek)
        with ExitStack() as tensors:
            with closing(features):
                if loudest < _SILENT_LEVEL:
                    return None
                window = Window(self._whisper, features, tensors)
            if not (language := self.language):
                yield
                logits, codes = window.logits(self._special.start, 0), self._special.languages
                language = max(codes, key=lambda code: logits[codes[code]])
            asked = self._options.temperature
            for temperature in (asked, *(each for each in _HOTTER if each > asked)):
                decoded = yield from self._decode(window, language, temperature)
                is_unsure = decoded.mean_logprob < _UNSURE_LOGPROB
                if is_unsure and decoded.no_speech_probability > _NO_SPEECH_PROBABILITY:
                    return None
                if not decoded.has_looped:
                    break
        self.language = language
        return decoded

    def _first_tokens(self, language: str) -> list[int]:
        special, options = self._special, self._options
        tokens = [special.start_of_prompt, *options.prompt] if options.prompt else []
        tokens.append(special.start)
        if special.languages:
            tokens += [special.languages[language], special.task_to_id[options.task]]
        return tokens if self._timed else [*tokens, special.no_timestamps]

    def _decode(
        self, window: Window, language: str, temperature: float
    ) -> Generator[None, None, Decoded]:
        special, given = self._special, self._first_tokens(language)
        for position, token in enumerate(given):
            yield
            logits = window.logits(token, position)
            if token == special.start:
                no_speech = math.exp(logits[special.no_speech] - log_sum_exp(logits))
        # A caller who asked for no sampling gets the same text every time.
        random = np.random.default_rng(None if self._options.temperature else self._seek)
        tokens: list[int] = []
        logprobs, repeated = [], 0
        while True:
            token, logprob = pick(
                allowed(logits, tokens, special, self._timed), temperature, random
            )
            logprobs.append(logprob)
            if token == special.end:
                break
            tokens.append(token)
            text = [each for each in tokens if each < special.end]
            if repeated := loop_length(text):
                places = [n for n, each in enumerate(tokens) if each < special.end]
                tokens = tokens[: places[-repeated]]
            if repeated or len(given) + len(tokens) >= self._settings.max_tokens:
                break
            yield
            logits = window.logits(token, len(given) + len(tokens) - 1)
        return Decoded(tokens, temperature, sum(logprobs) / len(logprobs), no_speech, repeated > 0)

    def _advance(self, decoded: Decoded | None) -> None:
        """Keep the window's segments, and move on to the speech that they do not cover."""
        seek, mel, stride = self._seek, self._settings.mel, self._settings.frames_per_timestamp
        frames, following = min(self._frames - seek, mel.window_frames), None
        self._windows_left -= 1
        if decoded:
            spans, following = spans_of(decoded.tokens, self._special.first_timestamp)
            for tokens, start, end in spans:
                places = (start * stride, frames if end is None else end * stride)
                start_s, end_s = (round((seek + each) * mel.frame_s, 3) for each in places)
                self.segments.append(Segment(tokens, start_s, end_s, seek, decoded))
        self._seek += following * stride if following and self._windows_left > 0 else frames
