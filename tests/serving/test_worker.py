import os
import signal
import threading
from contextlib import closing

import pytest

from npu.errors import ModelError
from npu.runtime.loading.models import open_model
from serving.models.workers import Workers


def test_work_is_done_in_another_process_which_is_replaced_if_it_dies():
    with closing(Workers()) as workers:
        first = workers.call(os.getpid)
        assert os.getpid() != first == workers.call(os.getpid)
        with pytest.raises(ModelError, match="No such file"):
            workers.call(open_model, "/no/such.onnx")
        os.kill(first, signal.SIGKILL)
        assert workers.call(os.getpid) != first
        with pytest.raises(ModelError, match="process died"):
            workers.call(os._exit, 1)
        last = workers.call(os.getpid)
    with pytest.raises(ProcessLookupError):
        os.kill(last, 0)


def test_an_abandoned_download_ends_its_process():
    with closing(Workers()) as workers:
        worker, abandoned = workers.call(os.getpid), threading.Event()
        abandoned.set()
        with pytest.raises(ModelError, match="cancelled"):
            workers.download(abandoned, signal.pause)
        with pytest.raises(ProcessLookupError):
            os.kill(worker, 0)
