"""Published models that make or detect speech, against ONNX Runtime."""

from importlib.metadata import distribution

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import npu
from tests.support import published
from tests.support.onnx_models import assert_close, normal, oracle, oracle_session, relative_error
from tests.support.quantisers import INT8_MARGIN, int8_oracle_session

pytestmark = [pytest.mark.model, pytest.mark.large]

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"


def test_piper_with_its_noise_off_gives_onnx_runtimes_samples():
    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = hf_hub_download(published.PIPER, file)
    phonemes = [1, 20, 59, 24, 120, 27, 100, 3, 35, 120, 62, 122, 24, 17, 10]  # "Hello world."
    ids = np.array([[*(x for each in phonemes for x in (each, 0)), 2]])
    noise, length, duration_noise = 0, 1, 0
    scales = np.float32([noise, length, duration_noise])
    feeds = {"input": ids, "input_lengths": np.array([ids.size]), "scales": scales}
    (audio,) = npu.InferenceSession(path, precision="fp32").run(None, feeds)
    (expected,) = oracle(path, feeds)
    print(f"piper {audio.shape}: {relative_error(audio, expected):.1e}")
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(audio, expected, atol=1e-4, strict=True)


def _kokoro_phases(nodes):
    """The name of the phases of its source signal, and the node that reads them."""
    (angle,) = (x.output[0] for x in nodes if x.op_type == "Atan")
    (phase,) = (x.output[0] for x in nodes if x.op_type == "Where" and angle in x.input)
    (join,) = (x for x in nodes if phase in x.input)
    return phase, join


def test_kokoro_gives_onnx_runtimes_audio_for_the_same_phases():
    """It takes the phase of a spectrum's empty bins, which is rounding noise in any runtime.

    ONNX Runtime's own audio changes by half its norm when the style moves by a millionth. So the
    model is compared in two parts: up to that spectrum's signal, and from its phases onwards.
    """
    model = onnx.load(hf_hub_download(KOKORO, "onnx/model.onnx"))
    nodes = model.graph.node
    _, join = _kokoro_phases(nodes)
    (signal,) = (x.input[0] for x in nodes if x.op_type == "STFT")
    model.graph.output.extend(onnx.ValueInfoProto(name=x) for x in (signal, join.output[0]))
    ids = np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]])
    feeds = {"input_ids": ids, "style": normal(1, 256, scale=0.1), "speed": np.float32([1])}
    audio, source, spectrum = npu.InferenceSession(model, precision="fp32").run(None, feeds)
    assert np.isfinite(audio).all()

    join.CopyFrom(onnx.helper.make_node("Identity", ["ours"], list(join.output)))
    model.graph.input.append(onnx.helper.make_tensor_value_info("ours", 1, spectrum.shape))
    expected_audio, expected_source, _ = oracle(model, feeds | {"ours": spectrum})
    # The signal is the sine of a running sum over all samples, which magnifies FP32's rounding.
    np.testing.assert_allclose(source, expected_source, atol=2e-3, strict=True)
    print(f"kokoro {audio.shape}: {relative_error(audio, expected_audio):.1e}")
    assert_close([audio], [expected_audio], "fp32")


def _steady_kokoro(file, gives_phases=False):
    """Without the two steps that turn rounding into noise: its durations and phases are inputs.

    It also returns the durations that it predicts, and its audio's log-magnitude spectrum.
    """
    model = onnx.load(hf_hub_download(KOKORO, file))
    graph = model.graph
    (rounding,) = (x for x in graph.node if x.op_type == "Round" and "/encoder/" in x.name)
    (magnitudes,) = (x for x in graph.node if x.op_type == "Exp")
    phase, join = _kokoro_phases(graph.node)
    outputs = [rounding.input[0], magnitudes.input[0], *[phase] * gives_phases]
    graph.output.extend(onnx.ValueInfoProto(name=x) for x in outputs)
    graph.input.append(onnx.helper.make_tensor_value_info("durations", 1, [1, "sequence_length"]))
    rounding.input[0] = "durations"
    if not gives_phases:
        graph.input.append(onnx.helper.make_tensor_value_info("phases", 1, [1, 11, "frames"]))
        join.input[list(join.input).index(phase)] = "phases"
    return model


def test_quantised_kokoro_is_as_near_to_fp32_as_in_onnx_runtime():
    exact = oracle_session(_steady_kokoro("onnx/model.onnx", gives_phases=True))
    model = _steady_kokoro("onnx/model_quantized.onnx")
    sessions, errors = (npu.InferenceSession(model), int8_oracle_session(model)), []
    for seed in range(16):
        ids = np.pad(np.random.default_rng(seed).integers(43, 160, (1, 14)), [(0, 0), (1, 1)])
        feeds = {"input_ids": ids, "style": normal(1, 256, seed=seed, scale=0.1)}
        feeds |= {"speed": np.float32([1]), "durations": np.full(ids.shape, 2, np.float32)}
        _, *wanted, phases = exact.run(None, feeds)
        results = (session.run(None, feeds | {"phases": phases}) for session in sessions)
        errors.append([list(map(relative_error, each[1:], wanted)) for each in results])
    ours, theirs = np.mean(errors, 0)
    print(f"kokoro int8, durations and spectra: {ours.round(4)}; ONNX Runtime {theirs.round(4)}")
    assert (ours <= INT8_MARGIN * theirs).all()


def test_whispers_merged_decoder_writes_onnx_runtimes_tokens():
    """The first step ignores the cache, so it gets an empty one: one row, for a batch of two."""
    path = hf_hub_download("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx")
    session, reference = npu.InferenceSession(path), oracle_session(path)
    cached = [x.name for x in session.get_inputs() if x.name.startswith("past_key_values")]
    names = ["logits", *(name.replace("past_key_values", "present") for name in cached)]
    feeds = {name: np.zeros((1, 6, 0, 64), np.float32) for name in cached}
    feeds["input_ids"] = np.array([[50258, 50259, 50359, 50363]] * 2)  # Transcribe English.
    feeds["encoder_hidden_states"] = normal(2, 1500, 384)
    for step in range(5):
        feeds["use_cache_branch"] = np.array([step > 0])
        outputs, expected = session.run(names, feeds), reference.run(names, feeds)
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-3, strict=True)
        feeds["input_ids"] = outputs[0][:, -1:].argmax(-1)
        np.testing.assert_array_equal(feeds["input_ids"], expected[0][:, -1:].argmax(-1))
        pairs = zip(cached, outputs[1:], strict=True)
        feeds |= {name: x for name, x in pairs if step == 0 or ".decoder." in name}


def test_silero_detects_speech_in_five_minutes_of_audio_in_one_run():
    file = "silero_vad/data/silero_vad_16k_sequence.onnx"
    path = distribution("silero-vad").locate_file(file)
    rate, frame, context = 16_000, 512, 64
    parts = [x for each in published.SENTENCES for x in (published.spoken(each), np.zeros(rate))]
    sound = np.resize(np.concatenate(parts), 300 * rate) + normal(300 * rate, scale=0.003)
    padded = np.pad(np.float32(sound), (context, 0))
    frames = np.lib.stride_tricks.sliding_window_view(padded, context + frame)[::frame].copy()
    state = np.zeros((1, 1, 128), np.float32)
    feeds = {"input": frames, "h": state, "c": state}
    outputs, expected = npu.InferenceSession(path).run(None, feeds), oracle(path, feeds)
    print(f"silero {frames.shape}: {max(map(relative_error, outputs, expected)):.1e}")
    assert 0.3 < np.mean(expected[0] > 0.5) < 0.9
    np.testing.assert_allclose(outputs[0], expected[0], rtol=0, atol=1e-4, strict=True)
    assert_close(outputs, expected)
