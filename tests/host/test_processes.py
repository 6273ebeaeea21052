"""What forks and the interpreter's exit do to tensors and streams, and the manual's code."""

import subprocess
import sys
from textwrap import dedent

from npu import host
from tests.host.test_tensors import usage
from tests.support.manuals import run_manual
from tests.support.onnx_models import ModelBuilder, small_classifier


def run_script(script, *arguments):
    imports = "import os, sys, threading, npu\nfrom npu import host\n"
    command = [sys.executable, "-c", imports + dedent(script), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done


def test_a_process_finishes_its_streams_before_it_ends_and_leaves_no_ddr_taken(node):
    done = run_script("""
        stream = host.Stream()
        stream.launch(threading.main_thread().join)
        x = host.to_device([1, 2], stream=stream)
        stream.launch(lambda: print((x * 3).numpy()))
        stream.launch(int, "lost")
    """)
    assert done.stdout == "[3 6]\n"
    assert done.stderr.count("never synchronized: ValueError") == 1
    assert usage(node, 0).reserved_bytes == 0


def test_a_forked_child_has_copies_of_the_tensors_but_not_the_streams(node, tmp_path):
    m = ModelBuilder()
    model = m.build(m.Add(m.input("a", [2], "int64"), m.input("b", [2], "int64")))
    (tmp_path / "add.onnx").write_bytes(model.SerializeToString())
    script = """
        session, gate = npu.InferenceSession(sys.argv[1]), threading.Event()
        x = host.to_device([1, 2])
        with host.Stream() as stream:
            waiting = stream.launch(gate.wait)
            pending = host.to_device([3, 4], stream=stream)
            free_bytes = x.device.free_bytes
            if os.fork() == 0:
                for use in (stream.record, stream.synchronize, waiting.result, pending.numpy):
                    try:
                        use()
                    except host.DeviceError as error:
                        print("before a fork" in str(error))
                y = host.to_device([10, 20])
                own = host.Stream().launch(session.run, None, {"a": x, "b": y})
                print(x.device == y.device, own[0].result())
                host.copy(x, y)
                x.close()
                sys.exit()
            print(os.wait()[1], x.device.free_bytes == free_bytes)
            gate.set()
        print(x.numpy(), pending.numpy())
    """
    lines = run_script(script, tmp_path / "add.onnx").stdout.splitlines()
    assert lines == ["True"] * 4 + ["True [11 22]", "0 True", "[1 2] [3 4]"]


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "classifier.onnx").write_bytes(small_classifier().SerializeToString())
    try:
        run_manual("programming/host.md")
    finally:
        host.set_device(None)
