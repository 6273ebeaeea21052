"""The soak's models, its requests to each, and ONNX Runtime's answers."""

import shutil
from dataclasses import dataclass, field

import numpy as np

from tests.support.onnx_models import (
    ModelBuilder,
    embedding,
    normal,
    oracle_session,
    small_classifier,
)
from tests.support.serving.rig import put_model

_MINILM_CONFIG = """
max_batch_size: 2
dynamic_batching {}
parameters { key: "precision" value { string_value: "fp16" } }
"""


@dataclass
class Case:
    """`expected` has the outputs of each version. With none, it must get the `refusal`.

    That is some words of the message, and its status in each protocol.
    """

    model: str
    feeds: dict
    expected: dict = field(default_factory=dict)
    precision: str = "fp32"
    refusal: tuple = ()


class Workload:
    """It writes its models to a repository. `shares` say how often each is called."""

    def __init__(self, root, full):
        self.root, self.cases, self.shares = root, {}, {}
        self._swaps = 1
        self._add("swapped", _dense(1), [{"x": normal(1, 16, seed=n)} for n in range(8)])
        self._add("lookup", embedding(), [{"ids": np.array([n])} for n in range(10)])
        refusal = "out of range", "INVALID_ARGUMENT", "400"
        self.cases["lookup"].append(Case("lookup", {"ids": np.array([99])}, refusal=refusal))
        signs = [{"x": sign * abs(normal(4)), "trips": np.array(3)} for sign in (1, -1)]
        self._add("flow", _flow(), signs + [signs[0] | {"trips": np.array(n)} for n in (0, 40)])
        if full:
            self._add_the_rest()

    def swap(self):
        """Put a version with new weights in the place of the last."""
        self._swaps += 1
        self._publish("swapped", _dense(self._swaps), self._swaps)
        shutil.rmtree(self.root / "swapped" / str(self._swaps - 1))

    def _add_the_rest(self):
        from tests.support import published

        pictures = [{"x": normal(rows, 3, 8, 8, seed=n)} for n, rows in enumerate([1] * 8 + [2, 3])]
        self._add("classifier", small_classifier(), pictures)
        sequences = [{"x": normal(n, 1, 4, seed=n)} for n in (1, 2, 5, 9)]
        self._add("recurrent", _recurrent(), sequences)
        self._add("ragged", _ragged(), [{"x": normal(2, n)} for n in range(1, 49)], share=0.3)
        texts = [published.minilm_inputs([each], 16) for each in published.SENTENCES]
        texts.append(published.minilm_inputs(published.SENTENCES[:2], 24))
        self._add("minilm", published.minilm_path(), texts, share=0.2, precision="fp16")

    def _add(self, name, model, all_feeds, share=1.0, precision="fp32"):
        self.cases[name] = [Case(name, feeds, precision=precision) for feeds in all_feeds]
        self.shares[name] = share
        self._publish(name, model, 1)

    def _publish(self, name, model, version):
        session = oracle_session(model)
        names = [each.name for each in session.get_outputs()]
        for case in self.cases[name]:
            case.expected[version] = dict(zip(names, session.run(None, case.feeds), strict=True))
        if name == "minilm":
            (self.root / name / "1").mkdir(parents=True)
            shutil.copy(model, self.root / name / "1/model.onnx")
            (self.root / name / "config.pbtxt").write_text(_MINILM_CONFIG)
        else:
            put_model(self.root, name, model, version)


def _dense(seed):
    m = ModelBuilder()
    return m.build(m.MatMul(m.input("x", ["batch", 16]), normal(16, 64, seed=seed)))


def _flow():
    """A branch that the data chooses, and then a loop as long as the request says."""
    m = ModelBuilder()
    x = m.input("x", [4])
    start = m.If(
        m.Greater(m.ReduceSum(x, keepdims=0), 0.0),
        then_branch=m.subgraph(lambda inner: [inner.Sqrt(x)]),
        else_branch=m.subgraph(lambda inner: [inner.Exp(x)]),
    )
    body = m.subgraph(
        lambda inner, _, going, state: [going, inner.Add(inner.Mul(state, 0.5), x)],
        ([], np.int64),
        ([], np.bool_),
        ([4], np.float32),
    )
    return m.build(m.Loop(m.input("trips", [], np.int64), np.array(True), start, body=body))


def _recurrent():
    """A loop over the steps, and an output whose length comes from the data."""
    m = ModelBuilder()
    hidden = m.GRU(m.input("x", ["steps", 1, 4]), normal(1, 24, 4), normal(1, 24, 8), hidden_size=8)
    return m.build(hidden, m.NonZero(m.Greater("x", 0.0)))


def _ragged():
    m = ModelBuilder()
    return m.build(m.Softmax(m.input("x", [2, "length"])))
