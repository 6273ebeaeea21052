"""Models that name a built-in backend."""

import numpy as np
import pytest

from npu.errors import ModelError
from serving.backends.kinds import KINDS
from tests.support.audio import encoded, noise
from tests.support.images import picture, saved
from tests.support.manuals import code_blocks
from tests.support.serving.configs import parameters_text
from tests.support.serving.pipelines import put_config
from tests.support.serving.rig import running_server

pytestmark = pytest.mark.anyio

TENSORS = """
    input { name: "in" data_type: TYPE_STRING dims: 1 }
    output { name: "out" data_type: TYPE_FP32 dims: [3, 8, 8] }
"""


@pytest.mark.parametrize(
    ("page", "file", "shape"),
    [("images", saved(picture()), (1, 3, 224, 224)), ("audio", encoded(noise(1)), (1, 80, 3000))],
    ids=["images", "audio"],
)
async def test_the_manuals_backend_takes_a_file(tmp_path, page, file, shape):
    ((_, config),) = code_blocks(f"tasks/{page}.md", "protobuf")
    put_config(tmp_path, "m", config)
    async with running_server(tmp_path) as rig:
        (output,) = (await rig.infer("m", {"file": np.array([[file]], object)})).values()
    assert output.shape == shape


@pytest.mark.parametrize("backend", ["python", "dali"])
async def test_user_code_is_refused_with_the_names_of_the_built_in_backends(tmp_path, backend):
    (tmp_path / "prepare/1").mkdir(parents=True)
    (tmp_path / "prepare/config.pbtxt").write_text(f'backend: "{backend}" {TENSORS}')
    with pytest.raises(ModelError, match=f'prepare/1: backend "{backend}" is not supp') as caught:
        async with running_server(tmp_path):
            pass
    assert str(caught.value).endswith(", ".join(f'"{kind.name}"' for kind in KINDS))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"trancate": "true"}, 'unknown parameter "trancate": did you mean "truncate"'),
        ({"source": "hf://owner/name", "sha256": "0" * 64}, "sha256 does not cover"),
    ],
)
async def test_a_parameter_that_would_have_no_effect_is_refused(tmp_path, parameters, message):
    put_config(
        tmp_path, "prepare", f'backend: "tokeniser" {TENSORS} {parameters_text(**parameters)}'
    )
    with pytest.raises(ModelError, match=message):
        async with running_server(tmp_path):
            pass
