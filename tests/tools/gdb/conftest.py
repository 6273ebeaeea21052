from contextlib import ExitStack, nullcontext

import numpy as np
import onnx
import pytest

from npu.compiler.options import CompileOptions
from npu.tools.gdb.debuggee.targets import ModelTarget, ScriptTarget
from npu.tools.gdb.debuggee.thread import Debuggee
from npu.tools.gdb.debugger import Debugger
from npu.tools.gdb.shell.commands import Commands


class Dialogue:
    """Call it with commands, and it gives what they print. Until `detach()`, it holds every run."""

    def __init__(self, debugger, detach, capsys):
        self.debugger, self.detach, self._capsys = debugger, detach, capsys
        self._commands = Commands(debugger, lambda _: nullcontext())

    def __call__(self, *lines):
        self._capsys.readouterr()
        for line in lines:
            self._commands.execute(line)
        return self._capsys.readouterr().out

    def value(self, tile):
        self(f"dump tile.npy {tile}")
        return np.load("tile.npy")

    def outputs(self):
        """Of the last run that ended."""
        with np.load("outputs.npz") as saved:
            return list(saved.values())


@pytest.fixture
def debug(tmp_path, monkeypatch, capsys):
    """`debug(model, feeds)` or `debug(script's text)` gives a Dialogue. One in a test."""
    monkeypatch.chdir(tmp_path)

    def start(program, feeds=None, clusters=1, **options):
        if isinstance(program, str):
            (tmp_path / "script.py").write_text(program)
            target = ScriptTarget(tmp_path / "script.py", [])
        else:
            onnx.save(program, "model.onnx")
            np.savez("inputs.npz", **feeds)
            output = tmp_path / "outputs.npz"
            compiling = CompileOptions(**options)
            target = ModelTarget("model.onnx", compiling, clusters, ["inputs.npz"], output)
        debugger = Debugger(target, debuggee := Debuggee())
        stack.enter_context(debuggee.attached())
        stack.callback(debugger.kill)
        return Dialogue(debugger, stack.close, capsys)

    with ExitStack() as stack:
        yield start
