import pytest
from prometheus_client import CollectorRegistry, generate_latest

from deviceplugin.exporter.attribution import PodResourcesPoller
from deviceplugin.exporter.collector import NodeCollector
from tests.deviceplugin.exporter.pages import Page
from tests.support.cards import make_cards


class Exporter:
    """An exporter that polls when it is told to, and whose clock is `now_s`."""

    def __init__(self, state_dir, pod_resources_dir, kubelet_dir):
        self.now_s = 1000.0
        poller = PodResourcesPoller(pod_resources_dir, "stream.com", lambda: self.now_s)
        self.poll = poller.poll
        self._registry = CollectorRegistry()
        self._registry.register(NodeCollector(state_dir, kubelet_dir, kubelet_dir, poller.latest))

    def scrape(self):
        return Page(generate_latest(self._registry).decode())


@pytest.fixture
def environ(tmp_path):
    """The environment of two small cards, whose state folder is `tmp_path`."""
    return make_cards(tmp_path, 2)


@pytest.fixture
def exporter(tmp_path, environ, pod_resources, kubelet):
    return Exporter(tmp_path, pod_resources.folder, kubelet.folder)
