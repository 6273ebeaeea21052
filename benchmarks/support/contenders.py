"""Each runtime as a function from feeds to outputs, and how they take turns to be timed."""

import os
import time
from functools import partial
from typing import NamedTuple

import onnxruntime
import openvino

import npu

TURN_S = 0.2
# The peers' threads spin for a while after a run, which would slow whoever comes next.
PAUSE_S = 0.2


def stream_npu(model, threads, precision=None):
    return partial(npu.InferenceSession(model, precision=precision, threads=threads).run, None)


def onnx_runtime(path, threads, exact_sums=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if exact_sums:
        options.add_session_config_entry("session.x64quantprecision", "1")
    return partial(onnxruntime.InferenceSession(path, options).run, None)


def open_vino(path, feeds, threads):
    """At its best, which is with fixed shapes, but in FP32 where it would choose BF16."""
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(x.shape) for name, x in feeds.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # Or else it may take fewer threads than the others.
    }
    compiled = core.compile_model(model, "CPU", settings)
    assert compiled.get_property("INFERENCE_NUM_THREADS") == threads, "too few cores for OpenVINO"
    request = compiled.create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


class Turn(NamedTuple):
    times_ms: list
    outputs: list


def take_turn(run, feeds, threads):
    """One run to warm the caches, then as many as fit in a turn."""
    cores, times_ms = os.sched_getaffinity(0), []
    run(feeds)
    while sum(times_ms) < TURN_S * 1e3:
        start = time.perf_counter()
        outputs = run(feeds)
        times_ms.append((time.perf_counter() - start) * 1e3)
    assert os.sched_getaffinity(0) == cores, "a runtime left the caller pinned"
    if threads > 1:
        time.sleep(PAUSE_S)
    return Turn(times_ms, outputs)
