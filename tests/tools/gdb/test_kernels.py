"""A kernel's lines, in a script and as an operator of a model."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import npu
from tests.support.daemons import stc
from tests.support.onnx_models import ModelBuilder
from tests.support.paths import REPOSITORY

SOFTMAX = (REPOSITORY / "examples/kernels/softmax.py").read_text()
# Without the row's maximum taken off, the example's 1000 gives infinity over infinity.
PLANTED = SOFTMAX.replace(" - scaled.max(axis=1, keepdims=True)", "")


def line_of(text):
    [number] = [n for n, line in enumerate(PLANTED.splitlines(), 1) if text in line]
    return number


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("find.gdb").write_text("break nan\nrun\n")
    return "--batch", "-x", "find.gdb"


def test_a_script_finds_a_planted_nan_at_its_line_and_none_in_the_sound_kernel(script):
    Path("planted.py").write_text(PLANTED)
    found = stc("gdb", *script, "-ex", "print $in0[1]", "planted.py")
    assert found.returncode == 3, found.stderr
    assert "makes a NaN: $out[1,2] = nan" in found.stdout
    assert f"planted.py:{line_of('powers.sum')}\n" in found.stdout
    assert "shares[:rows] = powers / powers.sum" in found.stdout
    assert found.stdout.endswith("[0 0 1000]\n")

    Path("sound.py").write_text(SOFTMAX)
    clean = stc("gdb", *script, "sound.py")
    assert (clean.returncode, clean.stdout.splitlines()[-1]) == (
        0,
        "Breakpoint 1 was not hit: a NaN",
    )


def test_it_finds_the_npc_and_line_in_a_compiled_model_whose_python_is_gone(script):
    Path("planted.py").write_text(PLANTED)
    m = ModelBuilder()
    model = m.build(m.Relu(m.Softmax(m.input("x", ["n", 4]), name="mine")))
    model.graph.node[0].domain = "com.example"
    model.opset_import.add(domain="com.example", version=1)
    onnx.save(model, "m.onnx")
    compiled = stc("compile", "m.onnx", "-o", "m.stcm", "--kernels", "planted.py")
    assert compiled.returncode == 0, compiled.stderr
    Path("planted.py").unlink()
    x = np.zeros((100, 4), np.float32)
    x[5 * 16 + 3, 1] = 1000
    np.save("x.npy", x)
    found = stc("gdb", *script, "m.stcm", "-i", "x.npy")
    assert found.returncode == 3, found.stderr
    assert "makes a NaN: $out[3,1] = nan" in found.stdout
    assert re.search(rf'npc5, in "mine" at \S*planted.py:{line_of("powers.sum")}\n', found.stdout)


@pytest.mark.parametrize(
    ("folder", "commands"), [(".", []), ("built", []), ("source", ["-ex", "directory source"])]
)
def test_it_finds_the_source_of_a_compiled_model(tmp_path, monkeypatch, folder, commands):
    monkeypatch.chdir(tmp_path)
    for each in ("built", "source"):
        Path(each).mkdir()
    (source := tmp_path / folder / "planted.py").write_text(PLANTED)
    m = ModelBuilder()
    model = m.build(m.Softmax(m.input("x", ["n", 4]), domain="com.example"))
    npu.compile(model, kernels=source).save("built/m.stcm")
    np.save("x.npy", np.zeros((1, 4), np.float32))
    stop = "-ex", f"break {source}:{line_of('powers.sum')}", "-ex", "run"
    found = stc("gdb", "--batch", *commands, *stop, "built/m.stcm", "-i", "x.npy")
    assert "powers.sum" in found.stdout, found.stderr


def test_lines_can_be_stopped_at_stepped_over_and_listed(debug):
    gdb = debug(PLANTED)
    first = line_of("k.copy(scores")
    said = gdb(f"break script.py:{first}", "run", "next", "step")
    lines = [int(each) for each in re.findall(r"npc0, in .* at \S+:(\d+)", said)]
    assert lines == [first, line_of("powers.sum"), line_of("k.copy(staged_out")]
    assert re.search(rf"^=> {lines[-1]} +k.copy\(staged_out", gdb("list"), re.MULTILINE)
    assert re.search(r"\[0.25 +0.25 +0.25 *\]", gdb("set $in0[1] = 0.25", "continue"))
