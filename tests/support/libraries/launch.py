"""Runs a workload in a new process of the libraries' own environment, on the card or as usual."""

import pickle
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.paths import REPOSITORY

PYTHON = Path(f"{sys.prefix}-libraries/bin/python")
WORKLOADS = ("optimum_encoder", "optimum_whisper", "fastembed", "rapidocr", "magika", "piper")


def launch(workload, on_card, rounds=1, binding=False):
    """A dict: the last round's `results`, `constructor_s`, and `calls_s` by round and by input.

    `binding` turns optimum's I/O binding on.
    """
    with TemporaryDirectory() as folder:
        record = Path(folder, "record")
        record.write_bytes(pickle.dumps((workload, on_card, rounds, binding)))
        subprocess.run([PYTHON, "-m", __name__, record], cwd=REPOSITORY, check=True)
        return pickle.loads(record.read_bytes())


def _measure(workload, on_card, rounds, binding):
    import onnxruntime

    from tests.support.libraries import workloads

    if on_card:
        import npu

        onnxruntime.InferenceSession = npu.InferenceSession
        if binding:
            onnxruntime.IOBinding = npu.InferenceSession.io_binding
    options = {"use_io_binding": True} if binding else {}
    construct, call, inputs = getattr(workloads, workload)(**options)
    model, constructor_s = _timed(construct)
    timed = [[_timed(call, model, each) for each in inputs] for _ in range(rounds)]
    return {
        "results": [result for result, _ in timed[-1]],
        "constructor_s": constructor_s,
        "calls_s": [[seconds for _, seconds in each] for each in timed],
    }


def _timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_bytes(pickle.dumps(_measure(*pickle.loads(path.read_bytes()))))
