"""Models as torch exports them, made on first use and cached outside the repository.

An export runs in a process of its own, since torch's threads and memory would disturb a benchmark.
"""

import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from npu.files import atomic_write


def cache_folder():
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stream-npu-tests"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def exported(name, module="tests.support.torch_models"):
    """The file of what the function `name` of `module` returns, which is a model's bytes."""
    path = cache_folder() / f"{name.replace('_', '-')}.onnx"
    if not path.exists():
        command = [sys.executable, "-m", __name__, module, name, path.absolute()]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return path


if __name__ == "__main__":
    module_name, function, output = sys.argv[1:]
    data = getattr(import_module(module_name), function)()
    with atomic_write(Path(output)) as file:
        file.write(data)
