"""ONNX Runtime's attention operators, with seeded choices of their attributes and inputs."""

import numpy as np
import pytest

import npu
from npu.errors import InputError, ModelError
from npu.hardware.spec import STCP920
from npu.isa.looped.program import Attention
from tests.support.contrib_operators import DOMAIN, assert_alike, built, check, run, single
from tests.support.onnx_models import ModelBuilder, normal, oracle
from tests.support.operator_checks import Choices


def padding_mask(c, batch, queries, keys):
    ends = np.int32(c.integers(1, keys, batch))
    starts = np.int32([c.integers(0, end - 1) for end in ends])
    raw = np.int32(np.arange(keys) < ends[:, None])
    return c.one_of(
        None,
        (ends, "b"),
        (raw, "b t"),
        (np.int32(c.integers(0, 1, (batch, queries, keys))) | raw[:, None], "b s t"),
        (np.r_[ends, np.zeros(2 * batch + 2, np.int32)], "m"),
        (np.r_[ends, starts], "m"),
    )


def attention_bias(c, batch, heads, queries, keys):
    return c.one_of(
        None,
        (normal(batch, heads, queries, keys, seed=7), f"b {heads} s t"),
        (normal(1, 1, queries, keys, seed=8), "1 1 s t"),
    )


@pytest.mark.parametrize("seed", range(12))
def test_attention(seed):
    c = Choices(seed)
    batch, length, past = c.integers(1, 3), c.integers(1, 5), c.one_of(None, None, 0, 3)
    keys, sizes = length + (past or 0), [8, 8, c.one_of(8, 12) if past is None else 8]
    case = single(
        "Attention",
        (normal(batch, length, 6), "b s 6"),
        normal(6, sum(sizes), seed=1, scale=0.5),
        normal(sum(sizes), seed=2),
        padding_mask(c, batch, length, keys),
        None if past is None else (normal(2, batch, 2, past, 4, seed=3), "2 b 2 p 4"),
        attention_bias(c, batch, 2, length, keys) if past is None else None,
        outputs=1 if past is None else 2,
        num_heads=2,
        qkv_hidden_sizes=sizes if sizes[2] != 8 else None,
        unidirectional=c.one_of(0, 1),
        scale=c.one_of(None, 0.3),
        mask_filter_value=c.one_of(-2.0, -3.4028234e38),
    )
    check(*case)


@pytest.mark.parametrize("per_column", [False, True])
def test_quantised_attention(per_column):
    c, shape = Choices(0), (24,) if per_column else ()
    case = single(
        "QAttention",
        (np.uint8(c.integers(0, 255, (2, 3, 8))), "b s 8"),
        np.int8(c.integers(-63, 63, (8, 24))),
        normal(24),
        (np.array(0.01, np.float32), ""),
        np.float32(c.integers(1, 9, shape)) / 500,
        (np.int32([5, 4]), "b"),
        (np.array(120, np.uint8), ""),
        np.int8(c.integers(-3, 3, shape)),
        (normal(2, 2, 2, 2, 4), "2 b 2 p 4"),
        outputs=2,
        num_heads=2,
        unidirectional=1,
    )
    check(*case)


@pytest.mark.parametrize("seed", range(12))
def test_multi_head_attention(seed):
    c = Choices(seed)
    batch, queries, count = c.integers(1, 3), c.integers(1, 4), c.integers(1, 5)
    form = ("plain", "past", "in heads")[seed % 3]
    past, width = 2 * (form == "past"), c.one_of(8, 12) if form == "plain" else 8
    new = [(normal(batch, count, n, seed=n + i), f"b l {n}") for i, n in enumerate((8, width))]
    if form == "in heads":
        new = [(normal(batch, 2, count, 4, seed=i), "b 2 l 4") for i in (1, 2)]
    mask = padding_mask(c, batch, queries, past + count)
    model, feeds = single(
        "MultiHeadAttention",
        (normal(batch, queries, 8), "b s 8"),
        *new,
        c.one_of(None, normal(16 + width, seed=3)),
        None if mask and len(mask[0]) == 2 * batch else mask,  # Only Attention takes starts.
        attention_bias(c, batch, 2, queries, past + count),
        *[(normal(batch, 2, past, 4, seed=i), "b 2 p 4") for i in (4, 5) if past],
        outputs=4 if past else 1,
        num_heads=2,
        unidirectional=c.one_of(0, 1),
    )
    model.graph.output[-1].type.tensor_type.elem_type = 1  # ONNX Runtime cannot infer that of qk.
    outputs, expected = run(model, feeds), oracle(model, feeds)
    assert_alike(*([np.maximum(x, -100) for x in each] for each in (outputs, expected)))


def test_a_buffer_takes_the_new_keys_after_the_given_length():
    new = [(normal(2, 1, 8, seed=i), "b 1 8") for i in range(3)]
    buffers = [(normal(2, 2, 6, 4, seed=i), "b 2 6 4") for i in (3, 4)]
    rest = None, None, None, *buffers, (np.int32([2]), "1")
    check(*single("MultiHeadAttention", *new, *rest, outputs=3, num_heads=2))


def test_causal_queries_in_padding_that_the_lowest_float_hides():
    hidden = float(np.finfo(np.float32).min)
    operands = [(normal(2, 3, 8, seed=i), "b s 8") for i in range(3)]
    mask = np.int32([[0, 0, 0], [0, 1, 1]]), "b s"
    attributes = {"num_heads": 2, "unidirectional": 1, "mask_filter_value": hidden}
    check(*single("MultiHeadAttention", *operands, None, mask, **attributes))


# ONNX Runtime has the next forms only on a GPU, so each is compared with one that it has on a CPU.


@pytest.mark.parametrize("packed", [2, 3])
def test_packed_heads_are_as_separate_ones(packed):
    parts, bias = [normal(2, 3, 8, seed=i) for i in range(3)], normal(24)
    joined = np.stack([x.reshape(2, 3, 2, 4) for x in parts[-packed:]], 3), f"b s 2 {packed} 4"
    operands = [joined, None] if packed == 3 else [parts[0], joined]
    outputs = run(*single("MultiHeadAttention", *operands, None, bias, num_heads=2))
    assert_alike(outputs, oracle(*single("MultiHeadAttention", *parts, bias, num_heads=2)))


def test_a_shared_buffer_and_a_square_mask_are_as_their_used_parts():
    first = (normal(2, 3, 8), "b s 8"), normal(8, 24, seed=1), normal(24)
    buffer, mask = normal(2, 2, 2, 7, 4), np.int32(normal(2, 1, 7, 7) > -1)
    rest = (mask, "b 1 7 7"), (buffer, "2 b 2 7 4"), None, (np.int32([2]), "1")
    settings = {"outputs": 2, "num_heads": 2}
    y, present = run(*single("Attention", *first, *rest, past_present_share_buffer=1, **settings))
    used = mask[:, 0, 2:5, :5], buffer[..., :2, :]
    assert_alike([y, present[..., :5, :]], oracle(*single("Attention", *first, *used, **settings)))
    np.testing.assert_array_equal(present[..., 5:, :], buffer[..., 5:, :])


def test_rotation_inside_attention_is_as_rotary_embedding_before_it():
    x, weights, past = normal(2, 3, 8), normal(8, 48, seed=1, scale=0.4), normal(2, 2, 2, 4, 8)
    operands = (x, "b s 8"), weights, None, None, (past, "2 b 2 p 8")
    settings = {"num_heads": 2, "rotary_embedding_dim": 4}
    outputs = run(*single("Attention", *operands, do_rotary=1, **settings))
    m, angles = ModelBuilder(), np.float32(np.arange(7)[:, None] / [1, 100])
    query, key, value = np.split(x @ weights, 3, axis=-1)
    query, key = (
        m.RotaryEmbedding(each, [4], np.cos(angles), np.sin(angles), domain=DOMAIN, **settings)
        for each in (query, key)
    )
    rest = value, "", "", "", *past
    y, *_ = m.MultiHeadAttention(query, key, *rest, outputs=3, num_heads=2, domain=DOMAIN)
    assert_alike(outputs, oracle(built(m, y), {}))


@pytest.mark.parametrize("seed", range(8))
def test_rotary_embedding(seed):
    c = Choices(seed)
    rotated = c.one_of(0, 4)
    angles = normal(9, rotated // 2 or 4)
    case = single(
        "RotaryEmbedding",
        c.one_of((normal(2, 3, 24), "b s 24"), (normal(2, 3, 3, 8), "b 3 s 8")),
        c.one_of((np.array([4]), "1"), (np.array(c.integers(0, 8, (2, 3))), "b s")),
        np.cos(angles),
        np.sin(angles),
        interleaved=seed % 2,
        rotary_embedding_dim=rotated,
        num_heads=3 if rotated else c.one_of(0, 3),
    )
    check(*case)


def grouped(queries, past, lengths, *rest, packed=False, key_heads=2, pairs=8, **attributes):
    """Four heads of 16 queries. `lengths` count each row's tokens, with those of this step."""
    batch, widths = len(lengths), (64, 16 * key_heads, 16 * key_heads)
    widths, angles = [sum(widths)] if packed else widths, normal(300, pairs)
    new = [(normal(batch, queries, n, seed=i), f"b s {n}") for i, n in enumerate(widths)]
    return single(
        "GroupQueryAttention",
        *[*new, None, None][:3],
        *[(normal(batch, key_heads, past, 16, seed=i), f"b {key_heads} p d") for i in (3, 4)],
        (np.int32(lengths) - 1, "b"),
        (np.int32([max(lengths)]), "1"),
        *(np.cos(angles), np.sin(angles), *rest),
        **{"outputs": 3, "num_heads": 4, "kv_num_heads": key_heads, "do_rotary": 1, **attributes},
    )


STEPS = {
    "padded prompt": (5, 0, [5, 2]),
    "prompt into a buffer": (3, 8, [2, 3]),
    "token": (1, 4, [3, 5]),
    "token into a buffer": (1, 8, [5, 3, 1]),
    "second prompt": (3, 4, [7]),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("step", STEPS)
def test_grouped_query_attention(step, seed):
    c, (queries, _, lengths) = Choices([seed, len(step)]), STEPS[step]
    batch, window, scores = len(lengths), c.one_of(-1, 2), c.one_of(0, 1, 2)
    case = grouped(
        *STEPS[step],
        c.one_of(None, (np.array(c.integers(0, 9, (batch, queries))), "b s")),
        attention_bias(c, batch, 4, queries, max(lengths)),
        c.one_of(None, normal(4)),
        packed=c.one_of(False, True),
        key_heads=c.one_of(1, 2, 4),
        outputs=4 if scores else 3,
        qk_output=scores,
        do_rotary=c.one_of(0, 1, 1),
        rotary_interleaved=c.one_of(0, 1),
        local_window_size=window,
        causal=1 if window > 0 else c.one_of(0, 1, 1),
        softcap=c.one_of(0.0, 1.5),
        smooth_softmax=c.one_of(0, 1),
        scale=c.one_of(None, 0.4),
    )
    outputs, expected = run(*case), oracle(*case)
    for y, _, _, *weights in (outputs, expected):
        for row, length in enumerate(lengths):  # The results for padding are unspecified.
            for each in (y, *weights):
                each[row, ..., length:, :] = 0
    assert_alike(outputs, expected)


def test_what_a_buffer_holds_after_a_rows_end_does_not_matter():
    model, feeds = grouped(1, 8, [5, 3])
    expected = oracle(model, feeds)
    for name in ("x3", "x4"):
        feeds[name][0, :, 4:] = feeds[name][1, :, 2:] = np.nan
    assert_alike(run(model, feeds), expected)


def test_norms_of_queries_and_keys_precede_the_rotation():
    weights = normal(16, seed=1), normal(16, seed=2)
    outputs = run(*grouped(3, 4, [7], *[None] * 5, *weights, k_norm_epsilon=0.5))
    model, feeds = grouped(3, 4, [7])
    for name, weight, epsilon in zip(("x0", "x1"), weights, (1e-6, 0.5), strict=True):
        x = feeds[name].reshape(-1, 16)
        x *= weight / np.sqrt((x * x).mean(1, keepdims=True) + epsilon)
    assert_alike(outputs, oracle(model, feeds))


@pytest.mark.parametrize(("name", "value"), [("x5", [-1]), ("x5", [7]), ("x6", [6]), ("x6", [-1])])
def test_lengths_that_do_not_fit_fail_the_run(name, value):
    model, feeds = grouped(3, 4, [7])
    with pytest.raises(npu.NpuError):
        run(model, feeds | {name: np.int32(value)})


def test_a_past_that_lacks_earlier_tokens_fails_the_run():
    with pytest.raises(InputError, match="out of range"):
        run(*grouped(1, 2, [7]))


@pytest.mark.parametrize(
    ("rest", "attributes", "message"),
    [
        ((), {"k_quant_type": "PER_TENSOR"}, "k_quant_type is not supported; build"),
        ((), {"sliding_window_cache": 1}, "sliding_window_cache is not supported"),
        ((), {"kv_num_heads": 3}, "not a multiple of 3"),
        ((), {"num_heads": 0}, "num_heads must be a positive INT"),
        ((), {"softcap": "high"}, "softcap must be FLOAT"),
        ((), {"local_window_size": 2, "causal": 0}, "local_window_size must be"),
        ((), {"pairs": 16}, "cannot rotate 32 elements in heads of 16"),
        ((), {"novel": 1}, 'attribute "novel" is not supported'),
        ((None, None, normal(3)), {}, r"head_sink must have the shape \[4\]"),
        ((*[None] * 7, np.int32([3])), {}, "input query_seqlens is not supported"),
    ],
)
def test_what_is_not_honoured_is_rejected_by_name(rest, attributes, message):
    with pytest.raises(ModelError, match=message):
        npu.compile(grouped(3, 4, [7], *rest, **attributes)[0])


def long_attention(kind):
    """100 queries and keys in four heads, whose scores would be the largest tensor."""
    x, lengths = (normal(2, 100, 16), "b s 16"), (np.int32([100, 60]), "b")
    if kind == "Attention":
        return single(kind, x, normal(16, 48, scale=0.3), normal(48), lengths, num_heads=4)
    if kind == "MultiHeadAttention":
        return single(kind, x, x, x, None, lengths, num_heads=4, unidirectional=1)
    model, feeds = grouped(100, 0, [100, 60], packed=True, local_window_size=20)
    # As the model builder writes it, the total is a length and not data.
    m = ModelBuilder(prefix="total.")
    total = m.Cast(m.Shape("x0", start=1, end=2), to=6)
    model.graph.node[0].input[6] = total
    model.graph.node.extend(m.build().graph.node)
    model.graph.input.pop()
    del feeds["x6"]
    return model, feeds


@pytest.mark.parametrize("kind", ["Attention", "MultiHeadAttention", "GroupQueryAttention"])
def test_attention_is_one_kernel_in_both_kinds_of_program(kind):
    model, feeds = long_attention(kind)
    looped = npu.compile(model).lower_looped(None, STCP920)
    (head,) = (x.head for x in looped.loops if isinstance(x.head, Attention))
    assert head.keys.shape[1] == (2 if kind == "GroupQueryAttention" else 4)
    compiled = npu.compile(model, shapes={name: x.shape for name, x in feeds.items()})
    scheduled = compiled.lower({"b": 2, "s": 100, "p": 0, "d": 16}, STCP920)
    stored = (tensor.size_bytes for group in scheduled.groups for tensor in group.tensors)
    assert max(stored) < 2 * 4 * 100 * 100 * 4
    for each in (model, compiled):
        assert_alike(run(each, feeds), oracle(model, feeds))
