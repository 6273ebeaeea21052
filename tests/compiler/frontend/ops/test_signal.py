"""ONNX's DFT and STFT. NumPy is the oracle, since ONNX Runtime's own error reaches 1e-4."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import npu
from npu.isa.instructions import Copy
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle, relative_error
from tests.support.operator_checks import Choices, agree

MOST_ERROR = {"fp32": 2e-6, "fp16": 3e-3}


def as_complex(x):
    return x.astype(float) @ np.array([1, 1j])[: x.shape[-1]]


def as_parts(z):
    return np.stack([z.real, z.imag] if np.iscomplexobj(z) else [z], -1).astype(np.float32)


def run(model, feeds, precision="fp32", **settings):
    return npu.InferenceSession(model, precision=precision, **settings).run(None, feeds)[0]


@pytest.mark.parametrize("seed", range(16))
def test_a_random_dft_agrees(seed):
    choose, inverse, one_sided = Choices(seed), seed % 2, seed // 2 % 2
    shape = choose.integers(2, 12, choose.integers(2, 3))
    axis, length = choose.integers(1, len(shape) - 1), choose.one_of(None, 1, 6, 15, 67)
    x = normal(*shape, 1 if one_sided and not inverse else choose.one_of(1, 2, 2))
    m, named = ModelBuilder(choose.one_of(17, 20)), axis - choose.one_of(0, x.ndim)
    operands = m.input("x", [*choose.declared(shape), x.shape[-1]]), length or ""
    flags = {"inverse": inverse, "onesided": one_sided}
    y = m.DFT(*operands, named, **flags) if m.opset == 20 else m.DFT(*operands, axis=named, **flags)
    name = "i" * inverse + "r" * one_sided + "fft"
    z = as_complex(x).real if name == "rfft" else as_complex(x)
    precision, executor = choose.one_of(*MOST_ERROR), choose.one_of("jit", "reference")
    actual = run(m.build(y), {"x": x}, precision, executor=executor)
    expected = as_parts(getattr(np.fft, name)(z, length, axis))
    assert relative_error(actual, expected) <= MOST_ERROR[precision]


@pytest.mark.parametrize("seed", range(8))
def test_a_random_stft_agrees(seed):
    choose, one_sided, has_window = Choices(seed), seed % 2, seed // 2 % 2
    size, step = choose.one_of(8, 25, 67), choose.one_of(1, 7, 80)
    x, window = normal(2, 200, 1 if one_sided else choose.one_of(1, 2)), normal(size, seed=1)
    m, feeds = ModelBuilder(), {"x": x}
    if seed >= 4:
        feeds["step"] = np.array(step)
    model = m.build(
        m.STFT(
            m.input("x", ["batch", "samples", x.shape[-1]]),
            m.input("step", [], np.int64) if "step" in feeds else step,
            window if has_window else "",
            choose.one_of(size, "") if has_window else size,
            onesided=one_sided,
        )
    )
    frames = sliding_window_view(as_complex(x), size, 1)[:, ::step] * (window if has_window else 1)
    expected = as_parts(np.fft.fft(frames)[..., : size // 2 + 1 if one_sided else size])
    for precision, most in MOST_ERROR.items():
        assert relative_error(run(model, feeds, precision), expected) <= most
    if x.shape[-1] == 1:
        assert_close([expected], oracle(model, feeds), "fp32")


def test_a_real_signal_needs_no_axis_of_parts():
    m = ModelBuilder()
    agree(m.build(m.STFT(m.input("x", ["batch", 50]), 3, normal(8), 8)), {"x": normal(2, 50)})


def test_a_saved_model_takes_any_length_and_axis(tmp_path):
    m = ModelBuilder(20)
    operands = (m.input(name, [], np.int64) for name in ("length", "axis"))
    npu.compile(m.build(m.DFT(m.input("x", ["a", "b", 2]), *operands)), "fp32").save(tmp_path / "m")
    session, x = npu.InferenceSession((tmp_path / "m").read_bytes()), normal(5, 6, 2)
    for length, axis in [(4, 0), (9, -2)]:
        (y,) = session.run(None, {"x": x, "length": np.array(length), "axis": np.array(axis)})
        assert relative_error(y, as_parts(np.fft.fft(as_complex(x), length, axis % 3))) < 2e-6
    for length, axis in [(0, 0), (-3, 0), (1 << 40, 0), (4, 2), (4, -4)]:
        with pytest.raises(npu.NpuError):
            session.run(None, {"x": x, "length": np.array(length), "axis": np.array(axis)})


@pytest.mark.parametrize("level", range(4))
@pytest.mark.parametrize("precision", MOST_ERROR)
def test_both_executors_agree_at_every_level(level, precision):
    m, x = ModelBuilder(), normal(9, 2048, 2)
    compiled = npu.compile(m.build(m.DFT(m.input("x", x.shape))), precision, level=level)
    for executor in ("jit", "reference"):
        (y,) = npu.InferenceSession(compiled, executor=executor).run(None, {"x": x})
        assert relative_error(y, as_parts(np.fft.fft(as_complex(x)))) <= MOST_ERROR[precision]


def test_the_mme_transforms_and_mte_transposes():
    m = ModelBuilder()
    (program,) = npu.compile(m.build(m.DFT(m.input("x", [8, 4096, 2]))), "fp32").programs
    assert program.totals.macs == 8 * 4096 * 4 * (4 * 8)  # Four stages of radix 8.
    moves = [x for x in program.instructions() if isinstance(x, Copy) and x.source.space == "l1"]
    assert any(x.target.space == "l1" and not x.source.is_dense for x in moves)


def test_a_spectrum_too_large_for_fp16_is_still_right():
    m, x = ModelBuilder(), np.full((2, 400, 1), 1e3, np.float32)
    model = m.build(m.MatMul(m.DFT(m.input("x", x.shape)), np.eye(2, dtype=np.float32)))
    assert relative_error(run(model, {"x": x}, "fp16"), as_parts(np.fft.fft(as_complex(x)))) < 3e-3


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda m: m.DFT(m.input("x", [2, 4, 3])), "last axis of 1 or 2"),
        (lambda m: m.DFT(m.input("x", [2, 4, 2]), axis=2), "cannot be `axis`"),
        (lambda m: m.DFT(m.input("x", [2, 4, 2]), onesided=1), "needs a real signal"),
        (lambda m: m.DFT(m.input("x", [2, 4, 2]), 0), "dft_length must be positive"),
        (lambda m: m.DFT(m.input("x", [2, 4, 2]), 2**24 + 1), "at most"),
        (lambda m: m.DFT(m.input("x", [2, 4, 2], np.float64)), "not FP64"),
        (lambda m: m.STFT(m.input("x", [16]), 4, "", 8), "the signal must be"),
        (lambda m: m.STFT(m.input("x", [2, 16, 1]), 0, "", 8), "frame_step must be positive"),
        (lambda m: m.STFT(m.input("x", [2, 16, 1]), 4, normal(5), 8), "window"),
        (lambda m: m.STFT(m.input("x", [2, 16, 1]), 4, normal(1), 8), "window"),
        (lambda m: m.STFT(m.input("x", [2, 16, 1]), 4, "", 40), "stft"),
    ],
)
def test_a_wrong_node_is_refused(write, message):
    m = ModelBuilder()
    with pytest.raises(npu.NpuError, match=message):
        npu.compile(m.build(write(m)))


@pytest.mark.usefixtures("either_program")
@pytest.mark.parametrize("executor", ["jit", "reference"])
def test_a_step_far_past_the_signal_gives_one_frame(executor):
    m, feeds = ModelBuilder(17), {"x": normal(1, 32, 1)}
    model = m.build(m.STFT(m.input("x", ["batch", "samples", 1]), np.int64(2**56), normal(16)))
    assert_close([run(model, feeds, executor=executor)], oracle(model, feeds), "fp32")
