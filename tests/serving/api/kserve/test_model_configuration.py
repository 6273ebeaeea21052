"""Programs that read a model's configuration with tritonclient, as Triton's examples do."""

import ast
import json

import numpy as np
import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http
from google.protobuf import json_format
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInput
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from tests.support.daemons import serve
from tests.support.serving import models
from tests.support.serving.rig import put_model

# Both give the mean of each colour. The second has a fixed batch, which its configuration hides.
CLASSIFIERS = {
    "planar": (
        "m (float[n,3,4,6] x) => (float[n,3] y) { y = ReduceMean <axes=[2,3], keepdims=0> (x) }",
        """max_batch_size: 4
        input { name: "x" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [3, 4, 6] }
        output { name: "y" data_type: TYPE_FP32 dims: 3 label_filename: "colours.txt" }""",
    ),
    "interleaved": (
        "m (float[1,4,6,3] x) => (float[1,1,1,3] y) { y = ReduceMean <axes=[1,2]> (x) }",
        """input { name: "x" data_type: TYPE_FP32 format: FORMAT_NHWC dims: [4, 6, 3]
                   reshape { shape: [1, 4, 6, 3] } }
        output { name: "y" data_type: TYPE_FP32 dims: 3 reshape { shape: [1, 1, 1, 3] }
                 label_filename: "colours.txt" }""",
    ),
}
METADATA = {"description": "trained on /data/coco.yaml", "names": {0: "person"}}


@pytest.fixture(scope="module")
def repository_daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, (graph, config) in CLASSIFIERS.items():
        put_model(root, name, models.model(graph), config=config)
        (root / name / "colours.txt").write_text("red\ngreen\nblue\n")
    config = f'parameters {{ key: "metadata" value {{ string_value: "{METADATA}" }} }}'
    put_model(root, "detector", models.lookup(), version=0, config=config)
    with serve("--model-repository", root, "--model-control=explicit") as daemon:
        yield daemon


@pytest.fixture(params=[grpc, http], ids=["gRPC", "HTTP"])
def protocol(request):
    return request.param


@pytest.fixture
def client(repository_daemon, protocol):
    address = repository_daemon.address if protocol is grpc else repository_daemon.http_address
    with protocol.InferenceServerClient(address) as connected:
        yield connected


def config_of(client, name):
    if isinstance(client, http.InferenceServerClient):
        return client.get_model_config(name)
    return client.get_model_config(name, as_json=True)["config"]


def classify(client, protocol, name, colour):
    """The top two classes of an image of one colour, knowing only the model's name."""
    config = json_format.ParseDict(config_of(client, name), ModelConfig())
    metadata = client.get_model_metadata(name, **({"as_json": True} if protocol is grpc else {}))
    (source,), (scores,) = metadata["inputs"], metadata["outputs"]
    sizes = [int(size) for size in source["shape"][1 if config.max_batch_size else 0 :]]
    assert sizes == config.input[0].dims
    layout = {ModelInput.FORMAT_NCHW: "chw", ModelInput.FORMAT_NHWC: "hwc"}[config.input[0].format]
    height, width = (sizes[layout.index(axis)] for axis in "hw")
    image = np.full((height, width, 3), colour, triton_to_np_dtype(source["datatype"]))
    image = np.einsum(f"hwc->{layout}", image)
    batch = image[None] if config.max_batch_size else image
    tensor = protocol.InferInput(source["name"], batch.shape, source["datatype"])
    wanted = protocol.InferRequestedOutput(scores["name"], class_count=2)
    result = client.infer(name, [tensor.set_data_from_numpy(batch)], outputs=[wanted])
    classes = result.as_numpy(scores["name"])
    return [each.decode() for each in (classes[0] if config.max_batch_size else classes)]


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_an_image_client_classifies_by_the_configuration(client, protocol, name):
    client.load_model(name)
    top_two = classify(client, protocol, name, (10, 200, 30))
    assert top_two == ["200.000000:1:green", "30.000000:2:blue"]


def test_parameters_reach_the_client_that_they_were_written_for(client):
    client.load_model("detector")
    assert client.is_model_ready("detector", "0")
    text = config_of(client, "detector")["parameters"]["metadata"]["string_value"]
    assert ast.literal_eval(text) == METADATA


def test_a_configuration_can_be_read_edited_and_loaded(client, protocol):
    client.load_model("planar")
    config = config_of(client, "planar")
    client.load_model("planar", config=json.dumps(config))
    assert config_of(client, "planar") == config
    config["max_batch_size"] = 1
    config["instance_group"][0]["count"] = 2
    del config["output"][0]["label_filename"]
    client.load_model("planar", config=json.dumps(config))
    loaded = config_of(client, "planar")
    assert (loaded["max_batch_size"], loaded["instance_group"][0]["count"]) == (1, 2)
    assert classify(client, protocol, "planar", (3, 2, 1)) == ["3.000000:0", "2.000000:1"]
    two = protocol.InferInput("x", [2, 3, 4, 6], "FP32")
    with pytest.raises(InferenceServerException, match="batch size of at most 1"):
        client.infer("planar", [two.set_data_from_numpy(np.zeros((2, 3, 4, 6), np.float32))])


def test_json_has_numbers_names_and_zero_values_as_tritons_does(repository_daemon):
    with http.InferenceServerClient(repository_daemon.http_address) as client:
        client.load_model("interleaved")
        config = client.get_model_config("interleaved")
    (tensor,) = config["input"]
    assert (tensor["dims"], tensor["reshape"]) == ([4, 6, 3], {"shape": [1, 4, 6, 3]})
    assert (tensor["format"], tensor["optional"]) == ("FORMAT_NHWC", False)
    assert (config["max_batch_size"], config["parameters"]) == (0, {})
    assert config["version_policy"] == {"latest": {"num_versions": 1}}
    assert "dynamic_batching" not in config
