import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from npu.cancellation import Cancellation
from npu.errors import HostMemoryError, ModelError, RunCancelledError, WorkerError
from npu.hardware.spec import MIB
from npu.memory_budget import MemoryBudget
from npu.runtime.loading.models import open_model
from serving.errors import ShuttingDownError
from serving.system.processes import process_status
from serving.workers import worker
from serving.workers.pool import Workers
from tests.support.daemons import wait_until


@pytest.fixture
def memory():
    return MemoryBudget(400 * MIB, "get more")


@pytest.fixture
def workers(memory):
    with closing(Workers(memory)) as workers:
        yield workers
    assert memory.used_bytes == 0


def has_ended(pid):
    return process_status(pid).has_ended


def announcing(path, then):
    """A call that writes its process id to a file, and then evaluates an expression."""
    return (
        exec,
        f"import os, signal, time; print(os.getpid(), file=open({str(path)!r}, 'a')); {then}",
    )


def announced(path):
    wait_until(lambda: path.exists() and path.read_text().endswith("\n"))
    return list(map(int, path.read_text().split()))


def test_work_is_done_in_one_other_process_which_ends_with_the_pool(workers):
    first = workers.call(os.getpid)
    assert os.getpid() != first == workers.call(os.getpid)
    with pytest.raises(ModelError, match="No such file"):
        workers.call(open_model, "/no/such.onnx")
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        workers.call(divmod, 1, 0)
    assert workers.call(os.getpid) == first
    workers.close()
    assert has_ended(first)
    with pytest.raises(ShuttingDownError):
        workers.call(os.getpid)


@pytest.mark.parametrize(
    ("number", "logged"), [(signal.SIGKILL, "got signal 9"), (signal.SIGSTOP, "was stopped")]
)
def test_an_idle_worker_that_is_killed_or_stopped_is_replaced(workers, caplog, number, logged):
    first = workers.call(os.getpid)
    os.kill(first, number)
    # More than a pipe holds, so that the call is stuck before it is sent.
    assert workers.call(len, bytes(8 * MIB)) == 8 * MIB
    assert has_ended(first)
    assert f"process {first} has ended: a worker process {logged}" in caplog.text


def test_a_call_that_kills_two_workers_fails_as_their_fault(workers, tmp_path):
    with pytest.raises(WorkerError, match="exited with status 3"):
        workers.call(*announcing(tmp_path / "pids", "os._exit(3)"))
    assert len(announced(tmp_path / "pids")) == 2
    assert workers.call(abs, -1) == 1


def test_a_computation_that_only_waits_is_stuck_but_a_download_is_not(workers, monkeypatch):
    workers.call(os.getpid)
    monkeypatch.setattr(worker, "STALL_S", 0.05)
    assert workers.download(time.sleep, 0.3) is None
    with pytest.raises(WorkerError, match="stuck"):
        workers.call(signal.pause)


def test_only_a_download_has_credentials(workers, monkeypatch):
    names = ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "https_proxy", "STC_SOURCE_TOKENS")
    for name in names:
        monkeypatch.setenv(name, "inherited")
    read = f"[__import__('os').getenv(name) for name in {names}]"
    given = workers.download(eval, read, variables={"HF_TOKEN": "mounted"})
    assert given == ["mounted", *["inherited"] * 3]
    assert workers.call(eval, read) == [None] * 4


def test_a_computation_without_end_is_stuck(workers, monkeypatch):
    monkeypatch.setattr(worker, "MAX_CPU_S", 0.05)
    with pytest.raises(WorkerError, match="stuck"):
        workers.call(exec, "while True: pass")


@pytest.mark.parametrize("method", ["call", "download"])
def test_cancelling_a_call_ends_its_process(workers, tmp_path, caplog, method):
    cancellation = Cancellation()

    def call():
        with cancellation.scope():
            getattr(workers, method)(*announcing(tmp_path / "pids", "signal.pause()"))

    with ThreadPoolExecutor() as threads:
        outcome = threads.submit(call)
        (pid,) = announced(tmp_path / "pids")
        cancellation.cancel()
        assert isinstance(outcome.exception(60), RunCancelledError)
    assert has_ended(pid)
    assert not caplog.text


def test_a_worker_that_outgrows_the_budget_is_ended(workers, memory, tmp_path):
    grow = "held = b'x' * 500 * 2**20; signal.pause()"
    with pytest.raises(HostMemoryError, match=r"compiling needs .* of host memory"):
        workers.call(*announcing(tmp_path / "pids", grow))
    assert len(announced(tmp_path / "pids")) == 1
    assert memory.used_bytes == 0
    assert workers.call(abs, -1) == 1


def test_an_idle_worker_gives_way_to_other_uses_of_memory(workers, memory):
    memory.reclaimers.append(workers.end_idle)
    first = workers.call(os.getpid)
    wait_until(lambda: 0 < memory.used_bytes < 48 * MIB)
    memory.reserve(int(memory.most_bytes), "a model").release()
    wait_until(lambda: has_ended(first))


def test_a_worker_ends_after_some_idle_time(workers, memory, monkeypatch, caplog):
    monkeypatch.setattr(worker, "IDLE_EXIT_S", 0.2)
    first = workers.call(os.getpid)
    wait_until(lambda: has_ended(first) and not memory.used_bytes)
    assert workers.call(os.getpid) != first
    assert not caplog.text


def test_a_busy_worker_does_not_outlive_a_daemon_that_is_killed(tmp_path):
    _, code = announcing(tmp_path / "pids", "signal.pause()")
    script = (
        "import sys; from npu.memory_budget import MemoryBudget; "
        "from serving.workers.pool import Workers; Workers(MemoryBudget()).call(exec, sys.argv[1])"
    )
    with subprocess.Popen([sys.executable, "-c", script, code]) as daemon:
        (pid,) = announced(tmp_path / "pids")
        daemon.kill()
    wait_until(lambda: has_ended(pid))
