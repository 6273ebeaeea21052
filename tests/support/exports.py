"""Models as torch exports them, made on first use and cached outside the repository.

An export runs in a process of its own, since torch's threads and memory would disturb a benchmark.
"""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

from npu.files import atomic_write
from tests.support.paths import REPOSITORY, TEST_CACHE


def cache_folder():
    TEST_CACHE.mkdir(parents=True, exist_ok=True)
    return TEST_CACHE


def exported(name, module="tests.support.torch_models"):
    """The file of what the function `name` of `module` returns, which is a model's bytes."""
    path = cache_folder() / f"{name.replace('_', '-')}.onnx"
    if not path.exists():
        command = [sys.executable, "-m", __name__, module, name, path.absolute()]
        subprocess.run(command, cwd=REPOSITORY, check=True)
    return path


if __name__ == "__main__":
    module_name, function, output = sys.argv[1:]
    data = getattr(import_module(module_name), function)()
    with atomic_write(Path(output)) as file:
        file.write(data)
