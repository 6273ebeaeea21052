"""A real daemon on hosts with IPv4, IPv6 or both."""

from pathlib import Path

import httpx
import pytest
import tritonclient.grpc as triton

from daemonkit.address import Address
from npu.hardware.spec import MIB
from tests.support.daemons import scrape, serve, wait_until
from tests.support.networks import NETWORKS, call_in
from tests.support.serving import models
from tests.support.serving.misbehaving import Zeros, grpc_upload, in_background

pytestmark = pytest.mark.slow


def assert_serves_at(grpc_address, http_address, metrics_address):
    with triton.InferenceServerClient(grpc_address) as client:
        assert client.is_model_ready("top")
    # Only a daemon on loopback refuses a public name.
    url, headers = f"http://{http_address}/v2/models/top", {"Host": "npu.example.com"}
    assert httpx.get(url, headers=headers, trust_env=False, timeout=60).status_code == 200
    assert "stc_serving_" in scrape(f"http://{metrics_address}/metrics")


def assert_serves_everywhere(folder, hosts):
    def held_bytes():
        return daemon.metric("stc_serving_memory_reserved_bytes", use="transfers")

    with serve(*models.save(Path(folder), models.top()), "--host=*") as daemon:
        printed = [daemon.address, daemon.http_address, daemon.metrics_url.split("/")[2]]
        assert_serves_at(*printed)
        for host in hosts:
            addresses = [str(Address(host, int(each.rpartition(":")[2]))) for each in printed]
            assert_serves_at(*addresses)
            # An upload is charged only if its socket is found by gRPC's name for the peer.
            upload = grpc_upload(addresses[0], Zeros("top", "x", "FP32", (3 * MIB,)), 4 * MIB)
            with in_background([upload]):
                wait_until(lambda: held_bytes() > 7 * MIB)
            wait_until(lambda: not held_bytes())


@pytest.mark.parametrize("network", NETWORKS)
def test_every_port_serves_and_counts_uploads_at_every_address(tmp_path, network):
    call_in(network, assert_serves_everywhere, str(tmp_path), NETWORKS[network][1])
