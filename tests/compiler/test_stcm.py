"""Saving and opening .stcm files."""

import subprocess
import sys

import numpy as np
import pytest

import npu
from npu.compiler import compiled as compiled_module
from npu.compiler.compiled import _PROGRAMS_SECTION
from npu.hardware.spec import STCP920
from npu.isa.memory import ALIGNMENT
from npu.isa.storage import stcm
from npu.runtime.loading import stcm_files
from tests.formats.stcm_files import sections_of
from tests.support.onnx_models import normal, small_classifier

FEEDS = {"x": normal(2, 3, 8, 8)}


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "model.stcm"
    npu.compile(small_classifier(), shapes={"x": (2, 3, 8, 8)}).save(path)
    return path


def rewrite(path, change):
    """Change a file's sections, and give it a right checksum again."""
    sections = sections_of(path)
    change(sections)
    stcm.write(path, sections)


def answer(model, feeds=FEEDS):
    return npu.InferenceSession(model).run(None, feeds)[0]


def test_a_saved_model_gives_the_same_bits_at_its_shape_and_at_others(saved):
    for feeds in (FEEDS, {"x": normal(5, 3, 8, 8)}):
        np.testing.assert_array_equal(answer(saved, feeds), answer(small_classifier(), feeds))


def test_graph_and_programs_come_back_whole(saved):
    original, opened = npu.compile(small_classifier()), npu.compile(saved)
    assert str(opened.graph) == str(original.graph)
    assert opened.programs == (original.lower({"batch": 2}, STCP920),)


def test_a_stored_program_is_used_without_lowering(saved, monkeypatch):
    monkeypatch.delattr(compiled_module, "lower")
    assert answer(saved).shape == (2, 10)


def test_running_a_saved_model_does_not_import_onnx(saved):
    script = (
        "import sys, numpy, npu\n"
        "npu.InferenceSession(sys.argv[1]).run(None, {'x': numpy.ones((3, 3, 8, 8), 'f')})\n"
        "assert 'onnx' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, saved], check=True)


def test_weights_are_aligned_whether_they_come_from_a_file_or_from_bytes(saved):
    for source in (saved, saved.read_bytes()):
        weights = npu.compile(source).weights
        assert (weights.ctypes.data % ALIGNMENT, weights.flags.writeable) == (0, False)


@pytest.mark.parametrize("chunk_bytes", [23, 40, 4096])
def test_a_file_read_in_chunks_is_checked_to_its_last_byte(saved, monkeypatch, chunk_bytes):
    expected, data = answer(saved), saved.read_bytes()
    monkeypatch.setattr(stcm_files, "_CHUNK_BYTES", chunk_bytes)
    np.testing.assert_array_equal(answer(saved), expected)
    for damaged, problem in [(data[:-1] + b"?", "checksum"), (data[:-1], "truncated")]:
        saved.write_bytes(damaged)
        with pytest.raises(npu.NpuError, match=problem):
            answer(saved)


def test_programs_of_another_release_are_ignored(saved):
    expected = answer(saved)
    rewrite(saved, lambda s: s.update({"programs.99": s.pop(_PROGRAMS_SECTION)[::-1]}))
    np.testing.assert_array_equal(answer(saved), expected)


def test_compiling_twice_gives_the_same_file(saved, tmp_path):
    npu.compile(small_classifier(), shapes={"x": (2, 3, 8, 8)}).save(tmp_path / "again.stcm")
    assert (tmp_path / "again.stcm").read_bytes() == saved.read_bytes()


def test_overwriting_the_file_does_not_disturb_a_session(saved):
    session, expected = npu.InferenceSession(saved), answer(saved)
    saved.write_bytes(b"")
    np.testing.assert_array_equal(session.run(None, FEEDS)[0], expected)


def test_a_file_keeps_its_precision(tmp_path):
    npu.compile(small_classifier(), "fp32").save(tmp_path / "m.stcm")
    assert npu.compile(tmp_path / "m.stcm").precision == "fp32"
    with pytest.raises(npu.NpuError, match="compiled for fp32"):
        npu.InferenceSession(tmp_path / "m.stcm", "fp16")


def test_every_truncation_is_called_that(saved):
    data = saved.read_bytes()
    for length in [*range(70), *range(70, len(data), 997), len(data) - 1]:
        with pytest.raises(npu.NpuError, match="truncated"):
            npu.compile(data[:length])


def test_a_flipped_bit_anywhere_is_noticed(saved):
    data = saved.read_bytes()
    for position in [*range(70), *range(70, len(data), 499)]:
        damaged = bytearray(data)
        damaged[position] ^= 1
        with pytest.raises(npu.NpuError):
            npu.compile(bytes(damaged))
