import os

import pytest

from npu.hardware.spec import MIB
from serving.system.processes import process_status
from tests.support.serving import models
from tests.support.serving.rig import put_model, running_server, until


@pytest.mark.anyio
async def test_an_unload_gives_the_holes_in_the_heap_back(tmp_path):
    def used_bytes():
        return process_status(os.getpid()).private_bytes

    put_model(tmp_path, "m", models.times(2))
    async with running_server(tmp_path) as rig:
        pieces = [b"x" * size for size in (MIB // 16, 1024) * 1024]
        before = used_bytes()
        del pieces[::2]
        await rig.registry.remove("m")
        await until(lambda: used_bytes() < before - 32 * MIB)
