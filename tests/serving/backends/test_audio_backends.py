"""The built-in backends that take audio files."""

import numpy as np
import pytest
from scipy.signal import resample_poly

from npu.errors import InputError, ModelError
from serving.errors import MemberError
from tests.support.audio import encoded, noise
from tests.support.serving import models
from tests.support.serving.pipelines import ensemble_config, put_config, step
from tests.support.serving.rig import put_model, running_server

pytestmark = pytest.mark.anyio


def put_backend(root, name, backend, dims, more="max_batch_size: 4"):
    (root / name / "1").mkdir(parents=True)
    (root / name / "config.pbtxt").write_text(
        f'backend: "{backend}" {more} input {{ name: "in" data_type: TYPE_STRING dims: 1 }}'
        f'output {{ name: "out" data_type: TYPE_FP32 dims: {dims} }}'
    )


def files(*clips, rate=44_100):
    return {"in": np.array([[encoded(x, rate, subtype="FLOAT")] for x in clips], object)}


async def test_a_waveform_has_the_clips_length_or_the_configured_one(tmp_path):
    put_backend(tmp_path, "free", "audio_waveform", [-1])
    rate = 'max_batch_size: 4 parameters { key: "sample_rate" value { string_value: "8000" } }'
    put_backend(tmp_path, "fixed", "audio_waveform", [12_000], rate)
    clips = [noise(1.5, 44_100, 2), noise(0.5, 44_100)]
    async with running_server(tmp_path) as rig:
        (got,) = (await rig.infer("free", files(clips[0])))["out"]
        np.testing.assert_allclose(got, resample_poly(clips[0].mean(1), 160, 441), atol=2e-6)
        for got, clip in zip((await rig.infer("fixed", files(*clips)))["out"], clips, strict=True):
            expected = resample_poly(clip.mean(1), 80, 441)
            np.testing.assert_allclose(
                got, np.pad(expected, (0, 12_000 - len(expected))), atol=2e-6
            )
        for name, feeds, message in [
            ("free", files(*clips), "differ in length"),
            ("free", files(noise(0)), "no samples"),
            ("fixed", files(noise(2, 44_100)), "at most 1.5 s of audio, got 2 s"),
            ("free", {"in": np.array([[b"text"]], object)}, 'input "in": the audio file is of an'),
        ]:
            with pytest.raises(InputError, match=message):
                await rig.infer(name, feeds)
        assert rig.metric("stc_serving_audio_seconds_total", "fixed") == 2


@pytest.mark.model
async def test_a_spectrogram_is_that_of_the_settings_beside_it(tmp_path):
    from transformers import WhisperFeatureExtractor

    put_backend(tmp_path, "mel", "whisper_log_mel", [128, 3000])
    (extract := WhisperFeatureExtractor(128)).save_pretrained(tmp_path / "mel/1")
    clips = [noise(3), noise(30)]
    expected = extract([each[:, 0] for each in clips], sampling_rate=16_000).input_features
    async with running_server(tmp_path) as rig:
        got = (await rig.infer("mel", files(*clips, rate=16_000)))["out"]
    np.testing.assert_allclose(got, expected, atol=1e-4)


async def test_an_output_of_another_rank_is_refused(tmp_path):
    put_backend(tmp_path, "mel", "whisper_log_mel", [80], more="")
    with pytest.raises(ModelError, match=r"dims \[bands, frames\]"):
        async with running_server(tmp_path):
            pass


@pytest.mark.parametrize(
    ("backend", "dims"), [("audio_waveform", [-1]), ("whisper_log_mel", [80, 3000])]
)
async def test_an_ensemble_takes_clips(tmp_path, backend, dims):
    shape = ",".join("ab"[: len(dims)])
    graph = f"negated (float[n,{shape}] x) => (float[n,{shape}] y) {{ y = Neg (x) }}"
    put_backend(tmp_path, "audio", backend, dims)
    put_model(tmp_path, "negated", models.model(graph))
    config = ensemble_config(
        step("audio", {"in": "in"}, {"out": "x"}),
        step("negated", {"x": "x"}, {"y": "y"}),
        inputs={"in": "data_type: TYPE_STRING dims: 1"},
        outputs={"y": f"data_type: TYPE_FP32 dims: {dims}"},
    )
    put_config(tmp_path, "both", config)
    feeds = files(noise(0.5, 44_100, 2), noise(0.5, 44_100, seed=1))
    async with running_server(tmp_path, clusters=2) as rig:
        expected = -(await rig.infer("audio", feeds))["out"]
        np.testing.assert_array_equal((await rig.infer("both", feeds))["y"], expected)
        with pytest.raises(MemberError, match=r'step "audio": .*the audio file is of an'):
            await rig.infer("both", {"in": np.array([[b"text"]], object)})
