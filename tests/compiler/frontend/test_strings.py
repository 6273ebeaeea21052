"""Strings are indices on the card, and ONNX Runtime's objects at the edge. So are ZipMap's maps."""

import numpy as np
import onnx
import onnxruntime
import pytest

import npu
from npu.errors import InputError, ModelError
from npu.isa.storage import stcm


def parsed(signature, body):
    return onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 20, "ai.onnx.ml" : 3]> g {signature} {{ {body} }}'
    )


def strings(*values):
    return np.array(values, object)


def assert_same(model, feeds, source=None, **options):
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    session = npu.InferenceSession(source or model, **options)
    for ours, theirs in zip(session.run(None, feeds), peer.run(None, feeds), strict=True):
        assert type(ours) is type(theirs)
        np.testing.assert_array_equal(ours, theirs, strict=True)
    for getter in ("get_inputs", "get_outputs"):
        ours, theirs = (getattr(each, getter)() for each in (session, peer))
        assert [each.type for each in ours] == [each.type for each in theirs]


PETS = 'k = Constant <value = string[3] {"cat", "dog", ""}> ()'
BODIES = [
    "y = Identity (a)",
    "y = Cast <to = 8> (a)",
    "y = Concat <axis = 0> (a, k, b)",
    "y = Gather (a, i)",
    "y = Gather (k, i)",
    "e = Equal (a, b) y = Where (e, k, a)",
    "e = Equal (a, k) y = Where (e, b, a)",
    "p, y = Split <num_outputs = 2> (a)",
    "s = Shape (a) y = Tile (b, s)",
    'y = Constant <value_strings = ["é", "x"]> ()',
    "s = SequenceConstruct (a, k) y = ConcatFromSequence <axis = 0> (s)",
    "y = If (c) <then_branch = t () => (string[3] p) { p = Identity (b) }, "
    "else_branch = e () => (string[3] q) { q = Identity (k) }>",
]
SIGNATURE = "(string[n] a, string[n] b, int64[2] i, bool c) => (string[?] y)"
FEEDS = {
    "a": strings("cat", "émeu", "fox"),
    "b": strings("dog", "émeu", "owl"),
    "i": np.array([2, -2]),
    "c": np.array(True),
}


@pytest.mark.parametrize("body", BODIES)
def test_strings_are_moved_and_compared(body):
    assert_same(parsed(SIGNATURE, f"{PETS} {body}"), FEEDS)


def test_numpy_text_and_bytes_are_strings_too():
    model = parsed("(string[n] a, string[n] b) => (bool[n] y)", "y = Equal (a, b)")
    feeds = {"a": np.array(["é", "x"]), "b": strings("é".encode(), b"\xff")}
    assert npu.InferenceSession(model).run(None, feeds)[0].tolist() == [True, False]


def test_numbers_are_no_strings():
    session = npu.InferenceSession(parsed("(string[n] a) => (string[n] y)", "y = Identity (a)"))
    with pytest.raises(InputError, match=r"expected STRING \[n\], got INT64 \[1\]"):
        session.run(None, {"a": np.array([0])})
    with pytest.raises(InputError, match="a tensor on the card cannot be"):
        session.run_on_device(None, {"a": strings("x")})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add (a, b)", "not supported for strings"),
        ("y = Unique (a)", "not supported for strings"),
        ("y = Cast <to = 1> (a)", "between strings and numbers"),
        ("y = Cast <to = 8> (i)", "between strings and numbers"),
        ("y = Gather (k, a)", 'its input "a" cannot be STRING'),
        ("y = Concat <axis = 0> (a, i)", "must have the type of the others"),
        ('y = ScatterElements <reduction = "add"> (a, i, b)', "not supported for strings"),
        ("y = Identity (i)", "declared STRING but computed as INT64"),
    ],
)
def test_an_index_is_never_taken_for_its_string(body, message):
    with pytest.raises(ModelError, match=message):
        npu.compile(parsed(SIGNATURE, f"{PETS} {body}"))


def test_n_grams_of_strings_are_counted():
    body = """y = TfIdfVectorizer <mode = "TF", min_gram_length = 1, max_gram_length = 2,
        max_skip_count = 0, ngram_counts = [0, 2], ngram_indexes = [0, 1, 2],
        pool_strings = ["a", "b", "a", "b"]> (x)"""
    model = parsed("(string[n] x) => (float[3] y)", body)
    assert_same(model, {"x": strings("a", "b", "z", "a")})


def zipped(labels):
    body = f"y = ai.onnx.ml.ZipMap <{labels}> (x) w = Identity (s)"
    key = "string" if "strings" in labels else "int64"
    outputs = f"seq(map({key}, float)) y, string[n] w"
    return parsed(f"(float[n, 2] x, string[n] s) => ({outputs})", body)


def test_a_file_whose_edge_is_not_its_graphs_is_damaged(tmp_path):
    npu.compile(zipped("classlabels_int64s = [7, 3]")).save(path := tmp_path / "m.stcm")
    sections = {k: v.tobytes() for k, v in stcm.read(np.fromfile(path, np.uint8)).items()}
    for old, new in ((b"[7,3]", b"[7]"), (b'"s"', b'"x"'), (b"STRING", b"TEXT"), (b"3]", b'"3"]')):
        stcm.write(path, sections | {"edge": sections["edge"].replace(old, new)})
        with pytest.raises(ModelError, match="damaged"):
            npu.InferenceSession(path)


@pytest.mark.parametrize("labels", ["int64s = [7, -3]", 'strings = ["no", "sí"]'])
@pytest.mark.parametrize("clusters", [1, 2])
def test_a_stored_model_gives_lists_of_dicts_and_its_strings(labels, clusters, tmp_path):
    model = zipped(f"classlabels_{labels}")
    npu.compile(model).save(tmp_path / "m.stcm")
    feeds = {"x": np.float32([[0.1, 0.9], [1, 0], [0, 2]]), "s": strings("a", "", "b")}
    assert_same(model, feeds, tmp_path / "m.stcm", clusters=clusters)


def test_only_an_output_can_be_a_map():
    body = "z = ai.onnx.ml.ZipMap <classlabels_int64s = [1]> (x) y = Shape (z)"
    with pytest.raises(ModelError, match="can only be an output"):
        npu.compile(parsed("(float[n, 1] x) => (y)", body))


def test_strings_reach_the_general_graph():
    feeds = FEEDS | {"b": strings("owl")}
    assert_same(parsed(SIGNATURE, f"{PETS} y = Concat <axis = 0> (a, k, b)"), feeds)
