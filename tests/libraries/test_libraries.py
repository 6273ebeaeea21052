"""Libraries give their usual results after `onnxruntime.InferenceSession` is replaced."""

import numpy as np
import pytest

from npu.hardware.spec import STCP920
from tests.support.cards import usage
from tests.support.commands import installed, run
from tests.support.libraries.launch import PYTHON, WORKLOADS, launch

pytestmark = pytest.mark.large

# Absolute, since states are of about 1 and all the rest at most 1. Piper divides its sound by its
# peak, and ONNX Runtime's own optimiser moves that sound by 3e-4.
TOLERANCE = {"states": 1e-4, "vectors": 1e-4, "score": 1e-4, "scores": 1e-4, "sound": 1e-3}


@pytest.fixture(autouse=True)
def _environment():
    installed(PYTHON, "`make libraries-test` installs it")
    installed("espeak-ng", "install it")


def test_the_package_is_installed_beside_the_libraries_without_a_conflict():
    run(PYTHON, "-m", "pip", "check")
    assert "Name: stream-npu" in run(PYTHON, "-m", "pip", "show", "stream-npu")


@pytest.mark.parametrize(
    ("workload", "binding"),
    [*((each, False) for each in WORKLOADS), ("optimum_encoder", True), ("optimum_whisper", True)],
)
def test_a_library_gives_its_usual_results_on_the_card(workload, binding, use_card):
    state_dir = use_card(STCP920)
    usual = launch(workload, on_card=False)["results"]
    assert not usage(state_dir).counters.macs
    ours = launch(workload, on_card=True, binding=binding)["results"]
    assert usage(state_dir).counters.macs
    for actual, expected in zip(ours, usual, strict=True):
        for name, value in expected.items():
            assert np.size(value)
            if name in TOLERANCE:
                np.testing.assert_allclose(actual[name], value, 0, TOLERANCE[name], strict=True)
            else:
                np.testing.assert_array_equal(actual[name], value, strict=True)
