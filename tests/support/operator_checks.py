"""What the tests of operators share: seeded choices, and a comparison with ONNX Runtime."""

import numpy as np

import npu
from tests.support.onnx_models import assert_close, oracle


class Choices:
    """Random values of plain Python types, as attributes need them."""

    def __init__(self, seed):
        self._random = np.random.default_rng(seed)

    def one_of(self, *options):
        return options[self._random.integers(len(options))]

    def integers(self, low, high, count=None):
        """Both ends are included."""
        return np.asarray(self._random.integers(low, high + 1, count)).tolist()

    def axes(self, rank, count):
        """Different ones, in any order, of which some count from the end."""
        return [int(a) - self.one_of(0, rank) for a in self._random.permutation(rank)[:count]]

    def declared(self, shape, first_free=0):
        """The shape, with names in place of some lengths."""
        return [n if a < first_free else self.one_of(n, f"n{a}") for a, n in enumerate(shape)]


def agree(model, *runs, precision="fp32"):
    """One session must give ONNX Runtime's outputs for each of the feeds."""
    session = npu.InferenceSession(npu.compile(model, precision=precision))
    for feeds in runs:
        assert_close(session.run(None, feeds), oracle(model, feeds), precision)
