"""Sends spoiled requests to a real daemon, which must refuse each or answer it rightly.

What an accepted request means is decided by Python's json and by tritonclient's messages.
"""

import gzip
import json
import re
import zlib
from contextlib import closing, suppress
from http.client import HTTPConnection

import grpc
import pytest
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from npu.hardware.state.node import create_cards
from tests.fuzz.inference_requests import (
    assert_right,
    changed_bytes,
    changed_tree,
    from_bytes,
    from_values,
    header,
    requests,
    to_bytes,
)
from tests.fuzz.json_requests import answered, refusal
from tests.support.daemons import serve
from tests.support.serving import models

pytestmark = pytest.mark.slow

JSON_LENGTH = "Inference-Header-Content-Length"
# To the daemon, a bare NaN is the same as "NaN".
STRING_OR_WORD = re.compile(r'("(?:[^"\\]|\\.)*")|NaN|-?Infinity')
PATIENCE_S = 60
DEPTHS = {"answered", "answered, though changed", "refused: a tensor", "refused: the message"}
CODINGS = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress}
CONTENTS = {
    "BOOL": "bool_contents",
    "BYTES": "bytes_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64")},
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    create_cards(folder / "cards", 1)
    paths = models.save(
        folder, models.arithmetic(), models.lookup(), models.echo(), models.rename()
    )
    with serve(*paths, "--precision", "fp32", STC_STATE_DIR=str(folder / "cards")) as running:
        yield running
        assert running.metric("stc_serving_requests_total", outcome="internal_error") == 0


def kind_of_refusal(message, changed):
    refusal(message, changed)
    if "range" in message:
        return "refused: on the card"
    if message.startswith(("unknown", "missing")):
        return "refused: a name"
    return "refused: a tensor" if message.startswith("input") else "refused: the message"


def read_body(body, json_bytes, role):
    """A body's JSON, and its inputs or its outputs."""
    text = body[:json_bytes].decode(errors="replace")  # The daemon skips unknown fields unread.
    text = STRING_OR_WORD.sub(lambda match: match[1] or f'"{match[0]}"', text)
    message, rest, tensors = json.loads(text, strict=False), body[json_bytes:], {}
    for entry in message[role]:
        name, datatype, shape = entry["name"], entry["datatype"], entry["shape"]
        assert name not in tensors
        size = (entry.get("parameters") or {}).get("binary_data_size")
        if size is None:
            tensors[name] = from_values(datatype, shape, entry["data"])
        else:
            data, rest = rest[:size], rest[size:]
            tensors[name] = from_bytes(datatype, shape, data)
    assert not rest
    return message, tensors


def post(daemon, model, body, json_bytes, coding, changed):
    headers = {"Content-Encoding": coding, JSON_LENGTH: str(json_bytes)}
    with closing(HTTPConnection(daemon.http_address, timeout=PATIENCE_S)) as connection:
        connection.request("POST", f"/v2/models/{model}/infer", CODINGS[coding](body), headers)
        response = connection.getresponse()
        reply = response.read()
    if response.status != 200:
        message = json.loads(reply)["error"]
        assert response.status in (400, 413, 501) or "wait" in message, message
        return kind_of_refusal(message, changed)
    answer, outputs = read_body(reply, int(response.getheader(JSON_LENGTH, len(reply))), "outputs")
    if json_bytes:
        request, feeds = read_body(body, json_bytes, "inputs")
    elif model == "rename":
        request, feeds = {}, {"old": from_values("BYTES", [1, 1], [body])}
    else:
        request, feeds = {}, {"ids": from_bytes("INT64", [len(body) // 8], body)}
    wanted = {
        each["name"]: (each.get("parameters") or {}).get("classification", 0)
        for each in request.get("outputs") or ()
    }
    assert answer.get("id") == request.get("id")
    assert_right(outputs, model, feeds, wanted)
    return answered(changed)


def test_a_json_body_is_refused_or_answered_rightly(fuzz, daemon):
    def case(value):
        (model, feeds, rest, tree_changes, byte_changes), nested, indent = value
        inputs = [
            header(name, x) | {"data": (x if nested else x.ravel()).tolist()}
            for name, x in feeds.items()
        ]
        tree = changed_tree({"inputs": inputs, **rest}, tree_changes)
        body = changed_bytes(json.dumps(tree, indent=indent).encode(), byte_changes)
        return post(daemon, model, body, len(body), "identity", tree_changes or byte_changes)

    cases = st.tuples(requests(), st.booleans(), st.sampled_from([None, "\t"]))
    assert fuzz(case, cases, quick=80).keys() >= DEPTHS


def test_a_binary_body_is_refused_or_answered_rightly(fuzz, daemon):
    def case(value):
        (model, feeds, rest, tree_changes, byte_changes), coding, binary_output, slip = value
        inputs = [
            header(name, x) | {"parameters": {"binary_data_size": len(to_bytes(x))}}
            for name, x in feeds.items()
        ]
        parameters = rest["parameters"] | {"binary_data_output": binary_output}
        tree = changed_tree({"inputs": inputs, **rest, "parameters": parameters}, tree_changes)
        text = b"" if slip == "no JSON" else json.dumps(tree).encode()
        # Each part is changed alone, so that the header still says where the JSON ends.
        text = text and changed_bytes(text, [each for each in byte_changes if each[0] % 3 == 0])
        blobs = b"".join(map(to_bytes, feeds.values()))
        body = text + changed_bytes(blobs, [each for each in byte_changes if each[0] % 3])
        json_bytes = 0 if slip == "no JSON" else len(text) + slip
        return post(daemon, model, body, json_bytes, coding, tree_changes or byte_changes or slip)

    slips = st.sampled_from([0] * 20 + [-1, 1, "no JSON"])
    cases = st.tuples(requests(), st.sampled_from(list(CODINGS)), st.booleans(), slips)
    assert fuzz(case, cases, quick=80).keys() >= DEPTHS


def grpc_tree(model, feeds, rest, typed):
    def parameters(values):
        return {key: {"int64_param": value} for key, value in values.items()}

    inputs = [header(name, x) for name, x in feeds.items()]
    raw = [] if typed and model != "echo" else [to_bytes(x) for x in feeds.values()]
    for entry, x in zip(inputs, feeds.values(), strict=True) if not raw else ():
        values = [each.encode() if x.dtype == object else each for each in x.ravel().tolist()]
        entry["contents"] = {CONTENTS[entry["datatype"]]: values}
    return {
        "id": rest["id"],
        "parameters": parameters(rest["parameters"]),
        "inputs": inputs,
        "outputs": [x | {"parameters": parameters(x["parameters"])} for x in rest["outputs"]],
        "raw_input_contents": raw,
    }


def assert_answers(response, data):
    request, feeds = service_pb2.ModelInferRequest.FromString(data), {}
    raw = request.raw_input_contents
    assert len(raw) in (0, len(request.inputs))
    for index, x in enumerate(request.inputs):
        assert x.name not in feeds
        if raw:
            feeds[x.name] = from_bytes(x.datatype, x.shape, raw[index])
        else:
            values = list(getattr(x.contents, CONTENTS[x.datatype]))
            feeds[x.name] = from_values(x.datatype, x.shape, values)
    outputs = {
        x.name: from_bytes(x.datatype, x.shape, contents)
        for x, contents in zip(response.outputs, response.raw_output_contents, strict=True)
    }
    counts = {x.name: x.parameters["classification"] for x in request.outputs}
    wanted = {name: count.int64_param or count.uint64_param for name, count in counts.items()}
    assert (response.model_name, response.id) == (request.model_name, request.id)
    assert_right(outputs, request.model_name, feeds, wanted)


@pytest.mark.filterwarnings("ignore:.*got a boolean")
def test_a_grpc_request_is_refused_or_answered_rightly(fuzz, daemon):
    service = "/inference.GRPCInferenceService"
    refusals = {"INVALID_ARGUMENT", "NOT_FOUND", "UNIMPLEMENTED", "RESOURCE_EXHAUSTED"}

    def send(data, streamed):
        """The answer, or else the error's message."""
        if streamed:
            call = channel.stream_stream(f"{service}/ModelStreamInfer")
            (reply,) = call(iter([data]), timeout=PATIENCE_S)
            reply = service_pb2.ModelStreamInferResponse.FromString(reply)
            return reply.error_message or reply.infer_response
        call = channel.unary_unary(f"{service}/ModelInfer").future(data, timeout=PATIENCE_S)
        if call.code() == grpc.StatusCode.OK:
            return service_pb2.ModelInferResponse.FromString(call.result())
        assert call.code().name in refusals or "wait" in call.details(), call
        return call.details()

    def case(value):
        (model, feeds, rest, tree_changes, byte_changes), typed, streamed, padding = value
        tree = grpc_tree(model, feeds, rest, typed)
        right = message = service_pb2.ModelInferRequest(model_name=model, **tree)
        # protobuf cannot write a value of the wrong type, so the next place is tried.
        for shift in range(20 if tree_changes else 0):
            shifted = [(kind, place + shift, new) for kind, place, new in tree_changes]
            with suppress(TypeError, ValueError, AttributeError, OverflowError, SystemError):
                message = type(right)(model_name=model, **changed_tree(tree, shifted))
                break
        # Past each size the daemon reads a message in another way. Of two ids, the last counts.
        data = service_pb2.ModelInferRequest(id=" " * padding).SerializeToString()
        data += changed_bytes(message.SerializeToString(), byte_changes)
        changed = message is not right or byte_changes or len(data) > 2**20
        if isinstance(reply := send(data, streamed), str):
            return kind_of_refusal(reply, changed)
        assert_answers(reply, data)
        return answered(changed)

    paddings = st.sampled_from([0, 0, 2**15, 2**15, 2**20 - 60])
    cases = st.tuples(requests(), st.booleans(), st.booleans(), paddings)
    with grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:
        assert fuzz(case, cases, quick=80).keys() >= DEPTHS
