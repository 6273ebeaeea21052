"""A classifier with strings at both ends and a ZipMap, and BF16, served to stock clients."""

import asyncio
import json

import httpx
import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from npu.errors import InputError
from npu.hardware.state.node import create_cards
from serving.api.kserve.grpc import codec as grpc_codec
from serving.api.kserve.grpc.protocol import INFER
from serving.api.kserve.http import codec as http_codec
from serving.core.request_limits import MAX_DESCRIPTION_BYTES, MAX_STRINGS
from serving.errors import TooLargeError
from tests.support.daemons import serve, stc
from tests.support.serving import models
from tests.support.serving.configs import PATIENT_PAIR
from tests.support.serving.rig import put_model, running_server

PETS = """
    pets (string[n,1] sound) => (string[n] label, seq(map(string, float)) scores) {
        sounds = Constant <value_strings = ["miaow", "woof"]> ()
        classes = Constant <value_strings = ["cat", "dog"]> ()
        matches = Equal (sound, sounds)
        p = Cast <to = 1> (matches)
        best = ArgMax <axis = 1, keepdims = 0> (p)
        label = Gather (classes, best)
        scores = ai.onnx.ml.ZipMap <classlabels_strings = ["cat", "dog"]> (p)
    }"""
HALVES = "halves (bfloat16[n,2] x) => (bfloat16[n,2] y) { y = Neg (x) }"
# Each row of its output is its one input.
REPEAT = """
    repeat (string[1] x, int64[1] count) => (string[n] y) { y = Expand (x, count) }"""


def column(*texts):
    return np.array(texts, object).reshape(-1, 1)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strings")
    create_cards(folder / "cards", 1)
    paths = models.save(folder, models.rename(), *map(models.model, (PETS, HALVES, REPEAT)))
    with serve(*paths, STC_STATE_DIR=str(folder / "cards")) as running:
        yield running


def post(served, model, inputs, **rest):
    url = f"http://{served.http_address}/v2/models/{model}/infer"
    return httpx.post(url, json={"inputs": inputs, **rest}, trust_env=False, timeout=60)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["grpc", "binary", "json"])
def test_tritonclient_sends_and_gets_strings(served, form):
    api = tritonclient.grpc if form == "grpc" else tritonclient.http
    options = {} if form == "grpc" else {"binary_data": form == "binary"}
    sound = api.InferInput("sound", [3, 1], "BYTES")
    sound.set_data_from_numpy(column("woof", "möö", "miaow"), **options)
    outputs = [api.InferRequestedOutput(name, **options) for name in ("label", "scores")]
    with api.InferenceServerClient(served.address if form == "grpc" else served.http_address) as to:
        result = to.infer("pets", [sound], outputs=outputs)
        top = to.infer("pets", [sound], outputs=[api.InferRequestedOutput("scores", class_count=1)])
    assert result.as_numpy("label").astype(str).tolist() == ["dog", "cat", "cat"]
    assert result.as_numpy("scores").tolist() == [[0, 1], [0, 0], [1, 0]]
    assert top.as_numpy("scores")[0, 0] == b"1.000000:1:dog"


@pytest.mark.slow
def test_the_configuration_of_a_model_with_strings_has_tritons_type(served):
    config = served.client.get_model_config("pets", as_json=True)["config"]
    assert [each["data_type"] for each in config["output"]] == ["TYPE_STRING", "TYPE_FP32"]


@pytest.mark.slow
def test_any_bytes_come_back_as_they_went(served):
    texts = [b"\xff\0", b"", bytes(range(256)) * 9000, *(b"%d" % n for n in range(20_000))]
    new = served.infer("rename", {"old": column(b"a", *texts)})["new"]
    assert new.ravel().tolist() == ["é".encode(), *texts]


@pytest.mark.slow
def test_an_answer_of_too_many_or_too_long_strings_is_refused(served):
    for text, count in ((b"x", MAX_STRINGS + 1), (bytes(2**20), MAX_STRINGS)):
        with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
            served.infer("repeat", {"x": np.array([text], object), "count": np.array([count])})
    text = {"name": "x", "datatype": "BYTES", "shape": [1], "data": ["x" * 500_000]}
    count = {"name": "count", "datatype": "INT64", "shape": [1], "data": [MAX_STRINGS]}
    assert post(served, "repeat", [text, count]).status_code == 507


@pytest.mark.slow
def test_stc_infer_takes_files_of_text_and_of_wider_floats(served, tmp_path):
    np.save(tmp_path / "sound.npy", np.array([["woof"]]))
    np.save(tmp_path / "x.npy", np.float32([[1.5, -256]]))
    server = ("--server", served.address)
    printed = stc("infer", "pets", "-i", tmp_path / "sound.npy", *server).stdout
    assert printed.startswith('label: string [1] "dog"\n')
    printed = stc("infer", "halves", "-i", tmp_path / "x.npy", *server).stdout
    assert printed == "y: bfloat16 [1,2] -1.5 256\n"


@pytest.mark.anyio
async def test_requests_of_strings_share_a_batch_and_keep_their_own(tmp_path):
    put_model(tmp_path, "m", models.rename(), config=PATIENT_PAIR)
    async with running_server(tmp_path) as rig:
        requests = (rig.infer("m", {"old": column(text)}) for text in (b"x", b"y", b"a", b"z"))
        answers = await asyncio.gather(*await rig.start(*requests))
        assert [x["new"].item().decode() for x in answers] == ["x", "y", "é", "z"]
        assert rig.batches("m") == {2: 2}
        with pytest.raises(InputError, match="no scores to classify"):
            await rig.infer("m", {"old": column(b"x")}, outputs={"new": 1})


def test_too_many_strings_are_refused_before_any_is_read():
    entries = [{"name": x, "datatype": "BYTES", "shape": [MAX_STRINGS // 2 + 1]} for x in "ab"]
    body = json.dumps({"inputs": entries}).encode()
    with pytest.raises(TooLargeError, match="elements of BYTES tensors"):
        http_codec.decode_request(body, len(body))
    with pytest.raises(TooLargeError, match="elements of BYTES tensors"):
        grpc_codec.decode_request(INFER.request(inputs=entries))


def test_long_typed_strings_are_not_cut():
    texts = [b"\x80" * 50_000, b"", b"short"] * 20
    entry = {"name": "x", "datatype": "BYTES", "shape": [60], "contents": {"bytes_contents": texts}}
    data = INFER.request(inputs=[entry]).SerializeToString()
    assert grpc_codec.decode_request(*grpc_codec.parse_request(data)).inputs["x"].tolist() == texts


def test_json_strings_may_come_before_long_lists_of_numbers_but_not_be_long():
    def decoded(texts, count):
        strings = {"name": "s", "datatype": "BYTES", "shape": [2, 1], "data": texts}
        numbers = {"name": "x", "datatype": "INT8", "shape": [count], "data": [1] * count}
        body = json.dumps({"inputs": [strings, numbers]}).encode()
        return http_codec.decode_request(body, len(body))[0].inputs

    inputs = decoded([["NaN"], ['"data":[1]']], MAX_DESCRIPTION_BYTES // 2)
    assert (inputs["s"].tolist(), inputs["x"].min()) == ([[b"NaN"], [b'"data":[1]']], 1)
    with pytest.raises(TooLargeError, match="send long BYTES tensors as binary data"):
        decoded(["a", "b" * MAX_DESCRIPTION_BYTES], 1)


def test_json_has_bf16_outputs_but_only_strings_of_utf8():
    def text(tensor):
        form = http_codec.ResponseFormat()
        parts, _ = http_codec.encode_response("m", "1", {"y": tensor}, form, lambda _: None)
        return json.loads(b"".join(parts))["outputs"][0]["data"]

    assert text(np.array([1.5, np.inf], ml_dtypes.bfloat16)) == [1.5, np.inf]
    with pytest.raises(InputError, match="not UTF-8"):
        text(column(b"\xff"))
