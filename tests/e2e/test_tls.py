"""The chart with TLS, client certificates and tokens, and what it keeps when it is uninstalled."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from serving.digits import HELD_OUT_PATH, MODEL_PATH
from tests.e2e.clients import over_many_connections
from tests.e2e.release import NAME
from tests.support.commands import run
from tests.support.onnx_models import assert_close, oracle

SERVER_NAME = f"{NAME}-serving.{NAME}.svc"
VALUES = {
    "serving": {
        "tls": {"secret": "tls", "requireClientCertificate": True},
        "tokenSecret": "tokens",
        "networkPolicy": {"enabled": True},
        "shutdownDelaySeconds": 0,
    }
}


def make_certificate(folder, name, *options):
    key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")
    files = ("-keyout", folder / f"{name}.key", "-out", folder / f"{name}.crt")
    run("openssl", "req", "-x509", "-subj", f"/CN={name}", *key, *files, *options)


@pytest.fixture
def guarded(any_release, own_address, tmp_path):
    make_certificate(tmp_path, "ca", "-addext", "keyUsage=keyCertSign")
    signed = ("-CA", tmp_path / "ca.crt", "-CAkey", tmp_path / "ca.key")
    extensions = ("basicConstraints=CA:FALSE", f"subjectAltName=DNS:{SERVER_NAME}")
    make_certificate(tmp_path, "tls", *signed, *(x for e in extensions for x in ("-addext", e)))
    kubectl = any_release.namespace.kubectl
    files = (f"--from-file={tmp_path / name}" for name in ("tls.crt", "tls.key", "ca.crt"))
    kubectl("create", "secret", "generic", "tls", *files)
    kubectl("create", "secret", "generic", "tokens", "--from-literal=tokens=open-sesame")
    any_release.uninstall()
    any_release.install(VALUES)
    yield any_release
    any_release.uninstall()
    kubectl("delete", "npumodels,secrets", "--all")


def test_guarded_daemons_forward_and_their_model_outlasts_them(guarded, tmp_path):
    selector = {"kubernetes.io/hostname": guarded.nodes()[0].name}
    guarded.declare("kept", source="builtin://digits", nodeSelector=selector)
    guarded.wait_for_model("kept")
    with np.load(HELD_OUT_PATH) as held_out:
        feeds = {"image": held_out["images"][:1]}

    def call(token):
        return over_many_connections(
            guarded.address(),
            token,
            "kept",
            feeds,
            arguments=[("grpc.ssl_target_name_override", SERVER_NAME)],
            ssl=True,
            root_certificates=tmp_path / "ca.crt",
            certificate_chain=tmp_path / "tls.crt",
            private_key=tmp_path / "tls.key",
        )

    for answer in call("open-sesame"):
        assert_close([answer], oracle(MODEL_PATH, feeds))
    with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
        call("wrong")
    assert guarded.helm("test", NAME).count("Succeeded") == 2

    guarded.uninstall()
    kept = guarded.namespace.get("npumodel", "kept")
    assert kept["spec"]["nodeSelector"] == selector
    (condition,) = kept["status"]["conditions"]
    assert (condition["status"], condition["reason"]) == ("False", "Uninstalled")
    assert kept["status"]["readyNodes"] == 0
