"""What Whisper's own files say of its spectrogram, its special tokens and its lengths."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec

from npu.errors import ModelError
from npu.tasks.audio.log_mel import MelSettings

_T = TypeVar("_T")
_Id = Annotated[int, msgspec.Meta(ge=0)]


class _Config(msgspec.Struct):
    vocab_size: _Id
    max_source_positions: Annotated[int, msgspec.Meta(ge=1)] = 1500
    max_target_positions: Annotated[int, msgspec.Meta(ge=16, le=4096)] = 448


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

    @classmethod
    def read(cls, files: Mapping[str, bytes]) -> "WhisperSettings":
        config = parsed_settings(files, "config.json", _Config)
        mel = parsed_settings(files, "preprocessor_config.json", MelSettings)
        tokens = parsed_settings(files, "generation_config.json", SpecialTokens)
        named = [tokens.end, tokens.start, tokens.first_timestamp, *tokens.lang_to_id.values()]
        named += [*tokens.task_to_id.values(), *(tokens.suppress_tokens or ())]
        if max(named + (tokens.begin_suppress_tokens or [])) >= config.vocab_size:
            raise ModelError("generation_config.json names a token that is not in the vocabulary")
        if tokens.is_multilingual and not (tokens.languages and "transcribe" in tokens.task_to_id):
            raise ModelError("generation_config.json has no lang_to_id or no task_to_id")
        stride = max(mel.window_frames // config.max_source_positions, 1)
        return cls(mel, tokens, config.vocab_size, config.max_target_positions, stride)

    @property
    def max_prompt_tokens(self) -> int:
        return self.max_tokens // 2 - 1


def parsed_settings(files: Mapping[str, bytes], name: str, kind: type[_T]) -> _T:
    if name not in files:
        raise ModelError(f"it has no {name}")
    try:
        return msgspec.json.decode(files[name], type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ModelError(f"cannot read {name}: {error}") from None
