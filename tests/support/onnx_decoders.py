"""Tiny ONNX decoders in optimum's and onnxruntime-genai's conventions, and runs of their steps."""

import json
import os
from itertools import count

import numpy as np
import onnx
from onnx import TensorProto, helper

from npu.compiler.decoding.chunks import blocks_for
from npu.hardware.access.holder import held_clusters
from npu.runtime.decoding import Chunk, allocate_cache, run_step
from tests.support.checkpoints import CONTEXT_LENGTH, VOCABULARY, write_checkpoint
from tests.support.onnx_models import ModelBuilder, normal

LAYERS, HEADS, KV_HEADS, SIZE = 2, 4, 2, 16
WIDTH = HEADS * SIZE
PARTS = [(layer, kind) for layer in range(LAYERS) for kind in ("key", "value")]
PASTS = [f"past_key_values.{layer}.{kind}" for layer, kind in PARTS]
OUTPUTS = ["logits", *(f"present.{layer}.{kind}" for layer, kind in PARTS)]
_END = 2**63 - 1


class _Writer:
    """Writes the layers. In a branch, `m` is the builder of that subgraph."""

    def __init__(self, m, dtype):
        self.m, self.dtype, self._seeds = m, dtype, count()

    def weights(self, *shape):
        return normal(*shape, seed=next(self._seeds), scale=min(shape) ** -0.5).astype(self.dtype)

    def dense(self, x, columns):
        return self.m.MatMul(x, self.weights(WIDTH, columns))

    def length(self, x, axis):
        return self.m.Gather(self.m.Shape(x), axis)

    def head(self, x):
        logits = self.m.Add(self.dense(x, VOCABULARY), self.weights(VOCABULARY))
        return self.m.Mul(self.m.Tanh(logits), self.dtype(4))


def plain_decoder(
    dtype=np.float32, *, mask="causal", positions=True, merged=False, kept=False, edit=None
):
    """Attention in standard operators. `mask` is causal, window, table, padding or none.

    `edit(m, x)` changes the hidden state before the last product.
    """
    m = ModelBuilder()
    _declare_inputs(m, dtype, SIZE, positions)
    if kept:
        m.input("num_logits_to_keep", [], np.int64)

    def write(m, has_past=True):
        w = _Writer(m, dtype)
        tokens = w.length("input_ids", 1)
        past = w.length(PASTS[0], 2) if has_past else m.Identity(0)
        queries = m.Range(past, total := m.Add(past, tokens), 1)
        x = m.Gather(w.weights(VOCABULARY, WIDTH), "input_ids")
        places = "position_ids" if positions else queries
        x = m.Add(x, m.Gather(w.weights(CONTEXT_LENGTH, WIDTH), places))
        visible, presents = _visible(m, mask, queries, past, total), []
        for pasts in zip(PASTS[::2], PASTS[1::2], strict=True):
            both = [_by_head(m, w.dense(x, KV_HEADS * SIZE), KV_HEADS) for _ in pasts]
            if has_past:
                both = [m.Concat(*pair, axis=2) for pair in zip(pasts, both, strict=True)]
            presents += both
            key, value = (m.Tile(each, [1, HEADS // KV_HEADS, 1, 1]) for each in both)
            query = _by_head(m, w.dense(x, WIDTH), HEADS)
            scores = m.MatMul(query, m.Transpose(key, perm=[0, 1, 3, 2]))
            weights = m.Softmax(m.Where(visible, scores, np.finfo(dtype).min))
            mixed = m.Transpose(m.MatMul(weights, value), perm=[0, 2, 1, 3])
            x = m.Add(x, w.dense(m.Reshape(mixed, [0, 0, WIDTH]), WIDTH))
        if kept:
            x = m.Slice(x, m.Unsqueeze(m.Neg("num_logits_to_keep"), [0]), [_END], [1])
        return [w.head(edit(m, x) if edit else x), *presents]

    if not merged:
        return _finished(m, write(m))
    arms = {"then_branch": m.subgraph(write), "else_branch": m.subgraph(lambda m: write(m, False))}
    return _finished(m, m.If(m.input("use_cache_branch", [1], bool), outputs=len(OUTPUTS), **arms))


def _visible(m, kind, queries, past, total):
    given = m.Unsqueeze(m.Cast("attention_mask", to=TensorProto.BOOL), [1, 2])
    back = m.Sub(m.Unsqueeze(queries, [1]), m.Range(0, total, 1))
    causal = m.GreaterOrEqual(back, 0)
    if kind == "table":  # As GPT-2's.
        starts, ends = ([m.Unsqueeze(x, [0]) for x in pair] for pair in ((past, 0), (total, total)))
        table = np.tri(CONTEXT_LENGTH, dtype=bool)
        causal = m.Slice(table, m.Concat(*starts, axis=0), m.Concat(*ends, axis=0))
    if kind == "window":
        causal = m.And(causal, m.Less(back, 9))
    if kind == "padding":  # As in a graph that was traced with one token.
        return m.Expand(given, m.Shape(back))
    return causal if kind == "none" else m.And(given, causal)


def _by_head(m, x, heads):
    return m.Transpose(m.Reshape(x, [0, 0, heads, SIZE]), perm=[0, 2, 1, 3])


def grouped_decoder(dtype=np.float32, *, packed=True, positions=False, sink=False, **attributes):
    """As onnxruntime-genai's builder writes one. `attributes` are GroupQueryAttention's."""
    m = ModelBuilder()
    _declare_inputs(m, dtype, "kv_cache_dim", positions)
    w, edit = _Writer(m, dtype), attributes.pop("edit", None)
    last = m.Cast(m.Sub(m.ReduceSum("attention_mask", [1], keepdims=0), 1), to=TensorProto.INT32)
    total = m.Cast(w.length("attention_mask", 1), to=TensorProto.INT32)
    angles = np.outer(np.arange(CONTEXT_LENGTH), 0.5 ** np.arange(SIZE // 2))
    tables = [f(angles).astype(dtype) for f in (np.cos, np.sin)]
    x, presents = m.Gather(w.weights(VOCABULARY, WIDTH), "input_ids"), []
    attributes = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": 1} | attributes
    for pasts in zip(PASTS[::2], PASTS[1::2], strict=True):
        widths = [WIDTH, KV_HEADS * SIZE, KV_HEADS * SIZE]
        heads = [w.dense(x, sum(widths)), "", ""] if packed else [w.dense(x, n) for n in widths]
        more = ["position_ids" * positions, "", w.weights(HEADS) if sink else ""]
        operands = (*heads, *pasts, last, total, *tables, *more)
        y, *both = m.GroupQueryAttention(*operands, outputs=3, domain="com.microsoft", **attributes)
        x, presents = m.Add(x, w.dense(y, WIDTH)), presents + both
    model = _finished(m, [w.head(edit(m, x) if edit else x), *presents])
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def _declare_inputs(m, dtype, head_size, positions):
    m.input("input_ids", ["batch", "sequence"], np.int64)
    m.input("attention_mask", ["batch", "past + sequence"], np.int64)
    if positions:
        m.input("position_ids", ["batch", "sequence"], np.int64)
    for name in PASTS:
        m.input(name, ["batch", KV_HEADS, "past", head_size], dtype)


def _finished(m, results):
    model = m.build(*OUTPUTS)
    pairs = zip(results, OUTPUTS, strict=True)
    model.graph.node.extend(helper.make_node("Identity", [x], [name]) for x, name in pairs)
    return model


def write_decoder(folder, model, name="model.onnx", **genai):
    """A folder with the model and a tokeniser. `genai` is the decoder in genai_config.json."""
    (write_checkpoint(folder) / "model.safetensors").unlink()
    (folder / name).parent.mkdir(exist_ok=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, folder / name, save_as_external_data=True, location="weights")
    if genai:
        settings = {"context_length": CONTEXT_LENGTH, "decoder": genai | {"filename": name}}
        (folder / "genai_config.json").write_text(json.dumps({"model": settings}))
        (folder / "config.json").unlink()
    return folder


def oracle_logits(session, tokens, head_size=SIZE):
    """ONNX Runtime's logits for one whole sequence, with no past and no padding."""
    feeds = {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, len(tokens)), np.int64),
        "position_ids": np.arange(len(tokens))[None],
        "use_cache_branch": np.array([False]),
        "num_logits_to_keep": np.array(0),
    }
    for each in session.get_inputs():
        if each.name not in feeds:
            dtype = np.float16 if each.type == "tensor(float16)" else np.float32
            feeds[each.name] = np.zeros((1, each.shape[1], 0, head_size), dtype)
    feeds = {each.name: feeds[each.name] for each in session.get_inputs()}
    return session.run(["logits"], feeds)[0][0].astype(np.float32)


def logits_in_shared_steps(model, decoder, sequences, lengths, seed=0):
    """Each sequence's logits, from blocks that are in no order and were full of NaNs.

    Each is first run alone, in two chunks. Then all add `lengths` tokens together, in turn.
    """
    counts = [blocks_for(len(each)) for each in sequences]
    order = np.random.default_rng(seed).permutation(sum(counts)) + 1  # Block 0 is nobody's.
    tables = [each.tolist() for each in np.split(order, np.cumsum(counts)[:-1])]
    cache = allocate_cache(held_clusters(os.environ)[0], decoder, sum(counts) + 1)
    cache.data[...] = np.nan
    found, starts = [[] for _ in sequences], [0] * len(sequences)

    def run(numbers, length):
        parts = [(sequences[n][starts[n] :][:length], starts[n], tables[n]) for n in numbers]
        logits = run_step(model, cache, [Chunk(*each, length) for each in parts])
        for number, own in zip(numbers, np.split(logits.copy(), len(numbers)), strict=True):
            found[number].append(own)
            starts[number] += length

    for number, tokens in enumerate(sequences):
        alone = len(tokens) - sum(lengths)
        for length in filter(None, (alone // 2, alone - alone // 2)):
            run([number], length)
    for length in lengths:
        run(range(len(sequences)), length)
    return list(map(np.concatenate, found))
