"""Real `stc` processes, and tritonclient."""

import json
import shutil

import numpy as np
import onnx
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.daemons import only_error, serve, stc
from tests.support.kernel_examples import EXAMPLES, softmax
from tests.support.manuals import DOCS, code_blocks
from tests.support.onnx_models import ModelBuilder, normal

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    m = ModelBuilder()
    scores = m.Neg(m.input("x", ["batch", "classes"]))
    onnx.save(m.build(m.Softmax(scores, domain="com.example", name="y")), "m.onnx")
    shutil.copy(EXAMPLES / "softmax.py", "mine.py")
    np.save("x.npy", normal(3, 10))
    return tmp_path


def succeed(*arguments):
    result = stc(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_daemon_serves_a_kernel_whose_python_is_gone(folder):
    with (folder / "mine.py").open("a") as file:
        file.write(f"open({str(folder / 'ran')!r}, 'w').close()\n")
    succeed("compile", "m.onnx", "--kernels", "mine.py", "-o", "m.stcm")
    for name in ("mine.py", "ran", "m.onnx"):
        (folder / name).unlink()
    assert b"temperature" not in (folder / "m.stcm").read_bytes()
    with serve("m.stcm") as daemon:
        with pytest.raises(InferenceServerException, match=r"INVALID.*mine.py:\d+: an overrun"):
            daemon.infer("m", {"x": normal(1, 20_000)})
        for x in (normal(1, 10), normal(200, 7)):
            np.testing.assert_array_equal(daemon.infer("m", {"x": x})["y:0"], softmax(-x))
        assert daemon.client.is_model_ready("m")
    assert not (folder / "ran").exists()


def test_the_daemon_takes_no_python(folder):
    result = stc("serve", "m.onnx", "--kernels", "mine.py")
    assert (result.returncode, "No such option" in result.stderr) == (2, True)


@pytest.mark.large
def test_each_command_that_compiles_takes_kernels(folder):
    model, shape, inputs = (
        ("m.onnx", "--kernels", "mine.py"),
        ("--shape", "x=3x10"),
        ("-i", "x.npy"),
    )
    assert "--kernels" in only_error(stc("run", "m.onnx", *inputs))
    succeed("run", *model, *inputs, "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), softmax(-np.load("x.npy")))
    assert "mine.py:" in succeed("inspect", *model, *shape, "--program")
    assert json.loads(succeed("estimate", *model, *shape, "--json"))["latency_ms"] > 0
    succeed("prof", "record", *model, *inputs)
    assert '"y"' in succeed("prof", "detail", "--by", "node")
    assert "Softmax" in succeed("hpaa", *model, *inputs, "--all")
    assert "mine.py:" in succeed("gdb", *model, *inputs, "-ex", "break y", "-ex", "run", "--batch")


def test_the_manual_runs_from_its_first_kernel_to_a_served_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}

    def run(line, code):
        exec(compile("\n" * (line - 1) + code, str(DOCS / "programming/kernels.md"), "exec"), names)

    *before, (line, client) = code_blocks("programming/kernels.md")
    for block in before:
        run(*block)
    assert "npc 1: doubled to [ 6.  8. 10.]\n" in capsys.readouterr().out
    [(_, command)] = code_blocks("programming/kernels.md", "sh")
    with serve(*command.removeprefix("stc serve").split()) as daemon:
        assert "localhost:8001" in client
        run(line, client.replace("localhost:8001", daemon.address))
    assert names["y"].shape == (300, 64)
