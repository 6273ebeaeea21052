import numpy as np
import pytest

import npu
from tests.support.onnx_models import ModelBuilder, assert_close, oracle


@pytest.mark.parametrize("centred", [0, 1])
def test_crowded_boxes_in_pixels_are_picked_as_onnx_runtime_picks_them(centred):
    m = ModelBuilder()
    boxes, scores = m.input("boxes", ["n", "k", 4]), m.input("scores", ["n", "classes", "k"])
    limits = m.input("most", [1], np.int64), [0.4], m.input("least", [1])
    model = m.build(m.NonMaxSuppression(boxes, scores, *limits, center_point_box=centred))
    session, random = npu.InferenceSession(model), np.random.default_rng(centred)
    for images, classes, count, most, least in [
        (2, 3, 400, 2**62, 0.3),
        (1, 1, 3000, 20, 0.0),
        (1, 2, 5, 0, 0.0),
        (1, 2, 5, 3, 2.0),
        (1, 2, 0, 3, 0.0),
    ]:
        corners, sizes = random.uniform(0, 1000, (2, images, count, 2)) * [[[[1]]], [[[0.6]]]]
        feeds = {
            "boxes": np.float32(np.concatenate([corners, sizes + corners * (not centred)], -1)),
            "scores": random.random((images, classes, count), np.float32),
            "most": np.array([most]),
            "least": np.float32([least]),
        }
        assert_close(session.run(None, feeds), oracle(model, feeds))
