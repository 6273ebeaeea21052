"""Models as torch exports them, made on first use and cached outside the repository.

An export runs in a process of its own, since torch's threads and memory would disturb a benchmark.
"""

import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from npu.files import atomic_write
from tests.support.paths import REPOSITORY, TEST_CACHE

# It needs an older transformers than the tests do, so it has an environment of its own.
OPTIMUM = Path(f"{sys.prefix}-optimum/bin/optimum-cli")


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


def optimum_export(repository, task, convert=None):
    """The folder of the ONNX files, the configuration and any tokenizer.

    `convert(repository, folder)` writes a checkpoint to export in place of the published one.
    """
    folder = cache_folder() / f"optimum-{repository.rpartition('/')[2].lower()}"
    if folder.exists():
        return folder
    if not OPTIMUM.exists():
        raise SystemExit(f"to export {repository}, first run `make .venv-optimum/.installed`")
    with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
        if convert:
            convert(repository, Path(staging))
        model, output = staging if convert else repository, Path(staging, "export")
        command = [OPTIMUM, "export", "onnx", "--model", model, "--task", task, output]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        output.rename(folder)
    return folder


if __name__ == "__main__":
    module_name, function, output = sys.argv[1:]
    data = getattr(import_module(module_name), function)()
    with atomic_write(Path(output)) as file:
        file.write(data)
