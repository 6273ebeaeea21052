"""Remembers the peer on which each forwarded sequence started."""

import time

from serving.core.request import SequenceKey, SequenceRequest
from serving.peers.links import Peer

# For each model. Beyond it the one that has been idle longest is forgotten, and so gets an error.
MAX_ROUTES = 65_536
# This daemon does not know the model's idle timeout.
ROUTE_TIMEOUT_S = 3600
_IN_USE_S = 2


class SequenceRoutes:
    """Use it from one event loop."""

    def __init__(self) -> None:
        self._models: dict[str, dict[SequenceKey, tuple[Peer, float]]] = {}  # Oldest first.
        self._used_s = 0.0

    def has_model(self, model: str) -> bool:
        return model in self._models

    def peer_of(self, model: str, sequence: SequenceRequest) -> Peer | None:
        found = self._models.get(model, {}).get(sequence.key)
        return found[0] if found else None

    def answered(self, model: str, sequence: SequenceRequest, peer: Peer) -> None:
        self.forget(model, sequence)
        if not sequence.end:
            routes, self._used_s = self._models.setdefault(model, {}), time.monotonic()
            routes[sequence.key] = peer, self._used_s
            if len(routes) > MAX_ROUTES:
                del routes[next(iter(routes))]

    def forget(self, model: str, sequence: SequenceRequest) -> None:
        routes = self._models.get(model, {})
        if routes.pop(sequence.key, None) and not routes:
            del self._models[model]

    def is_any_in_use(self) -> bool:
        return bool(self._models) and time.monotonic() < self._used_s + _IN_USE_S

    def prune(self, now_s: float) -> None:
        kept = {
            model: {key: x for key, x in routes.items() if now_s < x[1] + ROUTE_TIMEOUT_S}
            for model, routes in self._models.items()
        }
        self._models = {model: routes for model, routes in kept.items() if routes}
