import pytest

from npu.errors import InputError, ModelError
from serving.k8s.agent.settings import AgentSettings
from serving.k8s.npu_model import NpuModel
from serving.telemetry.redaction import for_status

POD = dict.fromkeys(("POD_NAMESPACE", "POD_NAME", "POD_UID", "POD_IP", "NODE_NAME"), "x")


@pytest.mark.parametrize(
    ("changes", "allowed", "complaint"),
    [
        ({"POD_IP": ""}, [], "needs POD_IP"),
        ({}, ["models"], "--allow-source: expected"),
    ],
)
def test_bad_settings_are_refused_by_name(changes, allowed, complaint):
    with pytest.raises(InputError, match=complaint):
        AgentSettings.from_environ(POD | changes, allowed)


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"source": 1}, r"bad spec: .*\$\.source"),
        ({"source": "/models/m.onnx"}, "not an allowed source"),
        ({"source": "builtin://other"}, "the only built-in model"),
    ],
)
def test_a_spec_that_the_schema_let_by_is_still_checked(spec, complaint):
    policy = AgentSettings.from_environ(POD, ["builtin://"]).policy
    with pytest.raises(ModelError, match=complaint):
        NpuModel("m", "uid", 1, spec, {}, unplaced=False).model_spec(policy)


def test_a_published_message_is_one_short_line_with_no_credentials():
    text = "https://me:secret@host/m?sig=secret&a=b: bad\nheader 'Bearer secret'"
    assert for_status(text) == "https://host/m: bad header 'Bearer ...'"
    long = for_status("x" * 1000 + ": not found")
    assert (len(long) <= 400, long.endswith("not found")) == (True, True)
