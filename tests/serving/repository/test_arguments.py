import pytest

from npu.errors import ModelError
from serving.digits import MODEL_PATH
from serving.repository.arguments import spec_of_argument
from serving.repository.spec import ModelSpec, Source


@pytest.mark.parametrize(
    ("text", "name", "source"),
    [
        ("models/net#2.onnx", "net#2", Source("models/net#2.onnx")),
        ("builtin://digits", "digits", Source(str(MODEL_PATH))),
        ("hf://acme/tiny", "tiny", Source("hf://acme/tiny")),
        (
            f"s3://models/net.stcm#sha256={'F' * 64}",
            "net",
            Source("s3://models/net.stcm", "f" * 64),
        ),
    ],
)
def test_an_argument_is_version_1_of_a_model_named_after_it(text, name, source):
    assert spec_of_argument(text) == ModelSpec(name, {1: source})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("builtin://letters", "the only built-in model is builtin://digits"),
        ("net.onnx#sha256=", "64 hexadecimal digits"),
        ("net.onnx#sha256=abc", "64 hexadecimal digits"),
    ],
)
def test_a_wrong_argument_is_explained(text, message):
    with pytest.raises(ModelError, match=message):
        spec_of_argument(text)
