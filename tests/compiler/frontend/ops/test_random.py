import numpy as np
import pytest
from scipy import stats

import npu
from tests.support.onnx_models import ModelBuilder, normal


@pytest.mark.parametrize("executor", ["jit", "reference"])
def test_seeded_tensors_have_their_distributions_and_repeat(executor):
    m = ModelBuilder()
    uniform = m.RandomUniformLike(m.input("x", ["n", 50]), low=2.0, high=5.0, seed=1.0)
    gaussian = m.RandomNormal(shape=[5000], mean=3.0, scale=2.0, seed=2.0)
    session = npu.InferenceSession(m.build(uniform, gaussian), executor=executor)
    flat, bell = (each.ravel() for each in session.run(None, {"x": normal(100, 50)}))
    assert stats.kstest(flat, stats.uniform(2, 3).cdf).pvalue > 0.01
    assert stats.kstest(bell, stats.norm(3, 2).cdf).pvalue > 0.01
    assert abs(np.corrcoef(flat[1:], flat[:-1])[0, 1]) < 0.05
    np.testing.assert_array_equal(session.run(None, {"x": normal(100, 50)})[0].ravel(), flat)


def test_without_a_seed_every_node_trip_and_run_differs():
    m = ModelBuilder()
    outside = m.RandomUniform(shape=[8])

    def body(g, trip, going):
        return [going, g.RandomUniform(shape=[8]), outside]

    graph = m.subgraph(body, ([], np.int64), ([], bool))
    stacks = m.Loop(2, np.array(True), body=graph, outputs=2)
    session = npu.InferenceSession(m.build(*stacks, m.RandomUniform(shape=[1, 8])))
    rows = np.concatenate(session.run(None, {}) + session.run(None, {}))
    assert len(np.unique(rows, axis=0)) == len(rows) - 2  # Both trips see one `outside`.
