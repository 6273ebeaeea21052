"""`stc compile`, `stc run` and `stc inspect`, as real processes."""

import json
import resource
from dataclasses import replace

import numpy as np
import onnx
import pytest

import npu
from npu.hardware.spec import KIB, STCP920
from tests.support.daemons import only_error, stc
from tests.support.onnx_models import (
    ModelBuilder,
    assert_close,
    embedding,
    normal,
    oracle,
    small_classifier,
)

pytestmark = pytest.mark.slow

IMAGES = normal(2, 3, 8, 8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_classifier(), "m.onnx")
    np.save("x.npy", IMAGES)
    return tmp_path


def printed(*arguments):
    result = stc(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def refusal(folder, *arguments, **options):
    """The one line that a failing command prints. It must leave the folder as it was."""
    before = {path: path.read_bytes() for path in folder.iterdir()}
    (line,) = only_error(stc(*arguments, **options)).splitlines()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    return line


def test_a_compiled_file_runs_on_npy_and_npz():
    assert printed("compile", "m.onnx", "-o", "m.stcm", "--shape", "x=2x3x8x8").startswith("wrote")
    np.savez("x.npz", x=IMAGES)
    assert "y:0: float32 [2,10]" in printed("run", "m.stcm", "-i", "x.npy", "-o", "y.npy")
    printed("run", "m.onnx", "-i", "x.npz", "-o", "y.npz", "--executor", "reference")
    expected = oracle(small_classifier(), {"x": IMAGES})
    assert_close([np.load("y.npy"), np.load("y.npz")["y:0"]], expected * 2)


def test_a_model_is_calibrated_and_inspect_shows_its_share_of_int8(folder):
    np.savez("samples.npz", x=normal(8, 3, 8, 8))
    command = ("compile", "m.onnx", "-o", "m.stcm", "--precision", "int8")
    assert "--calibration samples.npz" in refusal(folder, *command)
    assert ": int8, " in printed(*command, "--calibration", "samples.npz")
    assert "100.0% in INT8" in printed("inspect", "m.stcm", "--shape", "x=1x3x8x8")


def test_inspect_shows_a_summary_the_graph_and_the_program():
    npu.compile("m.onnx", shapes={"x": (1, 3, 8, 8)}).save("m.stcm")
    assert 'input       "x": float32 [batch,3,8,8]' in printed("inspect", "m.stcm")
    summary = json.loads(printed("inspect", "m.stcm", "--json"))
    assert summary["outputs"] == [{"name": "y:0", "type": "float32", "shape": ["batch", 10]}]
    # Both layers are padded to one panel of 32 columns.
    assert summary["programs"][0]["macs"] == (64 * 27 + 96) * 32
    assert "= contract(" in printed("inspect", "m.stcm", "--graph")
    listing = printed("inspect", "m.stcm", "--program").splitlines()
    assert (
        sum(line.startswith("    ") for line in listing) == summary["programs"][0]["instructions"]
    )
    loops = printed("inspect", "m.onnx", "--program").splitlines()
    assert sum(" x weights@" in line and "[batch," in line for line in loops) == 2


def test_a_file_keeps_its_level_and_inspect_shows_the_schedule():
    def scopes(*arguments):
        summary = json.loads(printed("inspect", "m.stcm", "--json", *arguments))
        groups = summary["programs"][0]["groups"]
        return summary["level"], {each["scope"] for group in groups for each in group["tensors"]}

    printed("compile", "m.onnx", "-o", "m.stcm", "-O0", "--shape", "x=1x3x8x8")
    assert scopes() == (0, {"ddr"})
    assert scopes("-O1", "--shape", "x=1x3x8x8") == (1, {"ddr", "llb"})
    lines = printed("inspect", "m.stcm", "--schedule").splitlines()
    assert lines[0] == "group 0: whole"
    assert lines[-1].split() == ["DDR", "40", "B", '"y"']


@pytest.mark.parametrize("name", ["m.onnx", "m.stcm"])
def test_a_truncated_file(folder, name):
    npu.compile("m.onnx").save("m.stcm")
    (folder / name).write_bytes((folder / name).read_bytes()[:2000])
    assert "truncated" in refusal(folder, "compile", name, "-o", "out.stcm")


def test_inspect_says_that_no_shape_gives_a_program_if_data_decides(folder):
    m = ModelBuilder()
    onnx.save(m.build(m.NonZero(m.input("x", [4]))), "data.onnx")
    assert "data decides" in refusal(folder, "inspect", "data.onnx", "--program")


def test_unsupported_operators(folder):
    m = ModelBuilder()
    onnx.save(
        m.build(m.ImageDecoder(m.Multinomial(m.input("x", [2, 2]), name="a"), name="b")), "odd.onnx"
    )
    assert refusal(folder, "compile", "odd.onnx", "-o", "out.stcm").startswith(
        'error: odd.onnx: unsupported operators: Multinomial at "a"; ImageDecoder at "b"; export'
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run x.npy", "x.npy: it is not an ONNX or .stcm model"),
        ("run missing.onnx", "cannot read missing.onnx: No such file"),
        ("run m.onnx -o y.npy", 'missing input "x"'),
        ("run m.onnx -i image=x.npy -o y.npy", 'unknown input "image"'),
        ("compile m.onnx -o out.stcm --shape x=1x3x8x9", "got FP32 [1,3,8,9]"),
        ("compile m.onnx -o out.stcm --shape 1,3,8,8", "expected NAME=1x3x224x224"),
        pytest.param(f"inspect m.onnx --shape x={'9' * 5000}", "expected NAME=", id="long-length"),
        ("compile m.onnx -o out.stcm --shape x=9000000x3x8x8", "too large for a cluster's 4 GiB"),
        ("compile m.onnx -o nowhere/out.stcm", "cannot write nowhere/out.stcm"),
        ("compile m.onnx -o m.onnx", "name it .stcm"),
        ("compile m.onnx -o x.npy", "name it .stcm"),
        ("compile m.onnx -o m.onnx_data", "name it .stcm"),
        ("compile missing.onnx -o .", "it is a folder"),  # Before the model is read.
        ("run m.onnx -i x=x.npy -o x.npy", "it is also an input"),
        ("gdb m.onnx -i x.npy -o x.npy --batch", "it is also an input"),
        ("run m.onnx -o y.txt", "must end in .npz or .npy"),  # Before the run finds no input.
        ("inspect m.onnx --schedule", "give them with --shape"),
    ],
)
def test_a_mistake_gets_one_line_and_no_file(folder, command, message):
    assert message in refusal(folder, *command.split())


@pytest.mark.parametrize(
    ("ids", "message"),
    [([1, 99], 'node "lookup": index 99 is out of range'), ([1.0], "expected INT64 [n], got FP64")],
)
def test_wrong_data(folder, ids, message):
    onnx.save(embedding(), "e.onnx")
    np.save("ids.npy", ids)
    assert message in refusal(folder, "run", "e.onnx", "-i", "ids.npy", "-o", "y.npy")


def test_weights_too_large_for_ddr(folder, use_card):
    use_card(replace(STCP920, ddr_bytes=4 * KIB))
    assert "out of DDR" in refusal(folder, "run", "m.onnx", "-i", "x.npy", "-o", "y.npy")


def test_a_write_that_fails_half_way_keeps_the_old_file(folder):
    (folder / "out.stcm").write_text("the old one")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    line = refusal(folder, "compile", "m.onnx", "-o", "out.stcm", preexec_fn=limit_file_size)
    assert "cannot write out.stcm" in line


def test_the_commands_see_strings_and_not_their_indices():
    text = '<ir_version: 9, opset_import: ["" : 20]> g (string[n] x) => (string[n] y)'
    onnx.save(onnx.parser.parse_model(text + "{ y = Identity (x) }"), "m.onnx")
    np.save("x.npy", ["cat", "émeu"])
    assert '"y": string [n]' in printed("inspect", "m.onnx")
    for command in (["run"], ["gdb", "--batch", "-ex", "run"]):
        assert 'y: string [2] "cat" "émeu"' in printed(*command, "m.onnx", "-i", "x.npy")
