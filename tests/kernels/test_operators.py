"""Kernels in models. The oracle runs the same model with ONNX's own operators in their place."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import npu
from npu.compiler.analysis.batch_axis import keeps_rows_independent
from npu.hardware.spec import MIB, STCP920
from npu.kernels import KernelError, kernel
from tests.support.kernel_examples import in_l1, matmul, softmax, vector_add
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle

KERNELS = [matmul, softmax, vector_add]
DOMAIN = {"domain": "com.example"}


def standard(model):
    plain = onnx.ModelProto.FromString(model.SerializeToString())
    graphs = [plain.graph]
    for graph in graphs:
        for node in graph.node:
            graphs += [each.g for each in node.attribute if each.HasField("g")]
            node.domain, node.op_type = "", node.op_type.removeprefix("Vector")
    return plain


def mixed(width=24):
    """Kernels in a row, beside one another, on constants and views, and with a path around them."""
    m = ModelBuilder()
    x = m.input("x", ["batch", width])
    weights = (normal(width, width, seed=seed, scale=width**-0.5) for seed in range(4))
    hidden = m.Relu(m.MatMul(x, next(weights)))
    first = m.MatMul(hidden, next(weights), name="first", **DOMAIN)
    shares = m.Softmax(first, name="shares", **DOMAIN)
    beside = m.MatMul(x, m.Transpose(next(weights).astype(np.float32)), **DOMAIN)
    total = m.VectorAdd(shares, m.Tanh(beside), **DOMAIN)
    return m.build(m.Add(m.MatMul(total, next(weights)), hidden), shares, first)


def check(session, model, feeds, precision="fp16"):
    assert_close(session.run(None, feeds), oracle(standard(model), feeds), precision)


@pytest.mark.parametrize(
    ("precision", "executor", "level"),
    [("fp16", "jit", 3), ("fp32", "jit", 0), ("fp32", "reference", 3)],
)
def test_one_file_takes_any_batch(tmp_path, precision, executor, level):
    npu.compile(mixed(), precision, kernels=KERNELS, level=level).save(tmp_path / "m.stcm")
    session = npu.InferenceSession(tmp_path / "m.stcm", executor=executor)
    for batch in (1, 259, 0):
        check(session, mixed(), {"x": normal(batch, 24)}, precision)


def test_every_length_may_be_free():
    m = ModelBuilder()
    model = m.build(m.MatMul(m.input("a", ["m", "k"]), m.input("b", ["d", "n"]), **DOMAIN))
    session = npu.InferenceSession(model, kernels=matmul)
    check(session, model, {"a": normal(3, 520), "b": normal(520, 70)}, "fp32")
    with pytest.raises(KernelError, match=r"matmul.py:\d+: b must have a row .*d=4, k=5"):
        session.run(None, {"a": normal(3, 5), "b": normal(4, 2)})


def test_a_kernel_runs_in_a_branch_and_on_a_length_from_data():
    m = ModelBuilder()
    x = m.input("x", ["n", 6])
    kept = m.Compress(x, m.input("keep", ["n"], bool), axis=0)
    arms = {
        "then_branch": m.subgraph(lambda arm: [arm.Softmax(kept, **DOMAIN)]),
        "else_branch": m.subgraph(lambda arm: [arm.Neg(kept)]),
    }
    model = m.build(m.If(m.input("which", [], bool), **arms))
    session = npu.InferenceSession(model, kernels=softmax)
    for which in (True, False):
        feeds = {"x": normal(5, 6), "keep": np.arange(5) != 2, "which": np.array(which)}
        check(session, model, feeds)


def test_a_kernel_takes_the_place_of_a_function_of_its_name():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17, "com.example": 1]>
        g (float[2, 5] x) => (float[2, 5] y) { y = com.example.Softmax(x) }
        <domain: "com.example", opset_import: ["": 17]>
        Softmax (p) => (r) { r = Multinomial(p) }
    """)
    [y] = npu.InferenceSession(model, kernels=softmax).run(None, {"x": normal(2, 5)})
    np.testing.assert_array_equal(y, softmax(normal(2, 5)))


def test_fp16_tensors_and_attributes_reach_the_kernel():
    m = ModelBuilder()
    x = m.Softmax(m.input("x", [2, 5], np.float16), temperature=4.0, **DOMAIN)
    x16 = normal(2, 5).astype(np.float16)
    [y] = npu.InferenceSession(m.build(x), kernels=softmax).run(None, {"x": x16})
    np.testing.assert_allclose(y, softmax(x16.astype(np.float32) / 4), rtol=1e-6)
    model = m.build(x)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    [rounded] = npu.InferenceSession(model, kernels=softmax).run(None, {"x": x16})
    np.testing.assert_array_equal(rounded, y.astype(np.float16), strict=True)


@kernel(npcs=1, outputs=lambda x: [x, x, ((x.shape[0] + 1,), "int64")])
def three(k, x, same, unused, count):
    staged, near, stop = k.llb(x.shape), k.l1(count.shape, "int64"), k.llb(count.shape, "int64")
    k.dma(staged, x)
    k.print("a model leaves this out")
    near[...] = x.shape[0]
    with k.when(x.shape[0] % 2 == 1):
        near[-1] = -1
    k.copy(stop, near)
    k.barrier()
    for target, source in ((same, staged), (unused, staged), (count, stop)):
        k.dma(target, source)


def test_several_outputs_come_from_one_call(capsys):
    m = ModelBuilder()
    same, _, count = m.three(m.input("x", ["n"]), outputs=3, domain="custom")
    compiled = npu.compile(m.build(count, m.Neg(same)), shapes={"x": [3]}, kernels=three)
    assert sum(len(phase.dma_out) for phase in compiled.programs[0].phases) == 3 + 1
    session = npu.InferenceSession(compiled)
    assert [x.tolist() for x in session.run(None, {"x": [1, 2]})] == [[2, 2, 2], [-1, -2]]
    assert session.run(None, {"x": [1, 2, 3]})[0].tolist() == [3, 3, 3, -1]
    assert capsys.readouterr().out == ""


def test_a_profile_has_a_row_for_each_kernels_node():
    profile = npu.profile(mixed(), shapes={"x": (40, 24)}, kernels=KERNELS, runs=1)
    rows = {row["node"]: row for row in profile.detail("node")}
    assert rows["first"]["modelled"]["macs"] == 40 * 24 * 64
    assert rows["shares"]["modelled"]["cycles"] > 0
    assert not any("\n" in name for name in rows)


def test_rows_are_joined_only_if_the_kernel_promises_that_and_has_them_first():
    def joins(kernel, shape, order):
        m = ModelBuilder()
        y = m.Softmax(m.Transpose(m.input("x", shape), perm=order), **DOMAIN)
        return keeps_rows_independent(
            npu.compile(m.build(m.Transpose(y, perm=order)), kernels=kernel).graph
        )

    silent = in_l1(lambda k, x, out: k.copy(out, x), operator=softmax.operator)
    assert joins(softmax, ["batch", 4], [0, 1])
    assert not joins(softmax, ["batch", 4], [1, 0])
    assert not joins(silent, ["batch", 4], [0, 1])


def test_a_model_with_kernels_is_split_by_layers(use_card):
    use_card(replace(STCP920, ddr_bytes=16 * MIB))
    model, feeds = mixed(1280), {"x": normal(2, 1280)}
    compiled = npu.compile(model, kernels=KERNELS)
    with pytest.raises(npu.NpuError, match="DDR"):
        npu.InferenceSession(compiled).run(None, feeds)
    check(npu.InferenceSession(compiled, clusters=4), model, feeds)


def test_a_kernels_overflow_does_not_turn_the_model_to_fp32(caplog):
    def narrow(k, x, out):
        half = k.l1(x.shape, "float16")
        half[...] = x
        out[...] = half

    m = ModelBuilder()
    model = m.build(m.staged(m.input("x", [1]), domain="custom", name="narrow"))
    session = npu.InferenceSession(model, kernels=in_l1(narrow))
    with pytest.raises(KernelError, match=r'too large for FP16.*node "narrow"'):
        session.run(None, {"x": [1e6]})
    assert session.run(None, {"x": [2.0]})[0] == 2
    assert not caplog.records


def test_kernels_that_are_missing_or_wrong_are_explained(tmp_path):
    (empty := tmp_path / "empty.py").write_text("")
    (broken := tmp_path / "broken.py").write_text("\nimport no_such_module")
    twin = kernel(operator=softmax.operator)(lambda k, x, out: None)
    for kernels, message in [
        (None, "com.example.MatMul at .* needs `stc compile --kernels FILE.py`"),
        ([matmul, softmax], "VectorAdd at .*given are for com.example.MatMul, com.example.Softmax"),
        ([softmax, twin], "has two kernels"),
        ([print], "kernels are made by npu.kernels.kernel"),
        (tmp_path / "absent.py", "no such file"),
        (empty, "has no kernel"),
        (str(broken), "broken.py:2: ModuleNotFoundError"),
    ]:
        with pytest.raises(npu.NpuError, match=message):
            npu.compile(mixed(), kernels=kernels)
    with pytest.raises(npu.NpuError, match="compiled already"):
        npu.InferenceSession(npu.compile(mixed(), kernels=KERNELS), kernels=KERNELS)
