"""The unary calls, made to a real daemon with unmodified tritonclient."""

from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse
from tritonclient.grpc.model_config_pb2 import TYPE_FP32
from tritonclient.grpc.service_pb2 import ModelInferRequest, RepositoryIndexRequest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub
from tritonclient.utils import InferenceServerException

from tests.support.daemons import triton_inputs
from tests.support.serving.models import DTYPES, TABLE

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = A + 1
IDS = {"name": "ids", "datatype": "INT64", "shape": [2]}


@pytest.fixture
def channel(daemon):
    with grpc.insecure_channel(daemon.address) as opened:
        yield opened


@pytest.fixture
def send(channel):
    """Sends a request that tritonclient's own interface would not build."""
    stub = GRPCInferenceServiceStub(channel)
    return lambda **fields: stub.ModelInfer(ModelInferRequest(**fields))


def assert_still_answers(daemon):
    np.testing.assert_array_equal(
        daemon.infer("lookup", {"ids": np.array([4, 0])})["rows"], TABLE[[4, 0]]
    )


def extremes(dtype):
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.array([0, -1.5]).astype(dtype)


def test_the_daemon_is_live_ready_and_says_what_it_is(daemon):
    assert daemon.client.is_server_live()
    assert daemon.client.is_server_ready()
    metadata = daemon.client.get_server_metadata()
    assert (metadata.name, metadata.version) == ("stream-npu", version("stream-npu"))
    assert {"classification", "model_configuration", "statistics"} <= set(metadata.extensions)


@pytest.mark.parametrize(
    ("name", "model_version", "ready"),
    [("lookup", "", True), ("lookup", "1", True), ("lookup", "2", False), ("absent", "", False)],
)
def test_only_a_served_version_is_ready(daemon, name, model_version, ready):
    assert daemon.client.is_model_ready(name, model_version) is ready


def test_metadata_gives_symbolic_sizes_as_minus_one(daemon):
    assert daemon.client.get_model_metadata("lookup", as_json=True) == {
        "name": "lookup",
        "versions": ["1"],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "ids", "datatype": "INT64", "shape": ["-1"]}],
        "outputs": [{"name": "rows", "datatype": "FP32", "shape": ["-1", "4"]}],
    }


def test_an_answer_has_every_output_the_id_and_the_version_used(daemon):
    result = daemon.client.infer("arithmetic", triton_inputs({"b": B, "a": A}), request_id="r-7")
    response = result.get_response()
    assert (response.model_name, response.model_version, response.id) == ("arithmetic", "1", "r-7")
    np.testing.assert_array_equal(result.as_numpy("sum"), A + B, strict=True)
    np.testing.assert_array_equal(result.as_numpy("product"), A * B, strict=True)


@pytest.mark.parametrize("names", [["product"], ["product", "sum"]])
def test_only_the_requested_outputs_come_back_in_their_order(daemon, names):
    requested = [triton.InferRequestedOutput(name) for name in names]
    outputs = daemon.infer("arithmetic", {"a": A, "b": B}, outputs=requested)
    assert list(outputs) == names
    np.testing.assert_array_equal(outputs["product"], A * B)


def test_every_datatype_makes_the_round_trip(daemon):
    outputs = daemon.infer("echo", {f"in_{name}": extremes(DTYPES[name]) for name in DTYPES})
    for name, dtype in DTYPES.items():
        np.testing.assert_array_equal(outputs[f"out_{name}"], extremes(dtype), strict=True)


def test_typed_inputs_get_a_raw_answer(send):
    response = send(model_name="lookup", inputs=[IDS | {"contents": {"int64_contents": [3, 1]}}])
    np.testing.assert_array_equal(triton.InferResult(response).as_numpy("rows"), TABLE[[3, 1]])


def test_a_request_may_be_larger_than_grpcs_default_of_4_mib(daemon):
    ones = np.ones((400_000, 3), np.float32)
    np.testing.assert_array_equal(daemon.infer("arithmetic", {"a": ones, "b": ones})["sum"], 2)


def test_a_request_over_64_mib_is_refused(daemon, send):
    with pytest.raises(grpc.RpcError) as refusal:
        send(model_name="lookup", inputs=[IDS], raw_input_contents=[bytes(64 << 20)])
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert f"at most {64 << 20} bytes" in refusal.value.details()
    assert_still_answers(daemon)


def test_concurrent_callers_each_get_their_own_answer(daemon):
    def add(number):
        return daemon.infer("arithmetic", {"a": A, "b": B + number})["sum"]

    with ThreadPoolExecutor(16) as callers:
        for number, answer in enumerate(callers.map(add, range(200))):
            np.testing.assert_array_equal(answer, A + B + number)


@pytest.mark.parametrize(
    ("model", "feeds", "options", "status", "words"),
    [
        ("lookup", {"idz": np.array([1])}, {}, "INVALID_ARGUMENT", ["idz", "ids"]),
        ("arithmetic", {"a": A}, {}, "INVALID_ARGUMENT", ['"b"']),
        ("lookup", {"ids": np.int32([1])}, {}, "INVALID_ARGUMENT", ['"ids"', "int64", "int32"]),
        ("lookup", {"ids": np.array([[1, 2]])}, {}, "INVALID_ARGUMENT", ['"ids"', "[1, 2]"]),
        ("arithmetic", {"a": A, "b": B.T}, {}, "INVALID_ARGUMENT", ['"b"', "[3,2]"]),
        ("lookup", {"ids": np.array([0, 5])}, {}, "INVALID_ARGUMENT", ["index", "range"]),
        (
            "lookup",
            {"ids": np.array([1])},
            {"outputs": [triton.InferRequestedOutput("columns")]},
            "INVALID_ARGUMENT",
            ["columns", "rows"],
        ),
        ("absent", {"a": A}, {}, "NOT_FOUND", ['unknown model "absent"', '"lookup"']),
        ("é" * 100_000, {"a": A}, {}, "NOT_FOUND", ['unknown model "éé']),
        ("lookup", {"a": A}, {"model_version": "2"}, "NOT_FOUND", ['version "1", got "2"']),
        ("lookup", {"a": A}, {"sequence_id": 9}, "UNIMPLEMENTED", ["sequence_"]),
    ],
    ids=[
        *("input name", "missing input", "type", "rank", "size", "index out of range"),
        *("output name", "model", "endless name", "version", "sequence"),
    ],
)
def test_a_callers_mistake_is_explained(daemon, model, feeds, options, status, words):
    with pytest.raises(InferenceServerException) as refusal:
        daemon.infer(model, feeds, **options)
    assert refusal.value.status() == f"StatusCode.{status}"
    for word in words:
        assert word in refusal.value.message().lower()
    assert_still_answers(daemon)


def test_a_wrong_byte_length_is_explained(daemon, send):
    with pytest.raises(grpc.RpcError) as refusal:
        send(model_name="lookup", inputs=[IDS], raw_input_contents=[bytes(15)])
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert refusal.value.details() == 'input "ids": expected 16 bytes for INT64 [2], got 15'
    assert_still_answers(daemon)


def test_bytes_that_are_no_message_are_the_callers_mistake(daemon, channel):
    before = daemon.metric("stc_serving_requests_total", outcome="invalid_input")
    with pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff\xff")
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert daemon.metric("stc_serving_requests_total", outcome="invalid_input") == before + 1
    assert_still_answers(daemon)


@pytest.mark.parametrize(
    "call", ["get_model_metadata", "get_model_config", "get_inference_statistics"]
)
def test_a_question_about_an_unknown_model_is_not_found(daemon, call):
    with pytest.raises(InferenceServerException, match="NOT_FOUND"):
        getattr(daemon.client, call)("absent")


def test_shared_memory_is_unimplemented(daemon):
    with pytest.raises(InferenceServerException, match="UNIMPLEMENTED"):
        daemon.client.get_system_shared_memory_status()


def test_a_classification_gives_the_largest_values_with_their_indices(daemon):
    top_two = [triton.InferRequestedOutput("logits", class_count=2)]
    feeds = {"image": np.ones((1, 1, 8, 8), np.float32)}
    logits = daemon.infer("digits", feeds)["logits"][0]
    classes = daemon.infer("digits", feeds, outputs=top_two)["logits"]
    values, indices = zip(*(each.split(b":") for each in classes.flat), strict=True)
    assert [int(index) for index in indices] == list(np.argsort(-logits)[:2])
    assert float(values[0]) == pytest.approx(logits.max(), rel=1e-4)


def test_a_request_may_have_a_priority_and_a_timeout(daemon):
    outputs = daemon.infer("lookup", {"ids": np.array([2])}, priority=1, timeout=600_000_000)
    np.testing.assert_array_equal(outputs["rows"], TABLE[[2]])


def test_the_configuration_agrees_with_the_metadata(daemon):
    config = daemon.client.get_model_config("lookup").config
    (output,) = config.output
    batch_axis = [-1] if config.max_batch_size else []
    assert (config.name, output.name, output.data_type) == ("lookup", "rows", TYPE_FP32)
    assert [*batch_axis, *output.dims] == [-1, 4]


def test_statistics_count_each_answer(daemon):
    def successes():
        (statistics,) = daemon.client.get_inference_statistics("lookup").model_stats
        return statistics.inference_stats.success.count

    before = successes()
    assert_still_answers(daemon)
    assert successes() == before + 1
    everything = daemon.client.get_inference_statistics().model_stats
    assert {"lookup", "echo"} <= {statistics.name for statistics in everything}


def test_the_index_lists_what_is_served(daemon):
    index = daemon.client.get_model_repository_index().models
    assert ("lookup", "1", "READY") in [(each.name, each.version, each.state) for each in index]


def test_there_is_no_second_repository(channel):
    with pytest.raises(grpc.RpcError, match="expected an empty repository_name"):
        GRPCInferenceServiceStub(channel).RepositoryIndex(
            RepositoryIndexRequest(repository_name="other")
        )


@pytest.mark.parametrize("call", ["load_model", "unload_model"])
def test_model_control_is_off_by_default(daemon, call):
    with pytest.raises(InferenceServerException, match="PERMISSION_DENIED"):
        getattr(daemon.client, call)("lookup")
    assert_still_answers(daemon)


@pytest.mark.parametrize("release", ["v1", "v1alpha"])
def test_reflection_describes_every_service_that_it_lists(channel, release):
    path = f"/grpc.reflection.{release}.ServerReflection/ServerReflectionInfo"
    call = channel.stream_stream(
        path, ServerReflectionRequest.SerializeToString, ServerReflectionResponse.FromString
    )

    def ask(**question):
        (answer,) = call(iter([ServerReflectionRequest(**question)]))
        return answer

    names = [each.name for each in ask(list_services="").list_services_response.service]
    assert names == ["grpc.health.v1.Health", "inference.GRPCInferenceService"]
    pool = DescriptorPool()
    for name in names:
        files = ask(file_containing_symbol=name).file_descriptor_response.file_descriptor_proto
        for file in reversed(files):  # Its imports follow it.
            pool.AddSerializedFile(file)
        assert pool.FindServiceByName(name).methods
