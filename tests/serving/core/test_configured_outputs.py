"""The `output` list of a configuration selects and orders a model's outputs, as in Triton."""

import numpy as np
import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http
from tritonclient.utils import InferenceServerException

from tests.support.daemons import serve
from tests.support.serving import models
from tests.support.serving.rig import put_model

# `total` has no batch axis, which does not matter once it is left out.
GRAPH = """m (float[n,1] a, float[n,1] b) => (float total, float[n,1] sum, float[n,1] product) {
    total = ReduceSum <keepdims=0> (a)
    sum = Add (a, b)
    product = Mul (a, b)
}"""
CONFIG = """
    max_batch_size: 4
    input { name: "b" data_type: TYPE_FP32 dims: 1 }
    output { name: "product" data_type: TYPE_FP32 dims: 1 }
    output { name: "sum" data_type: TYPE_FP32 dims: 1 }"""


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    put_model(root, "m", models.model(GRAPH), config=CONFIG)
    with serve("--model-repository", root) as daemon:
        yield daemon


def names(tensors):
    return [each["name"] for each in tensors]


@pytest.mark.parametrize("protocol", [grpc, http], ids=["gRPC", "HTTP"])
def test_callers_see_only_the_listed_outputs_in_their_order(configured, protocol):
    address, as_json = configured.http_address, {}
    if protocol is grpc:
        address, as_json = configured.address, {"as_json": True}
    inputs = [
        protocol.InferInput(name, [1, 1], "FP32").set_data_from_numpy(np.float32([[value]]))
        for name, value in (("a", 2), ("b", 3))
    ]
    with protocol.InferenceServerClient(address) as client:
        metadata = client.get_model_metadata("m", **as_json)
        config = client.get_model_config("m", **as_json)
        result = client.infer("m", inputs)
        with pytest.raises(InferenceServerException, match='"total": the model gives "product", '):
            client.infer("m", inputs, outputs=[protocol.InferRequestedOutput("total")])
    assert names(metadata["inputs"]) == ["b", "a"]
    assert names(metadata["outputs"]) == ["product", "sum"]
    assert names(config.get("config", config)["output"]) == ["product", "sum"]
    assert names(result.get_response(**as_json)["outputs"]) == ["product", "sum"]
    assert [result.as_numpy(name).item() for name in ("product", "sum")] == [6, 5]
