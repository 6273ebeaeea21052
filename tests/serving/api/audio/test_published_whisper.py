"""whisper-tiny from the Hub, through the `openai` client, against transformers."""

import subprocess

import numpy as np
import pytest
from scipy.signal import resample_poly

from npu.hardware.state.node import create_cards
from tests.support.audio import decoded, encoded
from tests.support.daemons import serve
from tests.support.published import WHISPER, spoken
from tests.support.serving.text import openai_client

pytestmark = pytest.mark.model

ONNX_WHISPER = "Xenova/whisper-tiny"
SHORT = "The weather is fine today, and the children are playing in the garden."
LONG = (
    "Good morning, and welcome to the news. The government has announced a new plan for the "
    "railways. Trains will run more often, and tickets will cost less. In other news, scientists "
    "have found water on a distant planet. They say that it is too early to talk about life. "
    "The football season starts next week, and many fans have already bought their tickets. "
    "Tomorrow will be cold and windy in the north, with some rain in the afternoon. The south "
    "will stay dry until the evening. "
    "The roads are busy this morning, so please leave plenty of time for your journey. "
    "That is all for now. Thank you for listening, and goodbye."
)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    create_cards(cards := tmp_path_factory.mktemp("whisper") / "cards", 1)
    arguments = (f"hf://{ONNX_WHISPER}", "--threads=1", "--idle-timeout=0")
    with serve(*arguments, STC_STATE_DIR=str(cards)) as daemon, openai_client(daemon) as made:
        compilations = daemon.metric("stc_serving_compilations_total")
        yield made
        assert daemon.metric("stc_serving_compilations_total") == compilations > 0


@pytest.fixture(scope="module")
def reference():
    """The text, and each segment's start, end and tokens."""
    import transformers

    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    model.generation_config = transformers.GenerationConfig.from_pretrained(ONNX_WHISPER)

    def transcribe(file, prompt=None, task="transcribe", **options):
        clip = decoded(file)
        sound = resample_poly(clip.samples.mean(1), 16_000, clip.rate)
        whole = {"truncation": False, "padding": "longest"} if clip.duration_s > 30 else {}
        features = processor(sound, sampling_rate=16_000, return_tensors="pt", **whole)
        if prompt:
            options["prompt_ids"] = processor.get_prompt_ids(prompt, return_tensors="pt")
        result = model.generate(features.input_features, task=task, return_segments=True, **options)
        segments = [
            (round(float(x["start"]), 3), round(float(x["end"]), 3), x["tokens"].tolist())
            for x in result["segments"][0]
        ]
        return processor.decode(result["sequences"][0], skip_special_tokens=True).strip(), segments

    return transcribe


def ask(client, file, **options):
    return client.audio.transcriptions.create(model=ONNX_WHISPER, file=("clip", file), **options)


def verbose(client, file, **options):
    answer = ask(client, file, response_format="verbose_json", **options)
    return answer.text, [(x.start, x.end, x.tokens) for x in answer.segments]


@pytest.mark.parametrize(("rate", "channels", "kind"), [(16_000, 1, "FLAC"), (44_100, 2, "MP3")])
def test_a_short_clip_has_the_text_of_transformers(client, reference, rate, channels, kind):
    sound = resample_poly(spoken(SHORT), rate, 16_000)[:, None] * np.linspace(0.9, 0.3, channels)
    file = encoded(sound, rate, kind)
    text = ask(client, file).text
    assert text == reference(file)[0]
    assert "in the garden" in text


def test_a_long_clip_has_the_segments_of_transformers(client, reference):
    file = encoded(resample_poly(spoken(LONG), 441, 160)[:, None] * [0.9, 0.5], 44_100)
    text, segments = expected = reference(file, return_timestamps=True)
    assert segments[-1][1] > 30
    assert verbose(client, file) == expected
    assert ask(client, file).text == text


def test_a_prompt_and_a_language_are_used_as_transformers_uses_them(client, reference):
    file, options = encoded(spoken(SHORT)), {"prompt": "THE WEATHER REPORT.", "language": "en"}
    assert verbose(client, file, **options) == reference(file, return_timestamps=True, **options)


@pytest.mark.filterwarnings("ignore:deprecated$")
def test_the_language_is_detected_and_translated(client, reference):
    command = ["espeak-ng", "-v", "de", "--stdout", "Guten Morgen, ich habe heute keine Zeit."]
    file = subprocess.run(command, check=True, capture_output=True).stdout  # It has no length.
    assert ask(client, file, response_format="verbose_json").language == "german"
    answer = client.audio.translations.create(model=ONNX_WHISPER, file=("clip", file))
    assert answer.text == reference(file, task="translate")[0]


def test_silence_has_no_text(client):
    hiss = np.random.default_rng(0).integers(-1, 2, 5 * 16_000, np.int16)
    assert [ask(client, encoded(each)).text for each in (hiss, 0 * hiss)] == ["", ""]
