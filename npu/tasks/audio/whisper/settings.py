"""What Whisper's own files say of its spectrogram, its special tokens and its lengths."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from npu.errors import ModelError, quoted
from npu.tasks.audio.log_mel import MelSettings
from npu.tasks.audio.whisper.languages import language_code
from npu.tokenising.model_files import Files, json_object, parsed

_GENERATION = "generation_config.json"
# What would change the text of transformers' `generate`, each with a value that does not.
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "repetition_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "bad_words_ids", "sequence_bias"), None),
    **dict.fromkeys(("min_length", "min_new_tokens", "condition_on_prev_tokens"), None),
}
_Id = Annotated[int, msgspec.Meta(ge=0)]


class _Config(msgspec.Struct):
    vocab_size: _Id
    max_source_positions: Annotated[int, msgspec.Meta(ge=1)] = 1500
    max_target_positions: Annotated[int, msgspec.Meta(ge=16, le=4096)] = 448


class _Defaults(msgspec.Struct):
    language: str | None = None
    forced_decoder_ids: list[tuple[int, int | None]] | None = None
    return_timestamps: bool | str | None = None


class SpecialTokens(msgspec.Struct, frozen=True):
    """As in generation_config.json. Text comes before the end token, and timestamps come last."""

    end: _Id = msgspec.field(name="eos_token_id")
    start: _Id = msgspec.field(name="decoder_start_token_id")
    no_timestamps: Annotated[int, msgspec.Meta(ge=2)] = msgspec.field(name="no_timestamps_token_id")
    is_multilingual: bool = True
    lang_to_id: dict[str, _Id] = {}
    task_to_id: dict[str, _Id] = {}
    suppress_tokens: list[_Id] | None = None
    begin_suppress_tokens: list[_Id] | None = None
    max_initial_timestamp_index: _Id | None = None

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def start_of_prompt(self) -> int:
        return self.no_timestamps - 2

    @property
    def languages(self) -> dict[str, int]:
        """By their codes, such as "fr". An English-only model has none."""
        given = self.lang_to_id if self.is_multilingual else {}
        return {name.strip("<|>"): token for name, token in given.items()}


@dataclass(frozen=True)
class WhisperSettings:
    mel: MelSettings
    tokens: SpecialTokens
    vocabulary: int
    max_tokens: int  # Of one window, with its prompt.
    frames_per_timestamp: int
    language: str | None  # That of a model which was fine-tuned for one.
    is_always_timed: bool

    @classmethod
    def read(cls, files: Files) -> "WhisperSettings":
        config = parsed(files, "config.json", _Config)
        mel = parsed(files, "preprocessor_config.json", MelSettings)
        tokens = parsed(files, _GENERATION, SpecialTokens)
        defaults = parsed(files, _GENERATION, _Defaults)
        _check_decoding(files)
        named = [tokens.end, tokens.start, tokens.first_timestamp, *tokens.lang_to_id.values()]
        named += [*tokens.task_to_id.values(), *(tokens.suppress_tokens or ())]
        if max(named + (tokens.begin_suppress_tokens or [])) >= config.vocab_size:
            raise ModelError(f"{_GENERATION} names a token that is not in the vocabulary")
        if tokens.is_multilingual and not (tokens.languages and "transcribe" in tokens.task_to_id):
            raise ModelError(f"{_GENERATION} has no lang_to_id or no task_to_id")
        stride = max(mel.window_frames // config.max_source_positions, 1)
        own = _own_language(defaults, tokens), bool(defaults.return_timestamps)
        return cls(mel, tokens, config.vocab_size, config.max_target_positions, stride, *own)

    @property
    def max_prompt_tokens(self) -> int:
        return self.max_tokens // 2 - 1


def _check_decoding(files: Files) -> None:
    given = json_object(files, _GENERATION)
    for name, neutral in _NEUTRAL.items():
        if given.get(name) and given[name] != neutral:
            raise ModelError(f"{_GENERATION}: {name} is not supported; remove it")


def _own_language(defaults: _Defaults, tokens: SpecialTokens) -> str | None:
    if not (languages := tokens.languages):
        return None
    if defaults.language is None:
        forced = dict(defaults.forced_decoder_ids or ()).get(1)
        return next((code for code, token in languages.items() if token == forced), None)
    if (code := language_code(defaults.language)) not in languages:
        raise ModelError(f"{_GENERATION}: its language {quoted(code)} is not in lang_to_id")
    return code
