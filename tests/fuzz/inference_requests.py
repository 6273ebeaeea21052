"""Inference requests that are right or nearly so, and what NumPy says that each should get."""

import copy
import math
import random

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from serving.core.tensors import ALL_DTYPES, DATATYPES
from tests.support.mutations import places_in
from tests.support.serving import models
from tests.support.serving.models import DTYPES


def _lookup(ids):
    assert ids.dtype == np.int64
    assert ids.shape in [(len(ids),), (len(ids), 1)]  # The second is Triton's form of the first.
    return {"rows": models.TABLE[ids.ravel()]}


def _arithmetic(a, b):
    assert a.dtype == b.dtype == np.float32
    assert a.shape == b.shape == (len(a), 3)
    return {"sum": a + b, "product": a * b}


def _echo(**feeds):
    assert {name: (x.dtype, x.shape) for name, x in feeds.items()} == {
        f"in_{datatype}": (dtype, (2,)) for datatype, dtype in DTYPES.items()
    }
    return {f"out_{datatype}": feeds[f"in_{datatype}"] for datatype in DTYPES}


def _rename(old):
    assert (old.dtype, old.shape) == (object, (len(old), 1))
    return {"new": np.where(old == "a", "é", old)}


ORACLES = {"lookup": _lookup, "arithmetic": _arithmetic, "echo": _echo, "rename": _rename}
_TEXTS = st.text(max_size=3) | st.sampled_from(["a", "NaN", '"data":[', "],[", "\\", "x" * 40_000])
_ROWS = st.integers(0, 3)
_FEEDS = {
    "lookup": st.fixed_dictionaries({"ids": arrays(np.int64, _ROWS, elements=st.integers(-5, 4))}),
    "arithmetic": _ROWS.flatmap(
        lambda rows: st.fixed_dictionaries(dict.fromkeys("ab", arrays(np.float32, (rows, 3))))
    ),
    "echo": st.fixed_dictionaries({f"in_{name}": arrays(x, 2) for name, x in DTYPES.items()}),
    "rename": st.lists(_TEXTS, max_size=3).map(
        lambda x: {"old": np.array(x, object).reshape(-1, 1)}
    ),
}
_COUNTS = st.integers(0, 5) | st.sampled_from([2**31, 2**63 - 1])
_ODD_VALUES = [
    *(None, True, -1, 0, 1, 2, 5, 255, 2**31, 2**63 - 1, 2**63, 2**64, -(2**63), 10**400),
    *(0.5, 1.0, -0.0, 65520.0, 1e39, 1e-46, math.nan, -math.inf),
    *("", "NaN", "-Infinity", "1", "[", "a", "ids", "sum", "\0", "\ud800", "é" * 3000),
    *("BYTES", "BF16", *DTYPES),
    *([], [[]], [0], [1], [2], [1, 3], [3, 1], [0, 2**31], [2**62, 2**62, 0], [1] * 65),
    *({}, {"name": "rows"}, {"classification": 2}, {"sequence_id": 1}, {"timeout": 1}),
]
_TREE_CHANGES = ["replace", "replace", "remove", "repeat", "nest", "nudge", "nudge", "reverse"]
_ODD_BYTES = [b"", b" ", b"0", b"9", b"-", b",", b"[", b"]", b'"', b"\\", b"e9", b"NaN"]
_CHANGE_COUNTS = [(0, 0), (0, 0), (1, 0), (1, 0), (1, 0), (2, 0), (0, 1), (0, 1), (0, 3), (1, 1)]


@st.composite
def requests(draw):
    """A model, its feeds, the rest of a right request, and changes to its tree and its bytes."""
    model = draw(st.sampled_from([*ORACLES, "lookup", "arithmetic"]))
    feeds = draw(_FEEDS[model])
    names = draw(st.lists(st.sampled_from(list(_computed(model, feeds))), unique=True, max_size=3))
    classes = st.fixed_dictionaries(
        {}, optional={} if model == "rename" else {"classification": _COUNTS}
    )
    rest = {
        "id": draw(st.text(max_size=4) | st.just('"NaN" \\ -Infinity')),
        "parameters": draw(st.fixed_dictionaries({}, optional={"priority": _COUNTS})),
        "outputs": [{"name": name, "parameters": draw(classes)} for name in names],
    }
    return model, feeds, rest, *draw(changes(f"{feeds} {rest}"))


@st.composite
def changes(draw, salt):
    """Changes to a request's tree, and to its bytes."""
    # Hypothesis would put most changes at the first place, where the first check ends them.
    rng = random.Random(f"{draw(st.integers())} {salt}")
    tree_count, byte_count = rng.choice(_CHANGE_COUNTS)
    tree_changes = [
        (rng.choice(_TREE_CHANGES), rng.getrandbits(16), rng.choice(_ODD_VALUES))
        for _ in range(tree_count)
    ]
    return tree_changes, [_byte_change(rng) for _ in range(byte_count)]


def _byte_change(rng):
    """How far from the end, how many bytes go, and which come."""
    place = rng.getrandbits(rng.choice([4, 16]))
    if rng.random() < 0.5:
        return place, 1, rng.randbytes(1)
    return place, rng.choice([0, 0, 1, 4, 2**16]), rng.choice([*_ODD_BYTES, rng.randbytes(8)])


def header(name, tensor):
    return {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": list(tensor.shape)}


def changed_tree(tree, changes):
    tree = copy.deepcopy(tree)
    for kind, place, value in changes:
        if not tree:
            break
        parent, key = (places := list(places_in(tree)))[place % len(places)]
        old = parent[key]
        if kind == "remove":
            del parent[key]
        elif kind == "repeat" and isinstance(parent, list):
            parent.append(copy.deepcopy(old))
        elif kind == "nest":
            parent[key] = [old]
        elif kind == "nudge" and isinstance(old, int | float):
            parent[key] = type(old)(old + (-1) ** place)
        elif kind == "reverse" and isinstance(old, list):
            old.reverse()
        else:
            parent[key] = copy.deepcopy(value)
    return tree


def changed_bytes(data, changes):
    for place, removed, added in changes:
        start = len(data) - place % (len(data) + 1)
        data = data[:start] + added + data[start + removed :]
    return data


def to_bytes(tensor):
    if tensor.dtype != object:
        return tensor.tobytes()
    return b"".join(len(x).to_bytes(4, "little") + x for x in map(str.encode, tensor.flat))


def from_bytes(datatype, shape, data):
    assert min(shape, default=0) >= 0
    if datatype == "BYTES":
        return np.array(_texts_of(data), object).reshape(shape)
    stored = np.frombuffer(data, np.uint8 if datatype == "BOOL" else DTYPES[datatype])
    return stored.astype(DTYPES[datatype]).reshape(shape)


def from_values(datatype, shape, values):
    """No integer may be rounded or wrapped, and no finite number may become infinite."""
    assert min(shape, default=0) >= 0
    flat, dtype = np.array(values, object).ravel().tolist(), ALL_DTYPES[datatype]
    if datatype == "BYTES":
        flat = [_text(each) if isinstance(each, bytes) else each for each in flat]
        assert {type(each) for each in flat} <= {str}
    elif dtype.kind == "f":
        flat = [float(each) for each in flat]
    else:
        assert {type(each) for each in flat} <= {bool if dtype.kind == "b" else int}
    with np.errstate(over="raise"):
        return np.array(flat, dtype).reshape(shape)


def _computed(model, feeds):
    with np.errstate(all="ignore"):
        return ORACLES[model](**feeds)


def assert_right(outputs, model, feeds, wanted):
    """`wanted` has each named output's count of classes."""
    expected = _computed(model, feeds)
    assert sorted(outputs) == sorted(wanted or expected)
    for name, tensor in outputs.items():
        if wanted.get(name):
            _assert_classes(tensor, expected[name], wanted[name], batched=model != "echo")
        else:
            np.testing.assert_array_equal(tensor, expected[name], strict=True)


def _assert_classes(texts, scores, count, batched):
    best = []
    for row in scores.tolist() if batched else [scores.tolist()]:
        order = sorted(range(len(row)), key=lambda i: math.inf if row[i] != row[i] else -row[i])
        order.sort(key=lambda i: row[i] != row[i])
        best += [(row[i], i) for i in order[:count]]
    pairs = [text.split(":") for text in texts.flat]
    assert [int(index) for _, index in pairs] == [index for _, index in best]
    values = np.array([[float(text) for text, _ in pairs], [float(value) for value, _ in best]])
    np.testing.assert_allclose(*values, atol=1e-6)  # They are written with six decimals.


def _text(data):
    return data.decode(errors="surrogateescape")


def _texts_of(data):
    """The elements of a BYTES tensor."""
    texts = []
    while data:
        end = 4 + int.from_bytes(data[:4], "little")
        assert end <= len(data)
        texts.append(_text(data[4:end]))
        data = data[end:]
    return texts
