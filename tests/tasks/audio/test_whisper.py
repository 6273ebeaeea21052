"""A tiny Whisper in this process: its graphs against ONNX Runtime, its bundle, and its rules."""

import os
import random
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

import npu
from npu.errors import ModelError
from npu.hardware.access.holder import held_clusters
from npu.isa.dtypes import DType
from npu.runtime.device.tensor import DeviceTensor
from npu.runtime.loading.checksum import HashedModel
from npu.runtime.loading.models import open_model
from npu.runtime.loading.selection import select_model
from npu.sources.bundle import LocalFolder
from npu.tasks.audio.clips import Clip
from npu.tasks.audio.whisper import transcription
from npu.tasks.audio.whisper.model import Whisper, Window
from npu.tasks.audio.whisper.segments import spans_of
from npu.tasks.audio.whisper.settings import SpecialTokens, WhisperSettings
from npu.tasks.audio.whisper.tokens import allowed, loop_length
from npu.tasks.audio.whisper.transcription import Options, Transcription
from serving.tasks.audio import load_log_mel, load_resampler
from tests.support import audio
from tests.support.audio import IDS, LocalPlacer, noise, to_the_end, write_whisper
from tests.support.paths import REPOSITORY

FIRST_TIMESTAMP, END = IDS["notimestamps"] + 1, IDS["endoftext"]


def loaded(source):
    compiled, placer = open_model(source), LocalPlacer()
    settings = WhisperSettings.read(compiled.files)
    signals = load_resampler(placer, 16_000), load_log_mel(placer, settings.mel)
    whisper = Whisper(
        settings, *signals, *map(placer.place, [compiled, *compiled.companions.values()])
    )
    whisper.prepare()
    return whisper


def transcribed(whisper, seconds, **options):
    work = Transcription(whisper, Clip(noise(seconds), 16_000), Options(**options))
    to_the_end(work.steps(held_clusters(os.environ)[0]))
    return work


@pytest.mark.parametrize("form", ["merged", "unmerged", "external data", "stcm", "format 4"])
def test_each_step_gives_the_logits_of_onnx_runtime(tmp_path, form):
    plain = write_whisper(tmp_path / "plain", merged=False)
    source = write_whisper(tmp_path / "model", merged=form != "unmerged", graphs="onnx")
    for path in source.glob("onnx/*.onnx") if form == "external data" else ():
        onnx.save(onnx.load(path), path, save_as_external_data=True, location=f"{path.name}_data")
    if form == "stcm":
        npu.compile(source).save(source := tmp_path / "whisper.stcm")
    if form == "format 4":
        source = REPOSITORY / "tests/formats/whisper-4.stcm"
    names = ("encoder_model", "decoder_model", "decoder_with_past_model")
    encoder, first, later = (onnxruntime.InferenceSession(plain / f"{x}.onnx") for x in names)
    generator = np.random.default_rng(0)
    features = np.float32(generator.normal(0, 0.3, (1, audio.BANDS, 2 * audio.POSITIONS)))
    state = {"encoder_hidden_states": encoder.run(None, {"input_features": features})[0]}
    with ExitStack() as tensors:
        on_card = DeviceTensor(held_clusters(os.environ)[0], DType.FP32, features.shape, features)
        window = Window(loaded(source), on_card, tensors)
        window.logits(7, 0), window.logits(8, 1)  # These are forgotten.
        for position, token in enumerate(generator.integers(0, 256, audio.MAX_TOKENS)):
            session = later if position else first
            logits, *presents = session.run(None, {"input_ids": [[token]], **state})
            state = dict(zip((x.name for x in later.get_inputs()[1:]), presents, strict=True))
            np.testing.assert_allclose(window.logits(token, position), logits[0, 0], atol=1e-4)


def test_the_checksum_covers_the_decoder(tmp_path):
    def checksum():
        hashed = HashedModel.read(select_model(LocalFolder(tmp_path)))
        hashed.close()
        return hashed.sha256()

    path, before = write_whisper(tmp_path) / "decoder_model_merged.onnx", checksum()
    model = onnx.load(path)
    model.doc_string = "changed"
    onnx.save(model, path)
    assert checksum() != before


@pytest.mark.parametrize(
    "name", ["encoder_model.onnx", "decoder_with_past_model.onnx", "generation_config.json"]
)
def test_a_missing_file_is_named(tmp_path, name):
    (write_whisper(tmp_path, merged=False) / name).unlink()
    with pytest.raises(ModelError, match=f"{name}.*optimum-cli export onnx"):
        open_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("config.json", f": {audio.MAX_TOKENS}", ": 64", "do not suit its settings"),
        ("config.json", f": {audio.VOCABULARY}", ": 999", "vocab_size"),
        ("preprocessor_config.json", f": {audio.BANDS}", ": 80", "do not suit its settings"),
        ("preprocessor_config.json", "{", '{"dither": 0.1,', "dither"),
        ("generation_config.json", f": {END}", ": 9999", "not in the vocabulary"),
        ("generation_config.json", '{"eos', '{"repetition_penalty": 2, "eos', "repetition_penalty"),
        ("generation_config.json", '{"eos', '{"language": "welsh", "eos', 'language "cy"'),
    ],
)
def test_settings_that_do_not_suit_the_graphs_are_refused(tmp_path, name, old, new, message):
    path = write_whisper(tmp_path) / name
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ModelError, match=message):
        loaded(tmp_path)


@pytest.fixture
def script(monkeypatch):
    """Puts `choose(tokens so far)`, which gives some tokens' logits, in place of the decoder."""

    def use(choose):
        fed = []

        def logits(token, position):
            fed[position:] = [token]
            result = np.full(audio.VOCABULARY, -50, np.float32)
            chosen = choose(fed)
            result[list(chosen)] = list(chosen.values())
            return result

        monkeypatch.setattr(transcription, "Window", lambda *_: SimpleNamespace(logits=logits))
        return fed

    return use


def roomy(folder, **generation):
    whisper = loaded(write_whisper(folder, **generation))
    object.__setattr__(whisper.settings, "max_tokens", 448)
    return whisper


def test_a_loop_is_decoded_again_at_a_higher_temperature_or_else_cut(tmp_path, script):
    whisper = roomy(tmp_path)
    script(lambda _: {5: 0, END: -3})
    (segment,) = transcribed(whisper, 1).segments
    assert 0 < segment.window.temperature < 1
    assert not segment.window.has_looped
    assert transcribed(whisper, 1).segments == [segment]
    script(lambda fed: {5 + len(fed) % 3: 0})
    (segment,) = transcribed(whisper, 1).segments
    assert (segment.tokens, segment.window.temperature) == ([6, 7, 5], 1)


def test_a_few_repeats_are_no_loop():
    assert not loop_length([1] * 95)
    assert not loop_length([*range(40)] * 7)
    assert loop_length([99, *[*range(40)] * 8]) == 7 * 40


def test_windows_that_hardly_advance_are_bounded(tmp_path, script):
    whisper, stamps = (
        roomy(tmp_path),
        [FIRST_TIMESTAMP, 5, FIRST_TIMESTAMP + 1, FIRST_TIMESTAMP + 1],
    )
    script(lambda fed: {[END, END, END, *stamps, END][len(fed)]: 0})
    seeks = [each.seek for each in transcribed(whisper, 10, language="en").segments]
    assert seeks[:3] == [0, 2, 4]
    assert len(seeks) <= 41
    assert seeks[-1] >= 800


def test_an_unsure_window_that_has_no_speech_is_dropped(tmp_path, script):
    whisper, unsure = roomy(tmp_path), dict.fromkeys([*range(20), END], 0)
    for no_speech, count in ((9, 0), (0, 1)):
        script(lambda fed, x=no_speech: unsure | {IDS["nospeech"]: x, END: len(fed) - 6})
        assert len(transcribed(whisper, 1).segments) == count


def test_an_english_only_model_gets_no_language_or_task(tmp_path, script):
    whisper, fed = roomy(tmp_path, is_multilingual=False), script(lambda _: {END: 0, 5: -1})
    assert transcribed(whisper, 1, prompt=[9]).language == "en"
    assert fed == [IDS["startofprev"], 9, IDS["startoftranscript"], IDS["notimestamps"], 5]


@pytest.mark.parametrize(
    "generation",
    [
        {"language": "French", "forced_decoder_ids": [[1, IDS["en"]]], "num_beams": 1},
        {"language": "<|fr|>", "return_timestamps": True},
        {"forced_decoder_ids": [[1, IDS["fr"]], [2, IDS["transcribe"]]]},
    ],
)
def test_a_fine_tuned_model_has_its_own_defaults(tmp_path, script, generation):
    whisper, fed = roomy(tmp_path, **generation), script(lambda _: {END: 0, IDS["en"]: -1})
    assert transcribed(whisper, 1).language == "fr"
    assert fed[1] == IDS["fr"]
    assert (IDS["notimestamps"] in fed) != generation.get("return_timestamps", False)
    assert transcribed(whisper, 1, language="en").language == "en"


@pytest.mark.model
def test_timestamps_and_segments_follow_the_rules_of_transformers():
    import torch
    from transformers.generation import WhisperTimeStampLogitsProcessor
    from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

    special, generator = SpecialTokens(5, 6, 7, max_initial_timestamp_index=3), random.Random(0)
    config = {"no_timestamps_token_id": 7, "eos_token_id": 5, "max_initial_timestamp_index": 3}
    rules = WhisperTimeStampLogitsProcessor(SimpleNamespace(**config), begin_index=0)
    for _ in range(200):
        tokens = []
        for _ in range(generator.randint(1, 12)):
            logits = np.float32([generator.gauss(3 * (n < 5), 2) for n in range(60)])
            scores = allowed(logits, tokens, special, timed=True)
            expected = rules(torch.tensor([tokens], dtype=int), torch.tensor(logits[None]))
            np.testing.assert_array_equal(scores, expected[0])
            tokens.append(int(scores.argmax()))
        arguments = ([None], torch.zeros(1), 8, [99], 1, 1, 1, 0, 0, False, torch.zeros(1, 1))
        segments, offset = WhisperGenerationMixin._retrieve_segment(
            torch.tensor(tokens), *arguments
        )
        spans, following = spans_of(tokens, 8)
        assert [(x.tokens, x.start, 99 if x.end is None else x.end) for x in spans] == [
            (x["tokens"].tolist(), x["start"], x["end"]) for x in segments
        ]
        assert (99 if following is None else following) == offset
