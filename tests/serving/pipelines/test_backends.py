"""Models that name a built-in backend."""

import pytest

from npu.errors import ModelError
from serving.backends.kinds import KINDS
from tests.support.serving.rig import running_server

pytestmark = pytest.mark.anyio

TENSORS = """
    input { name: "in" data_type: TYPE_STRING dims: 1 }
    output { name: "out" data_type: TYPE_FP32 dims: [3, 8, 8] }
"""


@pytest.mark.parametrize("backend", ["python", "dali"])
async def test_user_code_is_refused_with_the_names_of_the_built_in_backends(tmp_path, backend):
    (tmp_path / "prepare/1").mkdir(parents=True)
    (tmp_path / "prepare/config.pbtxt").write_text(f'backend: "{backend}" {TENSORS}')
    with pytest.raises(ModelError, match=f'prepare/1: backend "{backend}" is not supp') as caught:
        async with running_server(tmp_path):
            pass
    assert str(caught.value).endswith(", ".join(f'"{kind.name}"' for kind in KINDS))
