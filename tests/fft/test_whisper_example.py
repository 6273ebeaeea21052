"""examples/whisper_log_mel.py, against transformers' extractor and ONNX Runtime's encoder."""

import subprocess
import sys

import numpy as np
import pytest

from tests.support import published
from tests.support.daemons import serve
from tests.support.exports import exported
from tests.support.onnx_models import TOLERANCE, oracle, relative_error
from tests.support.paths import REPOSITORY

pytestmark = [pytest.mark.model, pytest.mark.large]

EXAMPLE = REPOSITORY / "examples/whisper_log_mel.py"


def test_sound_goes_in_and_hidden_states_come_out(tmp_path):
    subprocess.run([sys.executable, EXAMPLE, tmp_path / "whisper.stcm"], check=True)
    short, long = (np.float32(published.spoken(each)) for each in published.SENTENCES[2:4])
    loud_and_quiet = np.stack([long[: len(short)], short / 100])
    with serve(tmp_path / "whisper.stcm") as daemon:
        for samples in (long[None], loud_and_quiet):
            actual = daemon.infer("whisper", {"samples": samples})["last_hidden_state"]
            features = {"input_features": published.log_mel(samples)}
            (expected,) = oracle(exported("whisper_tiny_encoder"), features)
            error = max(map(relative_error, actual, expected))
            print(f"{samples.shape}: {error:.1e}")
            assert error < TOLERANCE["fp32"]
