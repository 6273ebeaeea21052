"""Runs the manual's shell commands as a reader types them, but on free ports and local models."""

import os
import re
import shlex
import subprocess
from contextlib import ExitStack

from tests.support.commands import installed
from tests.support.daemons import STC, serve
from tests.support.manuals import code_blocks

_ADDRESS = re.compile(r"[\w.]+:800([01])\b")


def commands_in(page):
    """The commands of each `sh` block, and then of each `console` block."""
    scripts = [text.replace("\\\n", "").splitlines() for _, text in code_blocks(page, "sh")]
    typed = [
        re.findall(r"^\$ (.*)", text, re.MULTILINE) for _, text in code_blocks(page, "console")
    ]
    return scripts + typed


class Shell(ExitStack):
    """A `stc serve` runs until the next one or the exit, and the other commands call it.

    `hf://owner/name` stands for the folder `name`. That folder, and what `optimum-cli` would
    export, must be in the working directory.
    """

    def run(self, page, start, status=0, typed=""):
        """Run the page's block whose first command starts so, and give what it prints."""
        (block,) = (each for each in commands_in(page) if each[0].startswith(start))
        return "".join(self._run(re.sub(r"hf://[\w-]+/", "", x), status, typed) for x in block)

    def _run(self, command, status, typed):
        if command.startswith("optimum-cli "):
            return ""
        if command.startswith("stc serve "):
            self.close()
            arguments = shlex.split(command.replace("0.0.0.0", "127.0.0.1"))[2:]
            self.daemon = self.enter_context(serve(*arguments))
            return ""
        if (program := command.split()[0]) not in ("stc", "python"):
            command = command.replace(program, installed(program, "see .ci/run"), 1)
        if program == "curl":
            command += " --fail-with-body"
        if command.startswith("stc infer ") and "--server" not in command:
            command += " --server localhost:8001"
        command = _ADDRESS.sub(
            lambda found: (self.daemon.http_address, self.daemon.address)[int(found[1])], command
        )
        done = subprocess.run(
            ["sh", "-c", command],
            env=os.environ | {"PATH": f"{STC.parent}:{os.environ['PATH']}", "no_proxy": "*"},
            input=typed,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout
