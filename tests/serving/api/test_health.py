"""What the daemon tells probes and callers when its card fails."""

import time

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from tritonclient.utils import InferenceServerException

from npu.hardware.faults.injection import inject, reset_card
from npu.hardware.faults.records import Kind
from npu.hardware.spec import STCP920
from tests.support.daemons import serve

FEEDS = {"image": np.zeros((1, 1, 8, 8), np.float32)}
UP, DOWN = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


def test_with_no_healthy_cluster_the_daemon_is_alive_but_unready_until_one_recovers(use_card):
    node = use_card(STCP920)
    with serve("builtin://digits") as daemon, grpc.insecure_channel(daemon.address) as channel:
        health = HealthStub(channel)
        changes = health.Watch(HealthCheckRequest())

        def probes():
            return [health.Check(HealthCheckRequest(service=s)).status for s in ("", "liveness")]

        assert (next(changes).status, probes()) == (UP, [UP, UP])
        inject(node, Kind.LOST, 0, time.time_ns())
        assert (next(changes).status, probes()) == (DOWN, [DOWN, UP])
        assert not daemon.client.is_server_ready()
        assert daemon.metric("stc_serving_model_ready") == 0
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*fell off the bus"):
            daemon.infer("digits", FEEDS)

        reset_card(node, 0)
        assert (next(changes).status, probes()) == (UP, [UP, UP])
        assert daemon.infer("digits", FEEDS)["logits"].shape == (1, 10)
