"""A card with little DDR, a model that is too large for one of its clusters, and their state."""

import time
from dataclasses import replace

from npu.hardware.faults.injection import inject
from npu.hardware.faults.records import Kind
from npu.hardware.ids import ClusterId
from npu.hardware.spec import MIB, STCP920
from npu.hardware.state.node import read_cluster
from npu.hardware.state.usage import read_usage
from tests.support.onnx_models import ModelBuilder, normal

SMALL_DDR = replace(STCP920, ddr_bytes=2 * MIB)
WIDTH = 384


def tower(layers=8, batch="batch"):
    """`x` [batch,384] to `y`, with 576 KiB of weights a layer. One skip passes all but two."""
    m = ModelBuilder()
    x, results = m.input("x", [batch, WIDTH]), []
    for layer in range(layers):
        x = m.Tanh(m.MatMul(x, normal(WIDTH, WIDTH, seed=layer, scale=WIDTH**-0.5)))
        results.append(x)
    return m.build(m.Add(x, results[0], name="y"))


def rows(count, seed=0):
    return {"x": normal(count, WIDTH, seed=seed)}


def usages(node, card=0):
    return [read_usage(read_cluster(node, ClusterId(card, index)), 0) for index in range(4)]


def have_run(node):
    return [each.counters.instructions > 0 for each in usages(node)]


def reserved_bytes(node):
    return [each.reserved_bytes for each in usages(node)]


def stall(node, index):
    """A hang that is not noticed for an hour: a run that reaches this cluster stays there."""
    inject(node, Kind.HANG, ClusterId(0, index), time.time_ns() + 3600 * 10**9)


def kill(node, index):
    inject(node, Kind.ECC_UNCORRECTABLE, ClusterId(0, index), time.time_ns())
