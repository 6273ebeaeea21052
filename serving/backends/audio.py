"""The backends `audio_waveform` and `whisper_log_mel`: from audio files to a model's input."""

import math
from collections.abc import Generator, Sequence
from contextlib import AsyncExitStack, ExitStack, closing
from functools import partial

import numpy as np

from npu.errors import InputError, ModelError, quoted
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array
from npu.runtime.loading.task_files import PREPROCESSOR
from npu.tasks.audio.clips import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, Clip
from npu.tasks.audio.log_mel import LogMel, MelSettings
from npu.tasks.audio.resampling import Resampler
from npu.tokenising.model_files import parsed
from serving.backends.backend import Backend, BackendKind, BackendSource, encoded_files
from serving.core.tensors import Tensors
from serving.tasks.audio import AudioTask, load_log_mel, load_resampler

MAX_CLIPS = 64


class _AudioBackend(AudioTask, Backend):
    """Its output has a row for each file, or may have no such axis if there is just one."""

    def __init__(
        self, name: str, source: BackendSource, rate: int, mel: MelSettings | None = None
    ) -> None:
        self.name, self._input = name, source.encoded_input().name
        self._output, *others = source.interface.outputs.values()
        row_rank, shape = 2 if mel else 1, self._output.model_shape
        if others or self._output.datatype != "FP32" or len(shape) - row_rank not in (0, 1):
            row = "bands, frames" if mel else "samples"
            raise ModelError(f"expected just one output, of TYPE_FP32 with dims [{row}]")
        self._is_one_row = len(shape) == row_rank
        self._samples = mel.window_samples if mel else shape[-1]  # Or -1 for each clip's own.
        self._resampler: Resampler = load_resampler(source, rate)
        self._log_mel: LogMel | None = load_log_mel(source, mel) if mel else None

    async def run(self, inputs: Tensors) -> tuple[Tensors, HeldCluster | None]:
        files, most = encoded_files(inputs[self._input]), 1 if self._is_one_row else MAX_CLIPS
        async with AsyncExitStack() as decoded:
            try:
                if not 1 <= len(files) <= most:
                    raise InputError(f"expected from 1 to {most} files, got {len(files)}")
                clips = [await decoded.enter_async_context(self._decoded(each)) for each in files]
                samples = self._common_length(clips)
            except InputError as error:
                raise InputError(f"input {quoted(self._input)}: {error}") from None
            card_bytes = 8 * samples * len(clips) + max(map(self._resampler.state_bytes, clips))
            finished = await self._run(partial(self._steps, clips, samples), clips, card_bytes)
        rows = finished.result
        return {self._output.name: rows[0] if self._is_one_row else rows}, finished.npc_cluster

    def _common_length(self, clips: Sequence[Clip]) -> int:
        lengths, rate = sorted(map(self._resampler.length, clips)), self._resampler.rate
        if not lengths[0]:
            raise InputError("a clip has no samples")
        if self._samples < 0 and lengths[0] < lengths[-1]:
            raise InputError("the clips differ in length; send each in a request of its own")
        if 0 <= self._samples < lengths[-1]:
            most_s, got_s = self._samples / rate, lengths[-1] / rate
            raise InputError(f"expected at most {most_s:g} s of audio, got {got_s:g} s")
        return max(self._samples, lengths[-1])

    def _steps(
        self, clips: Sequence[Clip], samples: int, npc_cluster: HeldCluster
    ) -> Generator[None, None, Array]:
        rows = []
        for clip in clips:
            length = self._resampler.length(clip)
            with ExitStack() as tensors:
                waveform = yield from self._resampler.steps(clip, npc_cluster, tensors)
                if self._log_mel:
                    levels = yield from self._log_mel.steps(waveform, length, tensors)
                    with closing(self._log_mel.window(levels, length, 0)[0]) as features:
                        rows.append(features.data[0])
                else:
                    rows.append(np.pad(waveform.data.reshape(-1)[:length], (0, samples - length)))
        return np.stack(rows)


def _load_waveform(source: BackendSource) -> Backend:
    given = source.parameters.get("sample_rate", "16000").strip()
    rate = int(given) if given.isascii() and given.isdigit() and len(given) < 10 else math.inf
    if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        raise ModelError(
            f'parameter "sample_rate": expected from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE}, '
            f"got {quoted(given)}"
        )
    return _AudioBackend(WAVEFORM.name, source, int(rate))


def _load_log_mel(source: BackendSource) -> Backend:
    mel = parsed(source.files, PREPROCESSOR, MelSettings)
    return _AudioBackend(LOG_MEL.name, source, mel.sampling_rate, mel)


WAVEFORM = BackendKind("audio_waveform", _load_waveform, parameters=("sample_rate",))
LOG_MEL = BackendKind("whisper_log_mel", _load_log_mel, files=(PREPROCESSOR,))
