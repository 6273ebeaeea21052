"""Spoils the configurations of ensembles and stateful models, and the parameters of sequences.

A configuration is refused with an error of the user's, or else its model answers or refuses.
"""

import asyncio
import json

import numpy as np
import pytest
from hypothesis import strategies as st

from npu.errors import InputError, ModelError, NpuError
from npu.sources.policy import UNRESTRICTED
from serving.api.kserve.http.codec import decode_request, decode_sequence, may_have_sequence
from serving.core.request import SequenceRequest
from serving.errors import Outcome, outcome_of
from serving.k8s.npu_model import NpuModel
from serving.models.model_control import ControlMode
from serving.repository.config_file import ConfigFile
from tests.support.mutations import places_in
from tests.support.serving.pipelines import DIAMOND, history, history_config, put_diamond
from tests.support.serving.rig import put_model, running_server

pytestmark = pytest.mark.slow

_INITIAL = "initial_state { data_type: TYPE_FP32 dims: 2 zero_data: true }"
_CONTROL = "control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT64 }"
_TEXTS = {
    "diamond": DIAMOND,
    "history": history_config(strategy="oldest {}").replace('"after"', f'"after" {_INITIAL}'),
    "controlled": f"""sequence_batching {{ control_input {{ name: "id" {_CONTROL} }}
        state {{ input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: -1 }} }}""",
}
_FEEDS = {"diamond": {"x": np.ones((1, 2), np.float32)}, "history": {"id": np.int64([[1]])}}
_NAMES = [
    "",
    "x",
    "y",
    "id",
    "left",
    "before",
    "after",
    "add",
    "diamond",
    "history",
    "../add",
    "\0",
]
_ENUMS = ["TYPE_STRING", "TYPE_BOOL", "TYPE_BF16", "TYPE_INT64", "CONTROL_SEQUENCE_END"]
_NUMBERS = st.sampled_from([-2, -1, 0, 1, 2, 3, 9, 2**31 - 1, 2**62, 2**64 - 1])
_BY_TYPE = {
    bool: st.booleans(),
    int: _NUMBERS,
    float: st.floats(),
    str: st.sampled_from(_NAMES + _ENUMS),
    list: st.lists(_NUMBERS, max_size=3),
    dict: st.just({}),
}


@st.composite
def spoiled_configs(draw):
    name = draw(st.sampled_from(list(_TEXTS)))
    config = ConfigFile.from_pbtxt("", _TEXTS[name]).as_json()
    for _ in range(draw(st.integers(1, 2))):
        holder, key = draw(st.sampled_from(list(places_in(config))))
        action = draw(st.sampled_from(["change", "change", "remove", "repeat"]))
        if action == "remove":
            del holder[key]
        elif action == "repeat" and isinstance(holder, list):
            holder.append(holder[key])
        else:
            holder[key] = draw(_BY_TYPE[type(holder[key])])
    return name, config


def test_a_spoiled_configuration_is_refused_or_served(fuzz, tmp_path):
    put_diamond(tmp_path)
    for name in ("history", "controlled"):
        put_model(tmp_path, name, history(), config=_TEXTS[name])

    async def attempt(name, config):
        try:
            await rig.control.load(name, json.dumps(config))
        except (ModelError, InputError):
            return "refused"
        try:
            for start in (True, False):
                is_stateful = "sequence_batching" in config
                sequence = SequenceRequest(1, start, not start) if is_stateful else None
                await rig.infer(name, _FEEDS.get(name, {}), sequence=sequence)
        except NpuError as error:
            if outcome_of(error) not in (Outcome.INVALID_INPUT, Outcome.QUEUE_TIMEOUT):
                raise
            return "loaded"
        finally:
            await rig.control.unload(name)
        return "answered"

    with asyncio.Runner() as runner:
        server = running_server(tmp_path, ControlMode.EXPLICIT, timeout_s=1)
        rig = runner.run(server.__aenter__())
        try:
            reached = fuzz(lambda case: runner.run(attempt(*case)), spoiled_configs(), quick=120)
        finally:
            runner.run(server.__aexit__(None, None, None))
    assert reached.keys() >= {"refused", "answered"}


def test_a_spoiled_npumodel_is_refused_or_read(fuzz):
    def case(value):
        name, config = value
        spec = {"config": config} | ({} if name == "diamond" else {"source": "/m.onnx"})
        try:
            NpuModel(name, "uid", 1, spec, {}, unplaced=False).model_spec(UNRESTRICTED)
        except ModelError:
            return "refused"
        return "read"

    assert fuzz(case, spoiled_configs(), quick=200).keys() == {"refused", "read"}


def test_a_daemon_that_forwards_a_request_reads_its_sequence_as_its_peer_will(fuzz):
    junk = st.none() | st.floats() | st.integers() | st.text() | st.lists(st.integers(), max_size=1)
    parameters = st.fixed_dictionaries(
        {"sequence_id": st.integers(1, 2**64) | st.text(min_size=1, max_size=300) | junk},
        optional=dict.fromkeys(["sequence_start", "sequence_end"], st.booleans() | junk),
    )

    def case(value):
        given, is_escaped = value
        body = json.dumps({"inputs": [], "parameters": given}).encode()
        body = body.replace(b"sequence_id", rb"\u0073equence_id") if is_escaped else body
        try:
            whole = decode_request(body, len(body))[0].sequence
        except InputError:
            return "refused"
        if whole is None:
            assert decode_sequence(body) is None
            return "no sequence"
        assert may_have_sequence(body)
        assert vars(decode_sequence(body)) == vars(whole)
        assert type(whole.id) is str or (type(whole.id) is int and 0 <= whole.id < 2**64)
        return "read"

    assert fuzz(case, st.tuples(parameters, st.booleans()), quick=300).keys() >= {"refused", "read"}
