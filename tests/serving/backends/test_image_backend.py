"""The built-in backend that takes image files."""

import json

import numpy as np
import pytest

from npu.errors import InputError, ModelError
from tests.support.images import PREPROCESSOR, SIDE, good_files, pixel_values, upright
from tests.support.serving.configs import parameters_text
from tests.support.serving.rig import running_server

pytestmark = pytest.mark.anyio

FILES = list(good_files().values())[:8]
STRINGS = "max_batch_size: 8 input { name: 'in' data_type: TYPE_STRING dims: 1 }"
ONE_ROW = "input { name: 'in' data_type: TYPE_UINT8 dims: -1 }"


def put_backend(root, name, inputs, dims, **parameters):
    (root / name / "1").mkdir(parents=True)
    (root / name / "config.pbtxt").write_text(
        f"backend: 'image' {inputs} {parameters_text(**parameters)} "
        f"output {{ name: 'out' data_type: TYPE_FP32 dims: {dims} }}"
    )
    if "image_processor_type" not in parameters:
        (root / name / "1/preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))


async def test_pixel_values_follow_a_file_or_parameters(tmp_path):
    put_backend(tmp_path, "file", STRINGS, [3, SIDE, SIDE])
    own = {"size": "10, 12", "image_mean": "[1, 2, 3]", "do_rescale": "false"}
    put_backend(tmp_path, "own", ONE_ROW, [3, -1, -1], image_processor_type="ViT", **own)
    async with running_server(tmp_path) as rig:
        got = await rig.infer("file", {"in": np.array(FILES, object)[:, None]})
        np.testing.assert_allclose(got["out"], list(map(pixel_values, FILES)), atol=1e-6)
        got = await rig.infer("own", {"in": np.frombuffer(FILES[7], np.uint8)})
        expected = (np.float32(upright(FILES[7]).resize((12, 10), 2)) - [1, 2, 3]) / 0.5
        np.testing.assert_array_equal(got["out"].transpose(1, 2, 0), expected)
        with pytest.raises(InputError, match='input "in": image 1: expected a JPEG'):
            await rig.infer("file", {"in": np.array([[FILES[0]], [b"text"]], object)})


@pytest.mark.parametrize(
    ("dims", "parameters", "message"),
    [
        ([SIDE, SIDE, 3], {}, r"with dims \[3, 24, 24\]"),
        ([3, SIDE, SIDE], {"size": "32"}, r"with dims \[3, 32, 32\]"),
        ([3, SIDE, SIDE], {"resample": "cubic"}, "its parameters: .*resample"),
    ],
)
async def test_a_wrong_configuration_is_refused(tmp_path, dims, parameters, message):
    put_backend(tmp_path, "wrong", STRINGS, dims, **parameters)
    with pytest.raises(ModelError, match=message):
        async with running_server(tmp_path):
            pass
