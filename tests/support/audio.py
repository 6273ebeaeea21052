"""Audio files, and a tiny Whisper with random weights in each of the forms that optimum exports."""

import io
import json
from contextlib import closing

import numpy as np
import onnx
import soundfile
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from npu.runtime.load import load_model
from npu.tasks.audio.clips import decode_clip

WINDOW_S, BANDS, POSITIONS, MAX_TOKENS = 2, 8, 100, 32
LAYERS, HEADS, SIZE = 2, 2, 8
WIDTH = HEADS * SIZE
_SPECIAL = (
    "endoftext startoftranscript en fr translate transcribe startofprev nospeech notimestamps"
)
IDS = {name: 256 + number for number, name in enumerate(_SPECIAL.split())}
VOCABULARY = IDS["notimestamps"] + POSITIONS + 2
_PASTS = [
    f"{layer}.{kind}.{part}"
    for layer in range(LAYERS)
    for kind in ("decoder", "encoder")
    for part in ("key", "value")
]


def noise(seconds, rate=16_000, channels=1, seed=0):
    """It swells and fades, so that no two windows are alike."""
    frames = round(seconds * rate)
    swell = np.sin(np.arange(frames) / rate * 7)[:, None]
    return np.float32(np.random.default_rng(seed).uniform(-0.5, 0.5, (frames, channels)) * swell)


def encoded(samples, rate=16_000, kind="WAV", **options):
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind, **options)
    return file.getvalue()


def decoded(data):
    return decode_clip(data, lambda *_: None)


def to_the_end(steps):
    with closing(steps):
        try:
            while True:
                next(steps)
        except StopIteration as end:
            return end.value


class LocalPlacer:
    """Loads a task's graphs in this process."""

    def load_graph(self, build, *arguments):
        return self.place(build(*arguments))

    def place(self, compiled):
        (model := load_model(compiled, threads=1)).warm()
        return model


class _Nodes:
    def __init__(self, weights, prefix=""):
        self.nodes, self._weights, self._prefix = [], weights, prefix

    def op(self, kind, *inputs, output="", **attributes):
        output = output or f"{self._prefix}t{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def ints(self, *values):
        return self.op("Constant", value_ints=values)

    def weight(self, name, rows=WIDTH, columns=WIDTH, scale=0.5):
        values = np.random.default_rng(list(name.encode())).normal(0, scale, (rows, columns))
        self._weights[name] = numpy_helper.from_array(np.float32(values), name)
        return name

    def heads(self, x, name):
        projected = self.op("MatMul", x, self.weight(name))
        split = self.op("Reshape", projected, self.ints(0, 0, HEADS, SIZE))
        return self.op("Transpose", split, perm=[0, 2, 1, 3])


def _tensor(name, *shape, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape or None)


def _decoder(weights, has_past, prefix=""):
    """Its nodes and outputs. As in the first exports, it has no causal mask."""
    g, presents = _Nodes(weights, prefix), {}
    x = g.op("Gather", g.weight("tokens", VOCABULARY, scale=1), "input_ids")
    start = (
        g.op("Shape", "past_key_values.0.decoder.key", start=2, end=3) if has_past else g.ints(0)
    )
    end = g.op("Add", start, g.op("Shape", "input_ids", start=1))
    x = g.op("Add", x, g.op("Slice", g.weight("positions", MAX_TOKENS, scale=1), start, end))
    for key, value in zip(_PASTS[::2], _PASTS[1::2], strict=True):
        for name in (key, value):
            past = f"past_key_values.{name}"
            if "encoder" in name:
                presents[name] = past if has_past else g.heads("encoder_hidden_states", name)
            else:
                new = g.heads(x, name)
                presents[name] = g.op("Concat", past, new, axis=2) if has_past else new
        keys = g.op("Transpose", presents[key], perm=[0, 1, 3, 2])
        scores = g.op("Softmax", g.op("MatMul", g.heads(x, f"{key}.query"), keys))
        mixed = g.op("Transpose", g.op("MatMul", scores, presents[value]), perm=[0, 2, 1, 3])
        x = g.op("Tanh", g.op("Add", x, g.op("Reshape", mixed, g.ints(0, 0, WIDTH))))
    results = {"logits": g.op("MatMul", x, g.weight("head", WIDTH, VOCABULARY, scale=2))}
    results |= {f"present.{name}": each for name, each in presents.items()}
    return g.nodes, [_tensor(g.op("Identity", x, output=prefix + k)) for k, x in results.items()]


def _save(path, nodes, inputs, outputs, weights):
    graph = helper.make_graph(nodes, "whisper", inputs, outputs, weights.values())
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path)


def _write_graphs(folder, merged):
    g = _Nodes(weights := {})
    frames = g.op("Transpose", "input_features", perm=[0, 2, 1])
    pairs = g.op("Reshape", frames, g.ints(0, POSITIONS, 2 * BANDS))
    g.op("MatMul", pairs, g.weight("mix", 2 * BANDS), output="last_hidden_state")
    features = _tensor("input_features", "batch", BANDS, 2 * POSITIONS)
    _save(
        folder / "encoder_model.onnx", g.nodes, [features], [_tensor("last_hidden_state")], weights
    )
    tokens = _tensor("input_ids", "batch", "tokens", kind=TensorProto.INT64)
    hidden = _tensor("encoder_hidden_states", "batch", "frames", WIDTH)
    pasts = [_tensor(f"past_key_values.{x}", "batch", HEADS, x.split(".")[1], SIZE) for x in _PASTS]
    nodes, outputs = _decoder(weights := {}, has_past=False)
    if not merged:
        _save(folder / "decoder_model.onnx", nodes, [tokens, hidden], outputs, weights)
        nodes, outputs = _decoder(weights := {}, has_past=True)
        _save(folder / "decoder_with_past_model.onnx", nodes, [tokens, *pasts], outputs, weights)
        return
    arms = {}
    for name, has_past in (("then_branch", True), ("else_branch", False)):
        nodes, results = _decoder(weights, has_past, name)
        arms[name] = helper.make_graph(nodes, name, [], results)
    choice = helper.make_node("If", ["use_cache_branch"], [x.name for x in outputs], **arms)
    inputs = [tokens, hidden, *pasts, _tensor("use_cache_branch", 1, kind=TensorProto.BOOL)]
    _save(folder / "decoder_model_merged.onnx", [choice], inputs, outputs, weights)


def write_whisper(folder, merged=True, graphs="", **generation):
    """`graphs` is the folder of its ONNX files. `generation` changes generation_config.json."""
    (folder / graphs).mkdir(parents=True, exist_ok=True)
    _write_graphs(folder / graphs, merged)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokeniser = Tokenizer(models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    tokeniser.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokeniser.decoder = decoders.ByteLevel()
    tokeniser.add_special_tokens([f"<|{name}|>" for name in IDS])
    tokeniser.post_processor = processors.TemplateProcessing(
        single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", IDS["endoftext"])]
    )
    tokeniser.save(str(folder / "tokenizer.json"))
    lengths = {"max_source_positions": POSITIONS, "max_target_positions": MAX_TOKENS}
    settings = {
        "config": {"model_type": "whisper", "vocab_size": VOCABULARY, **lengths},
        "preprocessor_config": {"feature_size": BANDS, "chunk_length": WINDOW_S},
        "generation_config": {
            "eos_token_id": IDS["endoftext"],
            "decoder_start_token_id": IDS["startoftranscript"],
            "no_timestamps_token_id": IDS["notimestamps"],
            "lang_to_id": {f"<|{code}|>": IDS[code] for code in ("en", "fr")},
            "task_to_id": {task: IDS[task] for task in ("transcribe", "translate")},
            "suppress_tokens": [*IDS.values()][1:-1],
            "begin_suppress_tokens": [IDS["endoftext"]],
            "max_initial_timestamp_index": 10,
            **generation,
        },
    }
    for name, values in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return folder
