"""Real daemons that forward to each other, and learn who holds what from a file, not Kubernetes."""

import json
import os
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from types import SimpleNamespace

from npu.files import atomic_write
from serving.peers.links import Peer

_IDENTITY = dict.fromkeys(("POD_NAMESPACE", "POD_NAME", "POD_UID", "NODE_NAME"), "peer")


class Listing:
    """The peers of each declared model: those that are cached, and those that a refresh finds.

    A model whose name starts with `returning` counts as one that was being served.
    """

    def __init__(self, path):
        self.path, self.gone = Path(path), set()

    def declare(self, models, cached, refreshed=None):
        lists = [cached, cached if refreshed is None else refreshed]
        with atomic_write(self.path) as file:
            file.write(json.dumps(dict.fromkeys(models, lists), default=vars).encode())

    def declares(self, model):
        return model in json.loads(self.path.read_text())

    def expects(self, model):
        return self.declares(model) and model.startswith("returning")

    def sources(self):
        return {model: f"hf://owner/{model}" for model in json.loads(self.path.read_text())}

    async def find(self, model, refresh=False):
        lists = json.loads(self.path.read_text()).get(model, [[], []])
        return [Peer(**each) for each in lists[refresh]]

    async def is_gone(self, peer):
        return peer.host in self.gone


def as_peer(daemon):
    ports = (int(each.rpartition(":")[2]) for each in (daemon.address, daemon.http_address))
    return Peer(daemon.address.rpartition(":")[0].strip("[]"), *ports)


@contextmanager
def serve_peer(listing, *arguments, **environment):
    from tests.support.daemons import serve  # The daemon itself has no use for tritonclient.

    if not listing.path.exists():
        listing.declare([], [])
    environment |= _IDENTITY | {"POD_IP": "127.0.0.1", "LISTING": str(listing.path)}
    program = (sys.executable, "-P", __file__)
    with serve("--kubernetes", *arguments, program=program, **environment) as daemon:
        yield daemon


class _Member:
    @classmethod
    @asynccontextmanager
    async def joined(cls, *_):
        yield cls()

    @property
    def peers(self):
        return Listing(os.environ["LISTING"])

    def start(self, *_):
        """There is nobody to report to."""

    async def settle(self):
        """Nor any model to wait for."""

    def may_turn_ready(self):
        return True

    def withdraw(self):
        """Nor anybody to tell."""


if __name__ == "__main__":
    from npu.tools.main import main

    sys.modules["serving.k8s.agent.member"] = SimpleNamespace(Member=_Member)
    main()
