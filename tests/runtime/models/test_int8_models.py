"""Published networks in INT8, beside ONNX Runtime."""

import numpy as np
import pytest
import skimage.data
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantType
from sklearn.datasets import load_sample_image

import npu
from tests.support import published
from tests.support.onnx_models import oracle
from tests.support.quantisers import int8_oracle, int8_share, quantise_statically

pytestmark = pytest.mark.model


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def test_the_published_quantised_minilm_gives_onnx_runtimes_embeddings():
    path = hf_hub_download(published.MINILM, "onnx/model_quantized.onnx")
    feeds, compiled = published.minilm_inputs(), npu.compile(path)
    answers = npu.InferenceSession(compiled).run(None, feeds), int8_oracle(path, feeds)
    found = cosines(*((x[0] * feeds["attention_mask"][..., None]).sum(1) for x in answers))
    print(f"cosines: mean {found.mean():.4f}, least {found.min():.4f}")
    assert found.mean() >= 0.985
    assert found.min() >= 0.97
    assert int8_share(compiled, feeds) > 0.95
    assert len(compiled.weights) < 24 << 20  # It has 22.6 million weights.


def test_calibrated_resnet50_is_as_near_to_fp32_as_onnx_runtime_gets(tmp_path, caplog):
    names = "astronaut", "camera", "coins", "hubble_deep_field", "immunohistochemistry", "retina"
    pictures = [getattr(skimage.data, name)() for name in (*names, "grass", "brick")]
    samples = published.prepared([np.dstack([x] * 3) if x.ndim == 2 else x for x in pictures])
    others = published.prepared([load_sample_image(f"{x}.jpg") for x in ("china", "flower")])
    feeds = {"pixel_values": np.concatenate([published.photographs(), others])}
    path = published.resnet50_path()

    compiled = npu.compile(path, "int8", calibration={"pixel_values": samples})
    runs = [{"pixel_values": x[None]} for x in samples]
    settings = {"per_channel": True, "activation_type": QuantType.QUInt8}
    peer = quantise_statically(path, tmp_path / "peer.onnx", runs, **settings)
    answers = npu.InferenceSession(compiled).run(None, feeds), int8_oracle(peer, feeds)
    exact, *logits = (x - x.mean(1, keepdims=True) for (x,) in (oracle(path, feeds), *answers))
    ours, theirs = (cosines(each, exact).mean() for each in logits)
    print(f"mean cosine with FP32: {ours:.4f}; ONNX Runtime's {theirs:.4f}")
    assert ours >= max(0.92, theirs - 0.02)
    session = npu.InferenceSession(compiled)
    for photograph in feeds["pixel_values"]:
        session.run(None, {"pixel_values": photograph[None]})
    assert "clipped" not in caplog.text
    assert int8_share(compiled, feeds) == 1
    assert len(compiled.weights) < 26 << 20  # It has 25.5 million weights.
