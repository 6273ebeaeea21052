"""Each kernel here has a mistake, on the line that ends in `# here`."""

import inspect
from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.compiler.custom import expansion
from npu.hardware.spec import STCP920
from npu.kernels import KernelError, kernel
from tests.support.kernel_examples import in_l1, softmax
from tests.support.onnx_models import ModelBuilder

X = np.ones((8, 32), np.float32)
MISTAKES = []


def mistake(message):
    def note(function):
        MISTAKES.append(pytest.param(function, message, id=function.__name__))
        return function

    return note


def place(function, mark="# here"):
    lines, first = inspect.getsourcelines(function)
    [offset] = [n for n, line in enumerate(lines) if line.rstrip().endswith(mark)]
    return f"{__file__}:{first + offset}"


@mistake('an overrun: index 32 is outside an axis of 32 in "x" .*NPC 7')
def a_slice_past_the_end(k, x, out):
    part = x[0, 4 * k.npc : 4 * k.npc + 5]  # here
    k.dma(k.llb((8, 5))[k.npc], part)


@mistake("an overrun: index -9 is outside an axis of 8 in the L1 tile of line")
def an_index_before_the_start(k, x, out):
    k.l1(8)[-9] = 0  # here


@mistake("an overrun: this tile takes 1 MiB, but L1 has 256 KiB left")
def a_full_memory(k, x, out):
    k.l1((512, 512))
    k.l1((512, 512))  # here


@mistake("a race: NPC 0 reads part of the LLB tile .* dma.in for NPC 0 writes at .*put a barrier")
def no_barrier_after_a_dma(k, x, out):
    staged = k.llb(x.shape)
    k.dma(staged[k.npc], x[k.npc])  # there
    k.copy(k.l1(32), staged[k.npc])  # here


@mistake('a race: dma.out for NPC 0 writes part of "out" that dma.out for NPC 1 writes')
def two_npcs_store_one_element(k, x, out):
    staged = k.llb(x.shape)
    k.dma(staged[k.npc], x[k.npc])
    k.barrier()
    k.dma(out[:, k.npc // 2], staged[:, 0])  # here


@mistake(r"it reads the L1 tile of line \d+, but nothing has written element \[1, 3\]")
def a_gap_in_a_tile(k, x, out):
    near = k.l1((2, 4))
    near[0], near[1, :3] = 1, 2
    k.l1((4, 2))[...] = near.T  # here


@mistake("it reads the IM tile")
def adding_to_sums_that_were_never_started(k, x, out):
    near = k.l1((32, 32))
    near[...] = 1
    k.matmul(k.im((32, 32)), near, near, accumulate=True)  # here


@mistake("it reads the L1 tile .*NPC 1")
def another_npcs_write_is_not_ours(k, x, out):
    near = k.l1(4)
    if k.npc == 0:
        near[...] = 1
    k.barrier()
    near += 1  # here


@mistake(r'nothing writes element \[0, 31\] of the output "out"')  # here
def an_unfinished_output(k, x, out):
    staged = k.llb(x.shape)
    k.dma(staged[k.npc], x[k.npc])
    k.barrier()
    k.dma(out[k.npc, :31], staged[k.npc, :31])


@mistake("NPC 3 waits at this barrier for NPC 0")
def a_barrier_for_one(k, x, out):
    if k.npc == 3:
        k.barrier()  # here


@mistake("must all make the same ones")
def broadcasts_that_differ(k, x, out):
    staged = k.llb(x.shape)
    k.dma(staged[k.npc], x[k.npc])
    k.barrier()
    k.copy(k.l1(32), staged[k.npc], broadcast=True)  # here
    k.dma(out[k.npc], staged[k.npc])


ONE_LINERS = {
    '"x" is an input': lambda k, x, out: k.dma(x, k.llb(x.shape)),
    "must be a tile in LLB or L1, not .* in DDR": lambda k, x, out: k.copy(k.l1(x.shape), x),
    r"cannot copy FP32 \[8,32\] to FP16": lambda k, x, out: k.dma(k.llb(x.shape, "float16"), x),
    "the same tiles": lambda k, x, out: k.llb(k.npc + 1),
    "multiple of 32": lambda k, x, out: k.matmul(k.im((2, 2)), k.l1((2, 2)), k.l1((2, 2))),
    "side by side": lambda k, x, out: k.matmul(k.im((2, 32)), k.l1((2, 2)), k.l1((32, 2)).T),
    "cannot apply add to FP32, INT32": lambda k, x, out: k.l1(2) + k.l1(2, "int32"),
    "INT8 cannot hold 0.5": lambda k, x, out: k.l1(2, "int8") * 0.5,
    "`/` is for floats": lambda k, x, out: k.l1(2, "int8") / 2,
    "the VME has no np.sort": lambda k, x, out: np.sort(k.l1(2)),
    "no branches on data": lambda k, x, out: bool(k.l1(1) > 0),
    "the card has no type": lambda k, x, out: k.l1(1, complex),
    "cannot broadcast": lambda k, x, out: k.l1(2).__setitem__(..., k.l1(3)),
    r"cannot assign \[3\] to \[1\]": lambda k, x, out: k.l1(1).__setitem__(..., k.l1(3)),
    "a reduction of": lambda k, x, out: k.l1(3).__setitem__(..., k.l1(1).sum()),
    "in place": lambda k, x, out: k.dma(k.llb(256), x.T.reshape(-1)),
    "ZeroDivisionError": lambda k, x, out: 1 // k.npc,
}


@mistake("has been written since this expression was made")
def an_expression_that_has_gone_stale(k, x, out):
    a, b = k.l1(4), k.l1(4)
    a[...] = 1
    before = a * 2
    a[...] = 5
    b[...] = before  # here


@pytest.mark.parametrize(("function", "message"), MISTAKES)
def test_a_mistake_is_reported_at_its_line(function, message):
    with pytest.raises(KernelError, match=message) as caught:
        kernel(function)(X)
    assert str(caught.value).startswith(f"{place(function)}: ")


@pytest.mark.parametrize(("message", "misuse"), ONE_LINERS.items())
def test_a_misuse_is_reported_at_its_line(message, misuse):
    def function(k, x, out):
        misuse(k, x, out)

    with pytest.raises(KernelError, match=message) as caught:
        kernel(function)(X)
    assert str(caught.value).startswith(f"{__file__}:{misuse.__code__.co_firstlineno}: ")


def test_a_race_names_the_writers_line_too():
    with pytest.raises(KernelError) as caught:
        kernel(no_barrier_after_a_dma)(X)
    assert f"writes at {place(no_barrier_after_a_dma, '# there')};" in str(caught.value)


@pytest.mark.parametrize("executor", ["jit", "reference"])
def test_an_fp16_overflow_is_reported_at_its_line(executor):
    def square(k, x, out):
        out[...] = x * x  # here

    with pytest.raises(KernelError, match=f"^{place(square)}: a value is too large for FP16"):
        in_l1(square)(np.float16([1, 300]), executor=executor)


def pythons_range(k, x, out):
    for _ in range(x.shape[0]):  # here
        k.barrier()


def pythons_if(k, x, out):
    if x.shape[0] > 4:  # here
        k.barrier()


def a_swap(k, x, out):
    a, b = k.l1(1), k.l1(1)
    for _ in k.range(x.shape[0]):  # here
        a[...] = 0
        a, b = b, a


def a_tile_for_each_trip(k, x, out):
    for _ in k.range(x.shape[0]):
        k.l1(1)  # here


def a_break(k, x, out):  # here
    for _ in k.range(x.shape[0]):
        break


def a_counter_after_its_loop(k, x, out):  # here
    for i in k.range(x.shape[0]):  # noqa: B007
        k.barrier()
    for _ in k.range(x.shape[0]):
        k.require(i > 0, "never")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (pythons_range, "use k.range"),
        (pythons_if, "use k.when"),
        (a_swap, "differ in more than its counter"),
        (a_tile_for_each_trip, "make it before k.range"),
        (a_break, "break or return"),
        (a_counter_after_its_loop, "counter outside the loop"),
    ],
)
def test_python_that_a_free_length_cannot_follow_is_refused(function, message):
    m = ModelBuilder()
    model = m.build(m.node(function.__name__, m.input("x", ["batch", 4]), domain="custom"))
    with pytest.raises(KernelError, match=f"^{place(function)}: .*{message}"):
        npu.compile(model, kernels=kernel(function))


def test_a_card_with_too_few_npcs_refuses_the_kernel(use_card):
    use_card(replace(STCP920, npcs_per_cluster=4))
    with pytest.raises(KernelError, match="give the kernel `npcs=4`"):
        softmax(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernel(operator="Relu"), "needs its own domain"),
        (lambda: kernel(npcs=0), "npcs must be"),
        (lambda: kernel(print), "made of a function"),
        (lambda: softmax(X, X), "cannot take 2 inputs"),
        (lambda: softmax(X, heat=1), "unexpected keyword argument 'heat'"),
        (lambda: softmax(X, temperature=X), "tensors are positional"),
        (lambda: softmax(X, executor="fast"), "executor must be"),
        (lambda: softmax(X[0]), "x needs an axis of rows"),
        (lambda: kernel(lambda k, x, out: x)(X), "returns a value"),
        (lambda: kernel(outputs=lambda x: x.shape[0])(a_break)(X), "needs `outputs` to give"),
    ],
)
def test_wrong_arguments_are_explained(call, message):
    with pytest.raises(npu.NpuError, match=message):
        call()


def test_a_shape_that_would_unroll_too_far_is_refused_after_a_few_trips(monkeypatch):
    made, usual = [], expansion.computing
    monkeypatch.setattr(expansion, "computing", lambda *x: made.append(1) or usual(*x))
    m = ModelBuilder()
    model = m.build(m.Softmax(m.input("x", ["n", 4])))
    model.graph.node[0].domain = "com.example"
    model.opset_import.add(domain="com.example", version=1)
    with pytest.raises(npu.NpuError, match=r"softmax.py:\d+: the program would be too long"):
        npu.compile(model, shapes={"x": (3_000_000, 4)}, kernels=[softmax])
    assert 0 < len(made) < 100
