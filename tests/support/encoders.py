"""Small text encoders, and `TextEncoder` on them."""

import numpy as np
import onnx
from onnx import numpy_helper

from npu.runtime.load import load_model
from npu.runtime.loading.models import open_model
from npu.tasks.text.encoder import Text, TextEncoder

VOCABULARY, WIDTH, POSITIONS = 50, 32, 600


def tiny_encoder(
    ids="int64[batch, length]",
    mask="int64[batch, length]",
    mix="y = Identity(x)",
    positions=POSITIONS,
):
    """One layer of attention. `mix` makes `y` of the embeddings `x`."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        encoder ({ids} input_ids, {mask} attention_mask, {ids} token_type_ids, {ids} position_ids)
            => (float[?, ?, {WIDTH}] states, float[?, {WIDTH}] first)
        <int64[4] heads = {{0, 0, 2, -1}}, int64[3] joined = {{0, 0, -1}}, int64[2] axes = {{1, 2}},
         float one = {{1}}, float far = {{-10000}}, int64 zero = {{0}}> {{
            a = Gather(words, input_ids)
            b = Gather(types, token_type_ids)
            c = Gather(positions, position_ids)
            x = Sum(a, b, c)
            {mix}
            q0 = MatMul(y, wq)  q1 = Reshape(q0, heads)  q = Transpose<perm=[0, 2, 1, 3]>(q1)
            k0 = MatMul(y, wk)  k1 = Reshape(k0, heads)  k = Transpose<perm=[0, 2, 3, 1]>(k1)
            v0 = MatMul(y, wv)  v1 = Reshape(v0, heads)  v = Transpose<perm=[0, 2, 1, 3]>(v1)
            m0 = Cast<to=1>(attention_mask)  m1 = Sub(one, m0)  m2 = Mul(m1, far)
            m = Unsqueeze(m2, axes)
            s0 = MatMul(q, k)  s1 = Add(s0, m)  s = Softmax(s1)
            o0 = MatMul(s, v)  o1 = Transpose<perm=[0, 2, 1, 3]>(o0)  o2 = Reshape(o1, joined)
            o3 = MatMul(o2, wo)  o = Add(o3, y)
            states = LayerNormalization(o, scale)
            f0 = Gather<axis=1>(states, zero)  f1 = MatMul(f0, wq)  first = Tanh(f1)
        }}""")
    rng = np.random.default_rng(0)
    shapes = {"words": (VOCABULARY, WIDTH), "types": (2, WIDTH), "positions": (positions, WIDTH)}
    shapes |= dict.fromkeys(("wq", "wk", "wv", "wo"), (WIDTH, WIDTH))
    for name, shape in (shapes | {"scale": (WIDTH,), "filter": (WIDTH, WIDTH, 3)}).items():
        values = np.float32(rng.normal(0, 0.3, shape))
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def text_encoder(model, settings, **options):
    def place(compiled, shared_bytes):
        placed = load_model(compiled, threads=1)
        placed.warm()
        return placed

    compiled = open_model(model, **options)
    return TextEncoder(compiled, place(compiled, 0), settings, place)


def random_texts(lengths, seed=0, vocabulary=VOCABULARY):
    rng = np.random.default_rng(seed)
    return [
        Text(rng.integers(3, vocabulary, n).tolist(), rng.integers(0, 2, n).tolist())
        for n in lengths
    ]


def alone(session, text, output, first_position=0):
    """What ONNX Runtime gives for this text by itself."""
    length = len(text.ids)
    rows = {
        "input_ids": text.ids,
        "token_type_ids": text.type_ids or [0] * length,
        "attention_mask": [1] * length,
        "position_ids": range(first_position, first_position + length),
    }
    feeds = {
        each.name: np.array([rows[each.name]], each.type[7:-1].replace("float", "float32"))
        for each in session.get_inputs()
    }
    return session.run([output], feeds)[0][0]
