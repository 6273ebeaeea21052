"""The manual's commands that need a daemon, a shell or other programs, on tiny stand-in models."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import tritonclient.grpc
import tritonclient.http

from npu.hardware.state.node import create_cards
from npu.tools.inspect import inspect
from tests.manual.shell import Shell
from tests.support import images
from tests.support.audio import write_whisper
from tests.support.checkpoints import write_checkpoint
from tests.support.daemons import serve, triton_inputs
from tests.support.file_servers import write_certificate
from tests.support.manuals import DOCS, code_blocks, run_manual
from tests.support.onnx_decoders import plain_decoder, write_decoder
from tests.support.onnx_models import ModelBuilder, normal, small_classifier
from tests.support.serving.encoders import write_embedder
from tests.support.serving.rig import put_model
from tests.support.serving.text import post

pytestmark = pytest.mark.slow

FIRST_SERVER = "getting-started/first-server.md"
SCRIPT = (
    "import numpy, npu\nnpu.InferenceSession('model.onnx').run(None, {'x': numpy.load('x.npy')})"
)


def negation(*shape):
    m = ModelBuilder()
    return m.build(m.Neg(m.input("x", shape)))


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """On two cards, in a folder that has the files which the pages name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STC_STATE_DIR", str(tmp_path / "cards"))
    create_cards(tmp_path / "cards", 2)
    Path("docs").symlink_to(DOCS)
    write_whisper(Path("whisper-tiny"))
    write_embedder(Path("all-MiniLM-L6-v2"))
    images.write_classifier(Path("resnet-50"))
    Path("cat.jpg").write_bytes(images.saved(images.picture(), "JPEG"))
    onnx.save(small_classifier(), "classifier.onnx")
    onnx.save(negation("batch_size", "sequence_length"), "model.onnx")
    np.save("x.npy", normal(2, 3))
    Path("script.py").write_text(SCRIPT)
    put_model(Path("models"), "digits", negation("n", 1, 8, 8))
    np.save("image.npy", normal(1, 1, 8, 8))
    write_certificate("server.pem", "server.key")
    shutil.copy("server.pem", "ca.pem")
    with Shell() as opened:
        yield opened


@pytest.mark.parametrize(
    ("page", "start", "printed"),
    [
        ("tasks/audio.md", "stc serve", r'^\{"text": ?"'),
        ("tasks/images.md", "optimum-cli", r'"top": ?\[\{'),
        ("security.md", "openssl", r"float32 \[1,1,8,8\]"),
        ("kubernetes/faults.md", "stc fault", r"(?s)overheat.*hang.*reset"),
        ("models/npc-clusters.md", "stc estimate", r"(?i)latency"),
    ],
)
def test_a_block_runs(shell, page, start, printed):
    assert re.search(printed, shell.run(page, start))


def test_the_first_server_answers_curl_stc_and_grpcurl(shell):
    shell.run(FIRST_SERVER, "stc serve builtin")
    shell.run(FIRST_SERVER, "curl")
    assert np.load("logits.npy").shape == (1, 10)
    assert '"name": "logits"' in shell.run("serving/clients.md", "grpcurl")


@pytest.mark.parametrize(
    ("page", "start", "model"),
    [
        (FIRST_SERVER, "stc serve classifier", "digits"),
        ("generation/api.md", "stc serve", "SmolLM2-135M-Instruct"),
        ("tasks/text.md", "stc serve", "all-MiniLM-L6-v2"),
    ],
)
def test_a_daemon_has_the_model_that_its_page_goes_on_to_call(shell, page, start, model):
    write_checkpoint(Path("SmolLM2-135M-Instruct"))
    shell.run(page, start)
    assert shell.daemon.client.is_model_ready(model)


def test_an_exported_decoder_is_served_as_a_language_model(shell):
    write_decoder(Path("pythia"), plain_decoder())
    shell.run("generation/models.md", "optimum-cli")
    request = {"model": "pythia", "prompt": "Hi", "max_tokens": 2, "ignore_eos": True}
    assert post(shell.daemon, "/v1/completions", request)[1]["usage"]["completion_tokens"] == 2


def test_a_query_of_the_cards_prints_the_columns_that_are_shown(shell):
    [(_, transcript)] = code_blocks(page := "kubernetes/monitoring.md", "console")
    shown, printed = transcript.splitlines()[1:], shell.run(page, "stc smi").splitlines()
    assert [re.sub(r"\d+", "0", x) for x in printed[:2]] == [re.sub(r"\d+", "0", x) for x in shown]


def test_the_debugger_runs_a_model_and_a_script(shell):
    printed = shell.run("programming/debugging.md", "stc gdb model", typed="run\n")
    assert printed.count("has ended") == 2, printed


def test_a_batch_session_of_the_debugger_ends_at_a_nan_with_status_3(shell):
    m = ModelBuilder()
    onnx.save(m.build(m.Log(m.input("x", [2, 3]))), "model.onnx")
    np.save("x.npy", np.full((2, 3), -7, np.float32))
    assert "-7" in shell.run("programming/debugging.md", "stc gdb --batch", status=3)


def test_the_fragments_for_tritonclient_run(shell):
    for name in ("classifier", "minilm"):
        put_model(Path("models"), name, negation("n", 3))
    loads = "--model-control=explicit", "--load-model=classifier", "--load-model=minilm"
    with serve("--model-repository=models", *loads) as daemon:
        with tritonclient.http.InferenceServerClient(daemon.http_address) as client:
            run_manual("serving/repository.md", client=client, json=json)
            assert client.get_model_config("classifier")["max_batch_size"] == 16

        [(_, code)] = code_blocks("kubernetes/operating.md")
        code, count = re.subn(r"(?<=dns:///)[\w.:-]+", daemon.address, code)
        assert count == 1
        inputs = triton_inputs({"x": normal(1, 3)})
        exec(code, names := {"tritonclient": tritonclient, "inputs": inputs, "token": "unused"})
        names["client"].close()
        assert daemon.metric("stc_serving_requests_total", model="minilm", outcome="ok") == 1


def test_each_checksum_recipe_gives_what_stc_inspect_prints(tmp_path, capsys):
    single, external, task = (tmp_path / name for name in ("single", "external", "task"))
    for folder in (single, external, task / "onnx"):
        folder.mkdir(parents=True)
    onnx.save(small_classifier(), single / "model.onnx")
    options = {"save_as_external_data": True, "location": "model.onnx_data", "size_threshold": 0}
    onnx.save(small_classifier(), external / "model.onnx", **options)
    embedder = write_embedder(tmp_path / "embedder")
    for name in ("config.json", "onnx/model.onnx", "tokenizer.json"):
        shutil.copy(embedder / Path(name).name, task / name)

    recipes = re.findall(r"`(sha256sum .*?)`", (DOCS / "serving/repository.md").read_text())
    for recipe, folder in zip(recipes, (single, external, task), strict=True):
        listed = subprocess.check_output(recipe.replace(r"\|", "|"), shell=True, cwd=folder)
        inspect(str(folder), sha256=True)
        assert capsys.readouterr().out.split() == listed.decode().split()[:1], recipe
