"""A forked child can run a model, whatever its parent's other threads were doing."""

import gc
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from npu.emulator.jit.llvm import target
from npu.runtime.load import load_model
from npu.runtime.programs import cache
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def exit_code_of(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode


@pytest.mark.parametrize(
    ("module", "name", "last"),
    [(cache, "LoopedExecutable", "Sin"), (target, "_emit", "Cos")],
    ids=["in the compiler", "in LLVM"],
)
def test_a_fork_while_another_thread_compiles(monkeypatch, module, name, last):
    monkeypatch.setenv("STC_KERNEL_CACHE", "off")
    m = ModelBuilder()
    x = m.input("x", ["rows", 5])
    model = m.build(getattr(m, last)(m.Softsign(m.Sinh(m.Mul(m.Atan(x), m.Floor(x))))))
    loaded, feeds = load_model(model), {"x": normal(3, 5)}
    expected, usual = oracle(model, feeds), getattr(module, name)
    paused, resumed = threading.Event(), threading.Event()

    def pause(*arguments):
        monkeypatch.setattr(module, name, usual)
        paused.set()
        assert resumed.wait(60)
        return usual(*arguments)

    def in_child():
        assert gc.isenabled()
        assert_close(list(loaded.run(feeds).values()), expected)

    monkeypatch.setattr(module, name, pause)
    if module is target:  # A fork waits for LLVM, so the thread goes on as the fork starts.
        monkeypatch.setattr(os, "fork", lambda fork=os.fork: resumed.set() or fork())
    with ThreadPoolExecutor(1) as thread:
        in_parent = thread.submit(loaded.run, feeds)
        assert paused.wait(60)
        exit_code = exit_code_of(in_child)
        resumed.set()
    assert exit_code == 0
    assert_close(list(in_parent.result().values()), expected)
