"""Small models with large requests or answers, and what their misbehaving callers were told."""

import re
from collections import Counter

import grpc

from benchmarks.support.daemon import repository_of
from npu.hardware.spec import MIB
from tests.support.serving import models
from tests.support.serving.misbehaving import CUT, Zeros

ANSWER = Zeros("wide", "ids", "INT64", (64 * MIB // 4096,))
HUGE_ANSWER = Zeros("wide", "ids", "INT64", (748 * MIB // 4096,))
UPLOAD = Zeros("top", "x", "FP32", (60 * MIB // 4,))
STALL_AT_BYTES = 59 * MIB

# gRPC's library writes this trailer in HPACK as a literal name, a length and the digits.
_GRPC_STATUS = re.compile(r"grpc-status[\1\2](\d+)")
_GRPC_CODES = {each.value[0]: each.name for each in grpc.StatusCode}


def small_models(*others):
    graphs = models.lookup(), models.wide(), models.top(), models.busy(), *others
    return repository_of(**{each.graph.name: each.SerializeToString() for each in graphs})


def endings(calls):
    """The futures of misbehaving callers, counted by their last status."""
    counts = Counter(_ending(each.result()) if each.done() else "still open" for each in calls)
    return ", ".join(f"{ending} ({count:,})" for ending, count in counts.most_common())


def _ending(result):
    if not isinstance(result, list):
        return result
    (trailers,) = result
    if found := _GRPC_STATUS.search(trailers):
        return _GRPC_CODES[int(found[1])]
    return CUT if trailers == CUT else "reset"
