import httpx
from prometheus_client import CollectorRegistry, Gauge

from daemonkit.address import Address
from daemonkit.metrics_server import metrics_server


def test_it_serves_metrics_and_probes_and_nothing_else():
    Gauge("answer", "", registry=(registry := CollectorRegistry())).set(42)
    probes = {"/live": lambda: True, "/ready": lambda: False}
    with (
        metrics_server(Address("127.0.0.1", 0), registry, probes) as address,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as client,
    ):
        assert "answer 42.0" in client.get("/metrics").text
        statuses = [client.get(path).status_code for path in ("/live?a=b", "/ready", "/")]
    assert statuses == [200, 503, 404]
