"""Whisper's graphs on the card, and the state of one window, which stays on its NPC cluster."""

import math
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from npu.compiler.decoding import encoder_decoder as names
from npu.errors import InputError, ModelError
from npu.isa.dtypes import Array, DType
from npu.runtime.device.tensor import DeviceTensor
from npu.runtime.execution.model import LoadedModel
from npu.runtime.load import RunnableModel
from npu.tasks.audio.clips import Clip
from npu.tasks.audio.log_mel import LogMel
from npu.tasks.audio.resampling import Resampler
from npu.tasks.audio.whisper.settings import WhisperSettings


@dataclass(frozen=True)
class Whisper:
    settings: WhisperSettings
    resampler: Resampler
    log_mel: LogMel
    encoder: RunnableModel
    cross: LoadedModel
    step: LoadedModel

    def prepare(self) -> None:
        """Check that the graphs and the settings fit together, and compile the last programs."""
        mel, takes = self.settings.mel, {x.name: x.shape for x in self.step.inputs}
        gives = {x.name: x.shape for x in self.step.outputs}
        cross = {x.name: x.shape for x in self.cross.outputs}
        if list(gives.get(names.LOGITS, ())) != [1, 1, self.settings.vocabulary]:
            raise ModelError("its decoder's logits do not have the vocab_size of config.json")
        fed = {names.TOKEN, names.EARLIER, names.CACHE, *cross}
        if set(takes) != fed or len(self.encoder.inputs) != 1:
            raise ModelError("its encoder or its decoder has other inputs than Whisper's")
        try:
            features = (1, mel.feature_size, mel.window_frames)
            self.encoder.prepare({self.encoder.inputs[0].name: features})
            for past in (0, 1, self.settings.max_tokens - 2):
                own = {names.TOKEN: (1, 1), names.EARLIER: (past,), names.CACHE: self.cache_shape}
                self.step.prepare(own | {name: _whole(shape) for name, shape in cross.items()})
        except InputError as error:
            raise ModelError(f"its graphs do not suit its settings: {error}") from None

    def state_bytes(self, clip: Clip) -> int:
        """At most what its transcription keeps on the card."""
        mel = self.settings.mel
        frames = self.resampler.length(clip) // mel.hop_length + mel.window_frames
        shapes = [(frames, mel.feature_size), self.cache_shape]
        shapes += [_whole(each.shape) for each in self.cross.outputs]
        return self.resampler.state_bytes(clip) + 4 * sum(map(math.prod, shapes))

    @property
    def cache_shape(self) -> tuple[int, ...]:
        declared = next(x.shape for x in self.step.inputs if x.name == names.CACHE)
        return (self.settings.max_tokens, *_whole(declared[1:]))


def _whole(shape: list[int | str | None]) -> tuple[int, ...]:
    return tuple(x if isinstance(x, int) else 1 for x in shape)


class Window:
    """The decoder's view of some features. It runs the encoder, and `tensors` closes its state."""

    def __init__(self, whisper: Whisper, features: DeviceTensor, tensors: ExitStack) -> None:
        encoder, self._step = whisper.encoder, whisper.step
        wanted = [encoder.outputs[0].name]
        (hidden,) = encoder.run_on_device({encoder.inputs[0].name: features}, wanted).values()
        with closing(hidden):
            cross = whisper.cross.run_on_device({names.HIDDEN: hidden})
        self._cross = {name: tensors.enter_context(closing(x)).data for name, x in cross.items()}
        cache = DeviceTensor(
            features.cluster, DType.FP32, whisper.cache_shape, purpose="a KV cache"
        )
        self._cache = tensors.enter_context(closing(cache))

    def logits(self, token: int, position: int) -> Array:
        """Of the token that follows. Whatever was at this position or later is forgotten."""
        feeds: dict[str, Array] = {
            names.TOKEN: np.array([[token]], np.int64),
            names.EARLIER: np.arange(position, dtype=np.int32),
        }
        outputs = self._step.run_in_place(feeds | self._cross, names.CACHE, self._cache)
        if not np.isfinite(logits := outputs[names.LOGITS].reshape(-1)).all():
            raise ModelError("the model's logits are not finite")
        return logits
