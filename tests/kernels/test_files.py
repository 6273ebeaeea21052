"""The kernels of a .stcm file: they last, and they are trusted no more than the rest of it."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import npu
from npu.isa.storage import stcm
from tests.formats.stcm_files import sections_of
from tests.support.kernel_examples import EXAMPLES, softmax
from tests.support.onnx_models import ModelBuilder, normal

# Written by the first release that had kernels. It must run for ever, so never make it again.
VERSION_1 = Path(__file__).parents[1] / "formats" / "kernels-1.stcm"
X = normal(3, 32)


def run(folder, sections, executor="reference"):
    stcm.write(folder / "changed.stcm", sections)
    return npu.InferenceSession(folder / "changed.stcm", executor=executor).run(None, {"x": X})[0]


def test_a_file_of_version_1_still_runs():
    """Its kernel has each kind of statement and of view."""
    [y] = npu.InferenceSession(VERSION_1).run(None, {"x": X})
    product = 2 * X @ np.full((32, 32), 3) * np.arange(32)
    np.testing.assert_allclose(y, product - product.max(1, keepdims=True), rtol=1e-4, atol=1e-3)


def test_a_kernel_outlives_the_cache_of_programs(tmp_path):
    m = ModelBuilder()
    model = m.build(m.Softmax(m.input("x", [3, 32]), domain="com.example"))
    npu.compile(model, kernels=softmax).save(tmp_path / "m.stcm")
    sections = sections_of(tmp_path / "m.stcm")
    lasting = {k: v for k, v in sections.items() if not k.startswith("programs.")}
    assert len(lasting) < len(sections)
    for each in (sections, lasting):
        np.testing.assert_array_equal(run(tmp_path, each, "jit"), softmax(X))


def test_a_file_names_its_kernels_source_without_the_folder(tmp_path):
    m = ModelBuilder()
    model = m.build(m.Softmax(m.input("x", [3, 32]), domain="com.example"))
    npu.compile(model, kernels=softmax).save(tmp_path / "m.stcm")
    sections = sections_of(tmp_path / "m.stcm").values()
    assert sum(b"softmax.py" in each for each in sections) == 2  # The trace, and the program.
    assert not any(str(EXAMPLES).encode() in each for each in sections)


def test_a_folder_that_an_earlier_release_stored_reaches_no_error(tmp_path):
    sections = sections_of(VERSION_1)
    document = json.loads(sections["kernels"])
    document["kernels"][0]["files"] = ["/home/someone/secret/sample.py"]
    next(x for x, key in places(document) if key == "symbol")["count"] = 10**15
    with pytest.raises(npu.NpuError, match=r"^sample\.py:\d+: "):
        run(tmp_path, sections | {"kernels": json.dumps(document).encode()})


def test_a_later_version_asks_for_an_upgrade_and_a_missing_section_is_damage(tmp_path):
    sections = sections_of(VERSION_1)
    with pytest.raises(npu.NpuError, match=r"version 2.*upgrade"):
        run(tmp_path, sections | {"kernels": b'{"version": 2, "kernels": {"new": 1}}'})
    del sections["kernels"]
    with pytest.raises(npu.NpuError, match="damaged"):
        run(tmp_path, sections)


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_a_loop_without_end_is_refused(tmp_path):
    sections = sections_of(VERSION_1)
    document = json.loads(sections["kernels"])
    next(x for x, key in places(document) if key == "symbol")["count"] = 10**15
    with pytest.raises(npu.NpuError, match="the program would be too long"):
        run(tmp_path, sections | {"kernels": json.dumps(document).encode()})


def test_any_changed_value_gives_an_answer_or_a_clear_error(tmp_path):
    sections, rng = sections_of(VERSION_1), random.Random(0)
    odd = [-1, 0, 1, 2, 33, 2**62, -(2**62), 2**70, "batch*batch", "floordiv(1, batch - 3)", "n"]
    odd += ["(", "own", "shared", "arguments", "im", "int8", "bool", "add", [], [0], None, True]
    errors = set()
    for _ in range(400):
        document = json.loads(sections["kernels"])
        owner, key = rng.choice(list(places(document)))
        owner[key] = rng.choice([x for x in odd if type(x) is type(owner[key])] * 4 + odd)
        try:
            answer = run(tmp_path, sections | {"kernels": json.dumps(document).encode()})
        except npu.NpuError as error:
            errors.add(type(error).__name__)
        else:
            assert answer.shape == X.shape
    assert {"ModelError", "KernelError"} <= errors
