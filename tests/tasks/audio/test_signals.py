"""Resampling against scipy, and the log-mel spectrogram against transformers."""

import os
from contextlib import ExitStack

import numpy as np
import pytest
from scipy.signal import resample_poly

from npu.hardware.access.holder import held_clusters
from npu.tasks.audio.clips import Clip
from npu.tasks.audio.log_mel import MelSettings
from serving.tasks.audio import load_log_mel, load_resampler
from tests.support.audio import LocalPlacer, noise, to_the_end


def test_any_rate_and_channels_give_what_scipy_gives():
    resampler, (npc_cluster, *_) = load_resampler(LocalPlacer(), 16_000), held_clusters(os.environ)
    random = np.random.default_rng(0)
    rates = [1000, 8000, 15_999, 16_000, 22_050, 44_100, 44_101, 48_000, 192_000]
    for rate in (*rates, *map(int, random.integers(1000, 60_000, 4))):
        for frames in (1, rate, int(random.integers(2, 2.5 * rate))):
            samples = np.float32(random.uniform(-1, 1, (frames, random.integers(1, 9))))
            expected, clip = (
                resample_poly(samples.mean(1, float), 16_000, rate),
                Clip(samples, rate),
            )
            with ExitStack() as tensors:
                waveform = to_the_end(resampler.steps(clip, npc_cluster, tensors))
                got = waveform.data.reshape(-1)[: resampler.length(clip)]
            np.testing.assert_allclose(got, expected, rtol=0, atol=2e-6, err_msg=f"{rate} Hz")


@pytest.mark.model
@pytest.mark.parametrize("bands", [80, 128])
def test_each_window_has_the_features_of_transformers(bands):
    from transformers import WhisperFeatureExtractor

    extract, (npc_cluster, *_) = WhisperFeatureExtractor(bands), held_clusters(os.environ)
    resampler = load_resampler(LocalPlacer(), 16_000)
    log_mel = load_log_mel(LocalPlacer(), MelSettings(bands))
    for length in (1, 16_123, 479_990, 480_000, 480_100, 480_160, 1_000_037):
        samples = noise(length / 16_000) + 0.01
        samples[length // 3 : length // 2] = 0
        options = {"truncation": False, "padding": "longest"} if length > 480_000 else {}
        (whole,) = extract(samples[:, 0], sampling_rate=16_000, **options).input_features
        with ExitStack() as tensors:
            waveform = to_the_end(resampler.steps(Clip(samples, 16_000), npc_cluster, tensors))
            levels = to_the_end(log_mel.steps(waveform, length, tensors))
            for seek in range(0, whole.shape[1], 2222):
                expected = np.pad(whole, [(0, 0), (0, 3000)])[:, seek : seek + 3000]
                got = log_mel.window(levels, length, seek)[0].data[0]
                np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4)
