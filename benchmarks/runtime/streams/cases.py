"""The models and their streams of requests, for the sessions of any runtime.

    sessions = [npu.InferenceSession(path) for path in SMOLLM2.paths()]
    for outputs in SMOLLM2.play(sessions, SMOLLM2.inputs(SMOLLM2.count)):
        ...

Models are downloaded or exported on first use, and cached outside the repository.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.runtime.streams import decoding, inputs, models
from benchmarks.runtime.streams.inputs import SIZES
from benchmarks.support.optimum_exports import detr_without_timm
from tests.support import published
from tests.support.exports import exported, optimum_export
from tests.support.onnx_models import TOLERANCE, normal

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_CHAT = (
    "<|im_start|>user\nExplain how a lighthouse works, and why ships need it.<|im_end|>\n"
    "<|im_start|>assistant\n"
)
_TRANSLATION = f"translate English to German: {' '.join(published.SENTENCES[2:4])}"
_PEER_ROWS = 32
# The speech models magnify rounding. ONNX Runtime's own answers move by up to 9e-5 for Piper, and
# 3e-5 for wav2vec2, when its graph rewrites are turned off.
_SPEECH_TOLERANCE = 1e-3


def one_at_a_time(sessions, requests):
    (session,) = sessions
    for feeds in requests:
        yield session.run(None, feeds)


def in_small_batches(sessions, requests):
    """ONNX Runtime keeps whole attention matrices, which are 3 GiB each at 256 x 512."""
    for feeds in requests:
        starts = range(0, len(feeds["input_ids"]), _PEER_ROWS)
        parts = ({name: x[n : n + _PEER_ROWS] for name, x in feeds.items()} for n in starts)
        yield list(map(np.concatenate, zip(*one_at_a_time(sessions, parts), strict=True)))


@dataclass(frozen=True)
class Case:
    """`inputs(count)` is a list of feeds, or a decoder's prompt. `title` says what is counted.

    The stream is played once for each of `bars`: the most that its time may be over ONNX
    Runtime's, or None.
    """

    title: str
    count: int
    paths: Callable
    inputs: Callable
    bars: tuple
    play: Callable = one_at_a_time
    peer_play: Callable | None = None
    tolerance: float = TOLERANCE["fp32"]
    callers: int = 0  # Through the daemon, if there are any.

    @property
    def name(self):
        return self.title.format(self.count)


def _smollm2():
    return optimum_export("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past")


def _flan_t5():
    return optimum_export("google/flan-t5-small", "text2text-generation-with-past")


def _flan_t5_paths(*decoders):
    return [_flan_t5() / f"{name}.onnx" for name in ("encoder_model", *decoders)]


def _optimum_paths(*arguments):
    return [optimum_export(*arguments) / "model.onnx"]


def _random_paths(name):
    return [exported(name, models.__name__)]


MINILM = Case(
    "MiniLM, {} paragraphs",
    150,
    lambda: [published.minilm_path()],
    inputs.minilm_paragraphs,
    bars=(1.25, 1.0),
)
DAEMON = replace(MINILM, title="MiniLM, {} paragraphs, daemon", bars=(1.4, 1.4), callers=8)
SMOLLM2 = Case(
    "SmolLM2-135M, {} tokens",
    64,
    lambda: [_smollm2() / "model.onnx"],
    lambda steps: decoding.prompt(_smollm2(), _CHAT, steps),
    bars=(1.1,),
    play=decoding.decoder_only,
)
FLAN_T5 = Case(
    "flan-t5-small, two decoders, {} tokens",
    64,
    partial(_flan_t5_paths, "decoder_model", "decoder_with_past_model"),
    lambda steps: decoding.prompt(_flan_t5(), _TRANSLATION, steps),
    bars=(1.1,),
    play=decoding.encoder_decoder,
)
FLAN_T5_MERGED = replace(
    FLAN_T5,
    title="flan-t5-small, merged decoder, {} tokens",
    paths=partial(_flan_t5_paths, "decoder_model_merged"),
)
RESNET = Case(
    "ResNet-50, {} images",
    SIZES,
    partial(_optimum_paths, published.RESNET50, "image-classification"),
    partial(inputs.images, 160, 640),
    bars=(1.5,),
)
DETR = Case(
    "DETR, {} images",
    SIZES,
    partial(_optimum_paths, "facebook/detr-resnet-50", "object-detection", detr_without_timm),
    partial(inputs.images, 400, 900),
    bars=(1.5,),
)
WAV2VEC2 = Case(
    "wav2vec2, {} clips",
    SIZES,
    partial(_optimum_paths, "facebook/wav2vec2-base-960h", "automatic-speech-recognition"),
    inputs.clips,
    bars=(1.5,),
    tolerance=_SPEECH_TOLERANCE,
)
PIPER = Case(
    "Piper, {} sentences",
    SIZES,
    lambda: [hf_hub_download(published.PIPER, _VOICE)],
    partial(inputs.piper_sentences, _VOICE),
    bars=(1.5,),
    tolerance=_SPEECH_TOLERANCE,
)
MINILM_64 = Case("MiniLM, {} x 512", 64, MINILM.paths, inputs.minilm_batch, bars=(1.3,))
MINILM_256 = replace(
    MINILM_64,
    title=f"MiniLM, {{}} x 512 (ONNX Runtime by {_PEER_ROWS} rows)",
    count=256,
    bars=(None,),
    peer_play=in_small_batches,
)
LSTM = Case(
    "LSTM, {:,} steps",
    10_000,
    partial(_random_paths, "random_lstm"),
    partial(inputs.sequence, models.UNITS),
    bars=(2, None),
)
GRU = replace(LSTM, title="GRU, {:,} steps", paths=partial(_random_paths, "random_gru"))

STREAMS = (
    *(MINILM, DAEMON, SMOLLM2, FLAN_T5, FLAN_T5_MERGED, RESNET, DETR, WAV2VEC2, PIPER),
    *(MINILM_64, MINILM_256, LSTM, GRU),
)


def _transformer(name, width):
    return Case(
        f"A transformer of width {width}",
        16,
        partial(_random_paths, name),
        lambda tokens: [{"x": normal(1, tokens, width)}],
        bars=(None, None),
    )


# These are timed up to a first answer, less the time of a second.
MINILM_LOADING = replace(MINILM, title="MiniLM", count=1, bars=(None, None))
NARROW = _transformer("narrow_transformer", models.NARROW)
WIDE = _transformer("wide_transformer", models.WIDE)
