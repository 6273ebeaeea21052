"""A caller who leaves while its answer is being sent is no fault of the daemon's."""

import grpc
import numpy as np
import pytest
from tritonclient.grpc.service_pb2 import ModelInferRequest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from npu.hardware.spec import STCP920
from tests.support.daemons import serve
from tests.support.serving import models

pytestmark = pytest.mark.slow

ROWS = 4096  # 16 MiB. A client takes 4 by default, and leaves once it has read the length.


def call(stub, request):
    stub.ModelInfer(request)


def stream(stub, request):
    next(stub.ModelStreamInfer(iter([request])))


@pytest.mark.parametrize("ask", [call, stream])
def test_leaving_part_way_through_an_answer_logs_nothing(ask, tmp_path, use_card, capfd):
    use_card(STCP920)
    request = ModelInferRequest(
        model_name="wide",
        inputs=[{"name": "ids", "datatype": "INT64", "shape": [ROWS]}],
        raw_input_contents=[np.zeros(ROWS, np.int64).tobytes()],
    )
    with serve(*models.save(tmp_path, models.wide())) as daemon:
        for _ in range(10):
            with (
                grpc.insecure_channel(daemon.address) as channel,
                pytest.raises(grpc.RpcError, match="larger than max"),
            ):
                ask(GRPCInferenceServiceStub(channel), request)
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0
    assert capfd.readouterr().err == ""
