"""What a stranger gets: the wheel, or the repository through pip, in an empty environment."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.support import published
from tests.support.daemons import FREE_PORTS, announced
from tests.support.onnx_models import assert_close, oracle
from tests.support.paths import REPOSITORY

pytestmark = pytest.mark.slow

PIP = sys.executable, "-m", "pip", "--quiet"
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}

CLIENT = """
import sys, numpy as np, tritonclient.grpc as triton
feeds = np.load("feeds.npz")
inputs = [triton.InferInput(k, v.shape, "INT64").set_data_from_numpy(v) for k, v in feeds.items()]
result = triton.InferenceServerClient(sys.argv[1]).infer("all-MiniLM-L6-v2", inputs)
np.save(sys.argv[2], result.as_numpy("last_hidden_state"))
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, REPOSITORY)
    [path] = folder.iterdir()
    return path


def test_the_wheel_has_every_file_of_the_packages(wheel):
    listed = run(
        "git", "ls-files", "npu", "serving", "deviceplugin", "daemonkit", cwd=REPOSITORY
    ).split()
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in listed if (REPOSITORY / name).exists()} <= set(archive.namelist())


def python_for_anyone():
    """Ours may be in root's home."""
    for python in (Path(sys.executable).resolve(), shutil.which("python3", path=os.defpath)):
        if not NOBODY or all(each.stat().st_mode & 1 for each in Path(python).parents):
            return python
    raise AssertionError("no Python that another user can run")


@pytest.fixture
def outside():
    """pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        for below, mode in (("home", 0o555), ("tmp", 0o1777)):
            (folder / below).mkdir()
            (folder / below).chmod(mode)
        yield folder


@pytest.mark.large
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_beside_tritonclient_and_serves_for_a_user_with_a_read_only_home(
    source, wheel, outside
):
    run(python_for_anyone(), "-m", "venv", "--without-pip", outside / "venv")
    python, stc = outside / "venv/bin/python", outside / "venv/bin/stc"
    what = wheel if source == "wheel" else f"git+{REPOSITORY.as_uri()}"
    run(*PIP, "--python", python, "install", what, "tritonclient[all]")
    run(*PIP, "--python", python, "check")

    ours = ("STC_", "XDG_", "HF_HOME", "PYTHON")
    environ = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    environ |= {"HOME": str(outside / "home"), "TMPDIR": str(outside / "tmp")}
    stranger = {"cwd": outside, "env": environ, **NOBODY}
    assert "STCP920" in run(stc, "demo", **stranger)

    feeds = published.minilm_inputs(["Hello world"])
    np.savez(outside / "feeds.npz", **feeds)
    command = [stc, "serve", *FREE_PORTS, f"hf://{published.MINILM}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **stranger) as daemon:
        try:
            run(python, "-c", CLIENT, announced(daemon, "gRPC"), "tmp/answer.npy", **stranger)
        finally:
            daemon.terminate()
    assert daemon.returncode == 0
    assert_close([np.load(outside / "tmp/answer.npy")], oracle(published.minilm_path(), feeds))
    assert list((outside / "home").iterdir()) == []
