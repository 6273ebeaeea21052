"""SIGTERM ends the daemon by its drain deadline, whatever it is doing."""

import os
import queue
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from serving.system.processes import process_status
from tests.support.daemons import serve, triton_inputs, wait_until
from tests.support.serving import models
from tests.support.serving.rig import put_model

pytestmark = pytest.mark.slow

# Past it the daemon would exit with status 1, so status 0 shows that the deadline was kept.
DEADLINE = "--drain-timeout=3"


def children(pid):
    found = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # The thread has ended.
            found += map(int, (task / "children").read_text().split())
    return found


def stop(daemon):
    workers = children(daemon.process.pid)
    daemon.process.terminate()
    assert daemon.process.wait(60) == 0
    assert all(process_status(each).has_ended for each in workers)


def test_callers_of_runs_that_outlast_the_drain_are_told_to_try_elsewhere(tmp_path):
    errors, feeds = queue.SimpleQueue(), triton_inputs({"row": np.zeros((1, 8000), np.float32)})
    with serve(*models.save(tmp_path, models.cube()), DEADLINE, "--threads=1") as daemon:
        calls = [
            daemon.client.async_infer("cube", feeds, lambda result, error: errors.put(error))
            for _ in range(40)
        ]
        wait_until(lambda: daemon.metric("stc_serving_queued_requests") > 30)
        stop(daemon)
        outcomes = [errors.get(timeout=60) for _ in calls]
    assert {error.status() for error in outcomes if error} == {"StatusCode.UNAVAILABLE"}


def test_a_worker_that_is_stopped_in_a_load_does_not_block_the_end(tmp_path):
    put_model(tmp_path, "lookup", models.lookup())
    options = ("--model-repository", tmp_path, "--model-control=on-demand", DEADLINE)
    errors, feeds = queue.SimpleQueue(), triton_inputs({"ids": np.array([1])})
    with serve(*options) as daemon:
        call = daemon.client.async_infer("lookup", feeds, lambda result, error: errors.put(error))
        wait_until(lambda: children(daemon.process.pid))
        worker = children(daemon.process.pid)[0]
        # Until its exec, the thread that starts it waits in the kernel.
        wait_until(lambda: b"serving.workers" in Path(f"/proc/{worker}/cmdline").read_bytes())
        os.kill(worker, signal.SIGSTOP)
        stop(daemon)
        error = errors.get(timeout=60)
    assert error is None or error.status() == "StatusCode.UNAVAILABLE", call


def test_a_stalled_upload_does_not_block_the_end(tmp_path):
    with serve(*models.save(tmp_path, models.lookup()), DEADLINE) as daemon:
        host, port = daemon.http_address.split(":")
        with socket.create_connection((host, int(port))) as upload:
            head = f"POST /v2/models/lookup/infer HTTP/1.1\r\nHost: {daemon.http_address}\r\n"
            upload.sendall(f"{head}Expect: 100-continue\r\nContent-Length: 9999\r\n\r\n".encode())
            assert upload.recv(999).startswith(b"HTTP/1.1 100")
            upload.sendall(b"{")
            stop(daemon)


def test_the_deadline_holds_even_if_stopping_is_stuck(tmp_path, capfd):
    stuck = (
        "import signal; from npu.tools.main import main; "
        "from serving.engines.scheduler import Scheduler; "
        "Scheduler.close = lambda _: signal.pause(); main()"
    )
    path = models.save(tmp_path, models.lookup())
    with serve(*path, "--drain-timeout=1", program=(sys.executable, "-c", stuck)) as daemon:
        daemon.process.terminate()
        assert daemon.process.wait(60) == 1
    assert "has not stopped by its drain deadline" in capfd.readouterr().err


def test_a_drain_may_have_no_deadline(tmp_path, capfd):
    with serve(*models.save(tmp_path, models.lookup()), "--drain-timeout=inf") as daemon:
        stop(daemon)
    assert "Traceback" not in capfd.readouterr().err
