"""What a stranger gets: the wheel, or the repository through pip, in an empty environment."""

import base64
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from scripts.lowest_constraints import lowest_constraints
from serving.digits import MODEL_PATH
from tests.support import audio, images, published
from tests.support.daemons import FREE_PORTS, announced, serve
from tests.support.fused_models import SMOLLM
from tests.support.manuals import code_blocks
from tests.support.onnx_models import assert_close, normal, oracle
from tests.support.paths import REPOSITORY
from tests.support.serving import encoders
from tests.support.serving.text import openai_client, write_tiny

pytestmark = pytest.mark.slow

PIP = sys.executable, "-m", "pip", "--quiet"
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}

CLIENT = """
import sys, numpy as np, tritonclient.grpc as triton
image = triton.InferInput("image", [1, 1, 8, 8], "FP32").set_data_from_numpy(np.load("image.npy"))
result = triton.InferenceServerClient(sys.argv[1]).infer("digits", [image])
np.save(sys.argv[2], result.as_numpy("logits"))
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


def install(what, versions, folder):
    """Beside tritonclient. Gives the options of `subprocess` for a user with a read-only home."""
    pins = {"lowest": "\n".join(lowest_constraints()), "newest": ""}
    (constraints := folder / "constraints.txt").write_text(pins[versions])
    run(python_for_anyone(), "-m", "venv", "--without-pip", folder / "venv")
    pip = *PIP, "--python", folder / "venv/bin/python"
    run(*pip, "install", "--no-compile", "--constraint", constraints, what, "tritonclient[all]")
    run(*pip, "check")

    ours = ("STC_", "XDG_", "HF_HOME", "PYTHON")
    environ = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    environ |= {"HOME": str(folder / "home"), "TMPDIR": str(folder / "tmp")}
    environ["PATH"] = f"{folder / 'venv/bin'}:{os.defpath}"
    return {"cwd": folder, "env": environ, **NOBODY}


@contextmanager
def served(stranger, *sources):
    command = ["stc", "serve", *FREE_PORTS, *sources]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **stranger) as process:
        try:
            http_address, address = (announced(process, x) for x in ("HTTP", "gRPC"))
            yield SimpleNamespace(http_address=http_address, address=address)
        finally:
            process.terminate()
    assert process.returncode == 0


def generated(daemon):
    """Texts that have no oracle but the project as the tests run it."""
    with openai_client(daemon) as client:
        messages = [{"role": "user", "content": "Hello"}]
        reply = client.chat.completions.create(model="writer", messages=messages, temperature=0)
        clip = "clip", audio.encoded(audio.noise(1.5), kind="FLAC")
        transcript = client.audio.transcriptions.create(model="listener", file=clip)
    return reply.choices[0].message.content, transcript.text


def check_a_tiny_model_of_each_kind(stranger, folder):
    generators = write_tiny(folder / "writer"), audio.write_whisper(folder / "listener")
    with serve(*generators) as daemon:
        assert all(expected := generated(daemon))
    others = encoders.write_embedder(folder / "embedder"), images.write_classifier(folder / "pets")
    (folder / "writer/model.safetensors").chmod(0o644)  # Its library writes it for the owner alone.
    np.save(folder / "image.npy", image := normal(1, 1, 8, 8))
    picture = images.saved(images.picture(), "JPEG")
    with served(stranger, "builtin://digits", *generators, *others) as daemon:
        assert generated(daemon) == expected
        run("python", "-c", CLIENT, daemon.address, "tmp/logits.npy", **stranger)
        with openai_client(daemon) as client:
            (embedded,) = client.embeddings.create(model="embedder", input="a cat").data
            body = {"model": "pets", "input": [base64.b64encode(picture).decode()]}
            url = f"http://{daemon.http_address}/classify"
            (classified,) = client.post(url, cast_to=object, body=body)["data"]
    assert_close([np.load(folder / "tmp/logits.npy")], oracle(MODEL_PATH, {"image": image}))
    assert_close([np.float32([embedded.embedding])], [encoders.embeddings_of(["a cat"])])
    np.testing.assert_allclose(classified["probs"], images.probabilities_of(picture), 1e-4, 1e-5)


def check_the_readmes_models(stranger):
    with served(stranger, f"hf://{SMOLLM}", f"hf://{published.MINILM}") as daemon:
        [(_, code)], names = code_blocks("../README.md"), {}
        exec(code.replace("127.0.0.1:8000", daemon.http_address), names)
        names["client"].close()
    assert "Paris" in names["reply"].choices[0].message.content
    assert len(names["vector"]) == 384


@pytest.fixture
def sources(wheel):
    return {"wheel": wheel, "git": f"git+{REPOSITORY.as_uri()}"}


@pytest.mark.parametrize(("source", "versions"), [("wheel", "lowest"), ("git", "newest")])
def test_it_serves_for_a_user_with_a_read_only_home(source, versions, sources, outside):
    check_a_tiny_model_of_each_kind(install(sources[source], versions, outside), outside)
    assert list((outside / "home").iterdir()) == []


@pytest.mark.large
@pytest.mark.parametrize("versions", ["lowest", "newest"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_downloads_and_serves_published_models(source, versions, sources, outside):
    stranger = install(sources[source], versions, outside)
    assert "STCP920" in run("stc", "demo", **stranger)
    check_a_tiny_model_of_each_kind(stranger, outside)
    check_the_readmes_models(stranger)
    assert list((outside / "home").iterdir()) == []
