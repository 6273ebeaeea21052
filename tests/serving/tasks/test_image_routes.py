"""Image classification, on a real daemon."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
import pytest
from PIL import Image

from npu.hardware.state.node import create_cards
from tests.soak.gauges import workers_of
from tests.support import images
from tests.support.daemons import serve
from tests.support.images import LABELS, logits_of, picture, probabilities_of, saved
from tests.support.manuals import code_blocks
from tests.support.serving import encoders
from tests.support.serving.peers import Listing, as_peer, serve_peer
from tests.support.serving.text import post

assert_close = partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-4)

GOOD, BAD = images.good_files(), images.bad_files()
JPEG = GOOD["JPEG rotated"]
TEXT = base64.b64encode(JPEG).decode()


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("image_tasks")
    create_cards(root / "cards", 1)
    folders = (
        images.write_classifier(root / "pets"),
        images.write_classifier(root / "tags", problem_type="multi_label_classification"),
        images.write_classifier(root / "half", ["good"], dtype="float16"),
        images.write_classifier(root / "odd", preprocessor={"image_processor_type": "Other"}),
        encoders.write_classifier(root / "text"),
    )
    for name in ("config.json", "preprocessor_config.json"):  # As Notepad saves them.
        path = root / "tags" / name
        path.write_text(
            json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", None, "\r\n"
        )
    with serve(*folders, "--threads=1", STC_STATE_DIR=str(root / "cards")) as served:
        yield served
        assert served.metric("stc_serving_requests_total", outcome="internal_error") == 0


def upload(daemon, *files, field="file", **fields):
    parts = [(field, ("picture.txt", each, "text/plain")) for each in files]
    url, data = f"http://{daemon.http_address}/classify", {"model": "pets", **fields}
    response = httpx.post(url, data=data, files=parts, trust_env=False, timeout=60)
    return response.status_code, response.json()


def send(daemon, given, **fields):
    return post(daemon, "/classify", {"model": "pets", "input": given, **fields})


def probs(reply):
    assert reply[0] == 200, reply
    return [each["probs"] for each in reply[1]["data"]]


def refusal(reply, status=400):
    assert reply[0] == status, reply
    return reply[1]["error"]["message"]


def test_files_and_base64_give_the_models_scores_with_no_compilation(daemon):
    compiled = daemon.metric("stc_serving_compilations_total", model="pets")
    files, expected = GOOD.values(), list(map(probabilities_of, GOOD.values()))
    assert_close(probs(upload(daemon, *files)), expected)
    assert_close(probs(send(daemon, [base64.b64encode(x).decode() for x in files])), expected)
    assert_close(probs(send(daemon, f"data:image/png;base64,{TEXT}")), [probabilities_of(JPEG)])
    assert daemon.metric("stc_serving_compilations_total", model="pets") == compiled > 0
    assert daemon.metric("stc_serving_decoded_files_total", kind="image", outcome="ok") > len(files)


def test_curl_sends_a_file_and_gets_the_best_labels(daemon, tmp_path):
    (path := tmp_path / "cat.jpg").write_bytes(JPEG)
    form = ["-F", "model=pets", "-F", "top_k=3", "-F", f"file=@{path}"]
    url = f"{daemon.http_address}/classify"
    output = subprocess.check_output(["curl", "-sS", "--noproxy", "*", url, *form])
    (entry,), expected = json.loads(output)["data"], probabilities_of(JPEG)
    best = np.argsort(-expected)[:3]
    assert [each["label"] for each in entry["top"]] == [LABELS[n] for n in best]
    assert_close([each["score"] for each in entry["top"]], expected[best])
    assert entry["label"] == LABELS[best[0]]
    assert len(send(daemon, TEXT, top_k=99)[1]["data"][0]["top"]) == len(LABELS)
    assert len(send(daemon, "a cat", model="text", top_k=2)[1]["data"][0]["top"]) == 2


def test_scores_are_as_the_pipeline_of_transformers_chooses(daemon):
    logits = logits_of(JPEG)
    assert_close(probs(send(daemon, TEXT, model="tags")), [1 / (1 + np.exp(-logits))])
    assert_close(probs(upload(daemon, JPEG, raw_scores="true")), [logits])
    one = 1 / (1 + np.exp(-logits_of(JPEG, 1)))
    assert_close(probs(send(daemon, TEXT, model="half")), [one], atol=2e-3)  # It is FP16.


def test_large_files_decode_within_the_memory_that_they_reserve(daemon):
    large = picture(64, 48, mode="RGBA").resize((4000, 3000), Image.NEAREST)
    files = [
        saved(large.convert("CMYK"), "JPEG", progressive=True),
        saved(large, "WEBP", lossless=True, method=0, quality=0),
        saved(large, save_all=True, append_images=[picture(mode="RGBA")], disposal=2),
    ]
    assert_close(probs(upload(daemon, *files)), list(map(probabilities_of, files)))


def test_json_may_be_long_only_for_images(daemon):
    file = saved(picture(1000, 900), compress_level=0)
    text = base64.b64encode(file).decode()
    assert_close(probs(send(daemon, text)), [probabilities_of(file)])
    assert "multipart/form-data" in refusal(send(daemon, [text] * 5), 413)
    assert "at most 2097152 bytes" in refusal(send(daemon, [[]] * 10**6), 413)
    assert "at most 2097152 bytes" in refusal(send(daemon, text, model="text"), 413)


def test_bad_files_are_refused_beside_good_ones_that_share_batches(daemon):
    def check(name):
        if name in GOOD:
            assert_close(probs(upload(daemon, GOOD[name])), [probabilities_of(GOOD[name])])
        else:
            assert re.search(BAD[name][1], refusal(upload(daemon, BAD[name][0])))

    names = np.random.default_rng(0).permutation([*GOOD, *BAD])
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(check, names))
    assert "image 1: the image is corrupt" in refusal(upload(daemon, JPEG, JPEG[:999], JPEG))
    assert daemon.metric("stc_serving_decoding_queued_files", kind="image") == 0


def test_no_url_is_fetched_and_no_path_is_read(daemon, tmp_path):
    (path := tmp_path / "cat.jpg").write_bytes(JPEG)
    for url in (
        f"http://{daemon.http_address}/cat.jpg",
        f" HTTPS://{daemon.http_address}/",
        path.as_uri(),
    ):
        assert "fetches no URL" in refusal(send(daemon, [TEXT, url]))
    assert "reads no path" in refusal(send(daemon, str(path)))
    assert "-F file=@PATH" in refusal(upload(daemon, JPEG, file=str(path)))


@pytest.mark.parametrize(
    ("given", "fields", "message"),
    [
        ([], {}, "expected 1 to 256 images, got 0"),
        ([""] * 257, {}, "expected 1 to 256 images, got 257"),
        ("猫", {}, "expected an image in base64"),
        ("data:image/png,abc", {}, "expected a data: URL"),
        (7, {}, '"input": expected'),
        (TEXT, {"top_k": 0}, '"top_k": expected'),
        (TEXT, {"truncate": True}, '"truncate" is not supported'),
        (TEXT, {"model": "odd"}, 'image_processor_type "Other" is not supported'),
    ],
    ids=range(8),
)
def test_a_wrong_request_is_told_what_to_change(daemon, given, fields, message):
    assert message in refusal(send(daemon, given, **fields))


def test_a_wrong_form_is_told_what_to_change(daemon):
    assert 'a file named "file"' in refusal(upload(daemon, JPEG, field="image"))
    assert "classifies text" in refusal(upload(daemon, JPEG, model="text"))


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP])
def test_requests_outlive_the_decoding_processes(daemon, harm):
    probs(upload(daemon, JPEG, JPEG))
    decoders = workers_of(daemon.process.pid, b"decoding")
    assert decoders
    for pid in decoders:
        os.kill(pid, harm)
    assert_close(probs(upload(daemon, JPEG, JPEG)), [probabilities_of(JPEG)] * 2)


def test_the_images_of_different_callers_share_a_run(tmp_path):
    create_cards(tmp_path / "cards", 1)
    images.write_classifier(tmp_path / "models/pets/1")
    (tmp_path / "models/pets/config.pbtxt").write_text(
        "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 50000000 }"
    )
    files, flags = [JPEG, JPEG[:999], GOOD["WebP"]], ["--model-repository", tmp_path / "models"]
    with (
        serve(*flags, STC_STATE_DIR=str(tmp_path / "cards")) as daemon,
        ThreadPoolExecutor() as pool,
    ):
        first, bad, second = pool.map(partial(upload, daemon), files)
        assert daemon.metric("stc_serving_batch_rows_count", model="pets") == 1
    assert_close(probs(first) + probs(second), list(map(probabilities_of, files[::2])))
    assert "truncated" in refusal(bad)


def test_a_form_and_json_are_forwarded_to_the_peer_that_has_the_model(daemon, tmp_path):
    create_cards(tmp_path / "cards", 1)
    (listing := Listing(tmp_path / "peers.json")).declare(["pets"], [as_peer(daemon)])
    with serve_peer(listing, STC_STATE_DIR=str(tmp_path / "cards")) as front:
        for reply in (upload(front, JPEG), send(front, TEXT)):
            assert_close(probs(reply), [probabilities_of(JPEG)])
        assert "truncated" in refusal(upload(front, JPEG[:999]))


def test_the_manuals_client_prints_labels(daemon, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cat.jpg").write_bytes(JPEG)
    ((_, code),) = code_blocks("tasks/images.md")
    exec(code.replace("127.0.0.1:8000", daemon.http_address).replace("resnet-50", "pets"), {})
    assert capsys.readouterr().out.split()[0] == LABELS[logits_of(JPEG).argmax()]


@pytest.mark.model
def test_resnet_50_has_the_top_five_of_transformers(tmp_path):
    from huggingface_hub import hf_hub_download
    from skimage import data
    from transformers import pipeline

    from tests.support.published import resnet50_path

    (folder := tmp_path / "resnet").mkdir()
    shutil.copy(resnet50_path(), folder / "model.onnx")
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copy(hf_hub_download("microsoft/resnet-50", name), folder)
    files = [
        saved(Image.fromarray(data.chelsea()), "JPEG"),
        saved(Image.fromarray(data.coffee()).rotate(90, expand=True), "JPEG", 6),
        saved(Image.fromarray(data.astronaut()).convert("CMYK"), "JPEG"),
        saved(Image.fromarray(data.camera()), "JPEG", progressive=True),
    ]
    reference = pipeline("image-classification", "microsoft/resnet-50")
    create_cards(tmp_path / "cards", 1)
    with serve(folder, "--threads=1", STC_STATE_DIR=str(tmp_path / "cards")) as daemon:
        _, answer = upload(daemon, *files, model="resnet", top_k=5)
    for file, entry in zip(files, answer["data"], strict=True):
        expected = reference(base64.b64encode(file).decode())
        assert [x["label"] for x in entry["top"]] == [x["label"] for x in expected]
        assert_close([x["score"] for x in entry["top"]], [x["score"] for x in expected])


def test_a_chat_with_it_is_told_its_task(daemon):
    body = {"model": "pets", "messages": [{"role": "user", "content": "Hello"}]}
    reply = post(daemon, "/v1/chat/completions", body)
    assert "its task is image-classification" in refusal(reply)
