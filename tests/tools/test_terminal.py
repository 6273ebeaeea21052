"""What every command owes its user: a quick start, progress, and a clean end on Ctrl-C."""

import json
import os
import re
import signal
import subprocess
import sys
from importlib.metadata import entry_points
from queue import SimpleQueue

import numpy as np
import onnx
import pytest
from rich.progress import Progress
from typer.testing import CliRunner

from npu.tools.main import COMMAND_GROUP, application
from npu.tools.progress_lines import ProgressLines
from tests.support.daemons import STC, at_a_terminal, stc
from tests.support.onnx_models import ModelBuilder, small_classifier

# `--kernels` runs a file, which can hold up the compiler for as long as a test likes.
SLOW_COMPILER = """
import os, time
from npu.compiler import from_onnx
from npu.kernels import kernel

@kernel
def unused(k, x, out): ...

def slowly(*arguments, usual=from_onnx.compile_onnx):
    time.sleep(float(os.environ["SECONDS_TO_COMPILE"]))
    return usual(*arguments)

from_onnx.compile_onnx = slowly
"""
COMPILE = "compile", "m.onnx", "-o", "m.stcm", "--kernels", "slow.py"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    onnx.save(small_classifier(), "m.onnx")
    (tmp_path / "slow.py").write_text(SLOW_COMPILER)


@pytest.mark.parametrize("arguments", [["--help"], ["smi"]])
def test_the_quick_commands_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", STC, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "llvmlite", "grpc", "aiohttp", "kubernetes"}
    assert not imported & {"pydantic_core", "rich.markdown"}


def test_text_that_the_locale_cannot_spell_is_escaped():
    m = ModelBuilder()
    onnx.save(m.build(m.Neg(m.input("图像", ["n"]))), "m.onnx")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = stc("inspect", "m.onnx", env=os.environ | ascii_only)
    assert (done.returncode, done.stderr) == (0, "")
    assert r'"\u56fe\u50cf": float32 [n]' in done.stdout


@pytest.mark.parametrize("arguments", [["smi"], ["fault", "list"]])
def test_a_reader_that_has_gone_is_no_error_to_report(arguments, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        done = subprocess.run([STC, *arguments], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"")


def test_long_work_shows_at_a_terminal_and_ctrl_c_keeps_the_old_file(tmp_path):
    (tmp_path / "m.stcm").write_text("old")
    with at_a_terminal(*COMPILE, SECONDS_TO_COMPILE="600") as (process, until, _):
        until("Compiling the model")
        process.send_signal(signal.SIGINT)
        until("\x1b[?25h")  # The cursor is shown again.
        assert process.wait(60) == 130
    assert (tmp_path / "m.stcm").read_text() == "old"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["m.onnx", "m.stcm", "slow.py"]


def test_the_threads_of_the_display_leave_ctrl_c_to_the_main_thread(monkeypatch):
    masks = SimpleQueue()
    monkeypatch.setattr(
        Progress, "start", lambda _: masks.put(signal.pthread_sigmask(signal.SIG_BLOCK, []))
    )
    with ProgressLines()("Waiting"):
        assert signal.SIGINT in masks.get(timeout=60)
        assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_long_work_shows_nothing_in_a_pipe_even_if_colour_is_forced():
    done = stc(*COMPILE, env=os.environ | {"SECONDS_TO_COMPILE": "0.6", "FORCE_COLOR": "1"})
    assert (done.stdout.split(":")[0], done.stderr) == ("wrote m.stcm", "")


def test_ctrl_c_while_a_file_is_written_leaves_no_part_of_it(tmp_path):
    stop = "import os, signal\nos.fsync = lambda _: signal.raise_signal(signal.SIGINT)\n"
    (tmp_path / "slow.py").write_text(SLOW_COMPILER + stop)
    done = stc(*COMPILE, env=os.environ | {"SECONDS_TO_COMPILE": "0"})
    assert (done.returncode, done.stderr) == (130, "")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["m.onnx", "slow.py"]


def test_outputs_as_json_are_whole_and_strict_json():
    m = ModelBuilder()
    onnx.save(m.build(m.Log(m.input("x", [2, 4]), name="y")), "log.onnx")
    np.save("x.npy", np.float32([[1, 0, -1, np.inf]] * 2))
    printed = stc("run", "log.onnx", "-i", "x.npy", "--json").stdout
    data = [0.0, "-Infinity", "NaN", "Infinity"] * 2
    assert json.loads(printed) == {"y:0": {"dtype": "float32", "shape": [2, 4], "data": data}}


@pytest.mark.parametrize("name", sorted(entry_points(group=COMMAND_GROUP).names))
def test_every_command_and_subcommand_has_help(name):
    def check(*words):
        result = CliRunner().invoke(application([name]), [*words, "--help"], prog_name="stc")
        assert result.exit_code == 0, result.exception
        assert f"Usage: stc {' '.join(words)}" in result.output
        for subcommand in re.findall(r"^  (\S+)", result.output.partition("Commands:")[2], re.M):
            check(*words, subcommand)

    check(name)
