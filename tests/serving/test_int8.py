"""In the daemon, int8 means a file that was compiled so."""

import numpy as np
import pytest

import npu
from serving.models.model_control import ControlMode
from tests.support.onnx_models import normal, small_classifier
from tests.support.serving.rig import put_model, running_server

pytestmark = pytest.mark.anyio

CONFIG = 'parameters { key: "precision" value { string_value: "int8" } }'


@pytest.mark.parametrize("config", ["", CONFIG])
async def test_a_calibrated_file_is_served(tmp_path, config):
    compiled = npu.compile(small_classifier(), "int8", calibration={"x": normal(8, 3, 8, 8)})
    (tmp_path / "m/1").mkdir(parents=True)
    (tmp_path / "m/config.pbtxt").write_text(config)
    compiled.save(tmp_path / "m/1/model.stcm")
    feeds = {"x": normal(2, 3, 8, 8, seed=1)}
    async with running_server(tmp_path) as rig:
        outputs = await rig.infer("m", feeds)
        await rig.infer("m", {"x": feeds["x"] * 100})
        clipped = rig.metric("stc_serving_int8_clipped_total", "m")
        assert (
            0.9 * feeds["x"].size < clipped < rig.metric("stc_serving_int8_activations_total", "m")
        )
    np.testing.assert_array_equal(
        outputs["y:0"], npu.InferenceSession(compiled).run(None, feeds)[0]
    )


async def test_an_onnx_file_is_refused_with_the_command_that_calibrates_it(tmp_path):
    put_model(tmp_path, "m", small_classifier(), config=CONFIG)
    async with running_server(tmp_path, ControlMode.EXPLICIT) as rig:
        with pytest.raises(npu.NpuError, match=r"make a \.stcm file with `stc compile"):
            await rig.control.load("m")
