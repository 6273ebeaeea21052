"""`stc gdb` as a process: scripts, exit statuses, a terminal and Ctrl-C."""

import re
import signal

import numpy as np
import onnx
import pytest

from npu.tools.gdb.shell.commands import COMMANDS
from npu.tools.gdb.shell.console import PROMPT
from tests.support.daemons import at_a_terminal, stc
from tests.support.manuals import DOCS, code_blocks
from tests.tools.gdb.models import BAD, logarithm

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(logarithm(), "log.onnx")
    np.save("x.npy", BAD["x"])


def test_the_manuals_dialogue_is_true():
    [(_, text)] = code_blocks("programming/debugging.md", "console")
    command, *lines = text.splitlines()
    typed = [line.removeprefix(PROMPT) for line in lines if line.startswith(PROMPT)]
    done = stc(*command.split()[2:], "-o", "y.npy", input="\n".join(typed))
    printed = iter(done.stdout.splitlines())
    assert [line for line in lines if not line.startswith(PROMPT) and line not in printed] == []
    assert (done.returncode, done.stderr) == (3, "")
    assert np.isfinite(np.load("y.npy")).all()


def test_the_manual_has_every_command():
    table = (DOCS / "programming/debugging.md").read_text().split("| Command |")[1].split("\n\n")[0]
    cells = " ".join(row.split("|")[1] for row in table.splitlines()[2:])
    assert set(re.findall(r"`([a-z]+)", cells)) == set(COMMANDS)


def test_files_and_commands_run_in_order_and_a_failure_ends_only_its_file(tmp_path):
    (tmp_path / "a.gdb").write_bytes(b"\xef\xbb\xbf# Hello\r\necho 2\r\nwhere\r\necho no\r\n")
    arguments = "-ex", "echo 1", "-x", "a.gdb", "-ex", "echo 3"
    done = stc("gdb", "log.onnx", "-i", "x.npy", "--batch", *arguments, input="echo no")
    assert (done.returncode, done.stdout) == (1, "1\n2\n3\n")
    assert done.stderr.startswith("error: a.gdb:3: no program is on the card")


def test_piped_commands_may_have_a_byte_order_mark_and_any_line_ends():
    done = stc("gdb", "log.onnx", "-i", "x.npy", input="\ufeff# Hello\recho 1\r\necho 2\r")
    assert (done.returncode, done.stdout) == (0, "1\n2\n")


def test_a_script_gets_its_arguments_and_its_failure_shows_its_own_lines(tmp_path):
    (tmp_path / "s.py").write_text("import sys\nprint(sys.argv[1:])\n1 / 0\n")
    done = stc("gdb", "--batch", "-ex", "run", "s.py", "--", "--fast", "a b")
    assert (done.returncode, done.stdout) == (1, "['--fast', 'a b']\n")
    assert re.findall(r'File "(.*)", line (\d+)', done.stderr) == [("s.py", "3")]


def test_at_a_terminal_tab_completes_and_ctrl_c_stops_a_run_that_can_then_go_on(tmp_path):
    (tmp_path / "s.py").write_text(
        "import os\nfrom npu import host\nx = host.to_device([0])\nprint('looping', flush=True)\n"
        "while not os.path.exists('enough'):\n    x = x + 1\n"
    )
    with at_a_terminal("gdb", "s.py") as (gdb, until, type_in):
        until(PROMPT)
        type_in("ru\t\n")
        until("looping")
        gdb.send_signal(signal.SIGINT)
        until("Interrupted.")
        until(PROMPT)
        (tmp_path / "enough").touch()
        type_in("c\n")
        until("The run has ended.")
        until(PROMPT)
        type_in("quit 7\n")
        assert gdb.wait(60) == 7
