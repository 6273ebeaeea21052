"""What is found of the host's CPU, and a whole model on each CPU that the host can stand in for."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import npu
from npu.emulator.jit.dispatcher import HELPER, LEADER, Role
from npu.emulator.jit.llvm.target import host_target
from npu.emulator.reference import ReferenceExecutor
from npu.isa.memory import Memory
from npu.isa.status import LaunchResult, StatusWord
from tests.support.onnx_models import ModelBuilder, normal, relative_error
from tests.support.programs import elements

LINUX_NAMES = {"avx2": "avx2", "avx512vnni": "avx512_vnni", "neon": "asimd", "dotprod": "asimddp"}


def test_the_host_has_the_features_that_linux_lists():
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    expected = {name for name, flag in LINUX_NAMES.items() if flag in listed[1].split()}
    assert host_target().features & set(LINUX_NAMES) == expected


@pytest.fixture(scope="module")
def compiled():
    m = ModelBuilder()
    x = m.Relu(m.Conv(m.input("x", [1, 8, 14, 14]), normal(32, 8, 3, 3, scale=0.1), pads=[1] * 4))
    x = m.Reshape(x, np.array([32, 196]))
    x = m.Softmax(m.Erf(m.MatMul(x, normal(196, 750, scale=0.1))))
    return npu.compile(m.build(x), precision="fp32")


def test_threads_share_a_model_and_agree_with_the_interpreter(jit, compiled):
    (program,) = compiled.programs
    helpers = []

    def team(work):
        with ThreadPoolExecutor(2) as pool:
            helpers.extend(pool.submit(work, Role(HELPER)) for _ in range(2))
            work(LEADER)

    def output(executor, *team):
        memory = Memory.for_cluster(program.spec, compiled.weights, program.ddr_bytes)
        elements(memory, program.inputs[0])[:] = normal(*program.inputs[0].shape)
        assert executor(program).run(memory, StatusWord(), *team) == LaunchResult()
        return elements(memory, program.outputs[0])

    alone = output(jit)
    assert relative_error(alone, output(ReferenceExecutor)) < 1e-5
    assert output(jit, team).tobytes() == alone.tobytes()
    assert [helper.result() for helper in helpers] == [None, None]
