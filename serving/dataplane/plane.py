"""The data plane: authorises, admits, routes and counts every call of every adapter."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from npu.errors import NpuError
from npu.memory_budget import MemoryBudget
from serving.core.request_limits import MAX_DESCRIPTION_BYTES, SizeLimit
from serving.dataplane.call import AUTHORIZATION, Call
from serving.dataplane.local import LocalServer
from serving.errors import outcome_of
from serving.models.model_control import ModelControl
from serving.models.served import ServedModel
from serving.peers.forwarder import Forwarder
from serving.peers.links import FORWARDED_HEADER, PeerReply, PeerRequest
from serving.security.credentials import Credentials
from serving.telemetry.metrics import Metrics

_Call = TypeVar("_Call", bound=Call)
_Response = TypeVar("_Response")
_Target = TypeVar("_Target")

# An adapter's translation: it asks its target for what the call wants, and encodes the response.
Handler = Callable[[_Target, _Call], Awaitable[_Response]]


class DataPlane:
    """One method for each kind of call. Use it from one event loop.

    Each returns the handler's response, or a peer's if the call names a model that only a peer can
    run. A refusal is raised, for the adapter to turn into a status code.
    """

    def __init__(
        self,
        local: LocalServer,
        control: ModelControl,
        forwarder: Forwarder | None,
        credentials: Credentials,
        metrics: Metrics,
        max_request_bytes: int,
        transfers: MemoryBudget,
        sequences_per_connection: bool = False,
    ) -> None:
        self.transfers, self._sequences_per_connection = transfers, sequences_per_connection
        self._local, self._control, self._forwarder = local, control, forwarder
        self._credentials, self._refusals = credentials, metrics.refusals
        self.inference_limit = SizeLimit(max_request_bytes, "see --max-request-bytes")
        other_bytes = min(max_request_bytes, MAX_DESCRIPTION_BYTES)
        self._other_limit = SizeLimit(other_bytes, "a model cannot be uploaded")

    @property
    def ready(self) -> bool:
        return self._local.ready

    @property
    def stopping(self) -> bool:
        return self._local.stopping

    @property
    def time_left_s(self) -> float:
        return self._local.time_left_s

    async def probe(
        self, handler: Handler[LocalServer, _Call, _Response], call: _Call
    ) -> _Response | PeerReply:
        """A health check. It is open to all, since the kubelet has no token to send."""
        await self._read(call, self._other_limit)
        return await self._forward(call) or await handler(self._local, call)

    async def query(
        self, handler: Handler[LocalServer, _Call, _Response], call: _Call
    ) -> _Response | PeerReply:
        """A call that only reads metadata or statistics."""
        self._authorize(call)
        await self._read(call, self._other_limit)
        return await self._forward(call, may_wait=True) or await handler(self._local, call)

    async def control(
        self, handler: Handler[ModelControl, _Call, _Response], call: _Call
    ) -> _Response:
        """A call that loads or unloads a model. It is never forwarded."""
        self._authorize(call, control=True)
        await self._read(call, self._other_limit)
        self._local.check_open()
        return await handler(self._control, call)

    def infer(
        self, handler: Handler[ServedModel, _Call, _Response], call: _Call
    ) -> Awaitable[_Response | PeerReply]:
        """An inference. However it ends, it is counted, and its model stays loaded until then."""
        return self.open_stream(handler, call)(call)

    def open_stream(
        self, handler: Handler[ServedModel, _Call, _Response], call: _Call
    ) -> Callable[[_Call], Awaitable[_Response | PeerReply]]:
        """Check the token once for many inferences, so that a stream outlives its rotation."""
        try:
            self._authorize(call)
        except NpuError as error:
            self._refusals[outcome_of(error)].inc()
            raise
        return partial(self._infer, handler, call.may_load)

    async def _infer(
        self, handler: Handler[ServedModel, _Call, _Response], may_load: bool, call: _Call
    ) -> _Response | PeerReply:
        call.has_token = self._credentials.has_tokens
        call.sequences_per_connection = self._sequences_per_connection
        try:
            await self._read(call, self.inference_limit)
            if self._forwarder and self._may_forward(self._forwarder, call.model):
                call.join(await call.peek_sequence())
        except NpuError as error:
            self._refusals[outcome_of(error)].inc()
            raise
        if self._forwarder and (
            reply := await self._forward(call, may_wait=True, is_inference=True)
        ):
            return reply  # The forwarder has counted it.
        try:
            model = await self._local.find_or_load(call.model, call.version, may_load)
        except BaseException as error:
            self._refusals[outcome_of(error)].inc()
            raise
        with model.in_use():
            is_answered = False
            try:
                response = await handler(model, call)
                is_answered = True
                return response
            finally:
                if call.sequence:
                    call.sequence.settle(is_answered)
                    if is_answered and self._forwarder:  # It may have started again, here.
                        self._forwarder.sequences.forget(call.model, call.sequence)

    def _may_forward(self, forwarder: Forwarder, model: str) -> bool:
        return forwarder.sequences.has_model(model) or not self._local.can_run(model)

    async def _read(self, call: Call, limit: SizeLimit) -> None:
        await call.read(limit)
        if call.takes_hub_names:
            call.model = self._local.served_name(call.model)

    def _authorize(self, call: Call, *, control: bool = False) -> None:
        if self._credentials.has_tokens:  # Reading gRPC's metadata takes time.
            call.may_load = self._credentials.check(call.header(AUTHORIZATION), control=control)

    async def _forward(
        self, call: Call, *, may_wait: bool = False, is_inference: bool = False
    ) -> PeerReply | None:
        if not (self._forwarder and call.model):
            return None
        # A sequence stays where it started, whatever this daemon has come to be able to run.
        routes, sequence = self._forwarder.sequences, call.sequence
        if sequence and not sequence.start:
            if not routes.peer_of(call.model, sequence) and self._local.has_model(call.model):
                return None
        elif self._local.can_run(call.model):
            return None
        names = (AUTHORIZATION, FORWARDED_HEADER, *call.protocol_headers)
        headers = {name: value for name in names if (value := call.header(name)) is not None}
        request = PeerRequest(
            call.model,
            call.path,
            call.body,
            headers,
            is_inference,
            call.hold,
            call.send,
            call.may_stream,
            sequence,
        )
        return await self._forwarder.forward(
            call.link, request, lambda: may_wait and self._local.awaits_peer(call.model)
        )
