import os
import re

import numpy as np
import onnxruntime
import pytest

from npu.hardware.spec import CardSpec
from serving.digits import HELD_OUT_PATH, MODEL_PATH
from tests.support.daemons import stc

pytestmark = pytest.mark.slow


def test_the_demo_needs_no_card_scores_as_onnx_runtime_does_and_leaves_nothing(tmp_path):
    with np.load(HELD_OUT_PATH) as digits:
        (logits,) = onnxruntime.InferenceSession(MODEL_PATH).run(None, {"image": digits["images"]})
        correct = np.sum(logits.argmax(axis=1) == digits["labels"])
    assert correct >= 0.98 * len(logits)

    scratch = tmp_path / "scratch"
    scratch.mkdir()
    environment = os.environ | {"TMPDIR": str(scratch)}
    del environment["STC_STATE_DIR"]
    result = stc("demo", env=environment)

    assert (result.returncode, result.stderr) == (0, "")
    assert f"({correct} of {len(logits)} held-out digits)" in result.stdout
    assert re.search(r"[\d.]+ ms median", result.stdout)
    assert "STCP920" in result.stdout
    assert not list(scratch.glob("stc-demo-*"))


def test_the_demo_runs_on_the_users_card_if_there_is_one(use_card):
    use_card(CardSpec(product="MY-CARD"))
    assert "MY-CARD" in stc("demo", check=True).stdout
