"""Each model option is declared once, and means the same wherever it is set."""

import re

import pytest

from npu.errors import ModelError
from npu.sources.policy import UNRESTRICTED
from serving.core.options import PER_MODEL_OPTIONS, ModelOptions
from serving.k8s.npu_model import NpuModel, to_camel
from serving.repository.folder import Repository
from tests.support.paths import REPOSITORY
from tests.support.serving import models
from tests.support.serving.configs import parameters_text
from tests.support.serving.rig import put_model

CRD = REPOSITORY / "helm/stream-npu/templates/crd-npumodels.yaml"


def of_npumodel(**spec):
    model = NpuModel("m", "uid", 1, {"source": "builtin://digits", **spec}, {}, unplaced=False)
    return model.model_spec(UNRESTRICTED).config.options


def test_a_configuration_and_an_npumodel_give_the_same_options(tmp_path):
    texts = {"precision": "fp16", "keep_fp32": "nodes.txt", "strict_fp16": "true", "clusters": "2"}
    texts |= {"weights": "int4", "kv_cache_tokens": "64"}
    texts |= {"task": "embedding", "pooling": "cls", "normalise": "false", "max_length": "9"}
    assert texts.keys() == set(PER_MODEL_OPTIONS)
    put_model(tmp_path, "m", models.times(2), config=parameters_text(**texts))
    (tmp_path / "m/nodes.txt").write_text("a")
    expected = ModelOptions(
        "fp16",
        ("a",),
        strict_fp16=True,
        clusters=2,
        weights="int4",
        kv_cache_tokens=64,
        task="embedding",
        pooling="cls",
        normalise=False,
        max_length=9,
    )
    assert Repository(tmp_path).read("m").config.options == expected
    spec = {"precision": "fp16", "keepFp32": ["a"], "strictFp16": True, "clusters": 2}
    spec |= {"task": "embedding", "pooling": "cls", "normalise": False, "maxLength": 9}
    assert of_npumodel(**spec, weights="int4", kvCacheTokens=64) == expected
    assert expected.for_compiler().weights == "int4"


@pytest.mark.parametrize("option", PER_MODEL_OPTIONS)
def test_the_custom_resource_has_each_option(option):
    assert re.search(rf"^ +{to_camel(option)}:$", CRD.read_text(), re.MULTILINE)


def test_an_npumodels_mistake_is_named_as_it_was_written():
    with pytest.raises(ModelError, match=r'strictFp16: expected true or false, got "maybe"'):
        of_npumodel(strictFp16="maybe")


def test_only_an_option_that_is_not_set_takes_the_daemons_value():
    daemon = ModelOptions("fp16", strict_fp16=True, level=1)
    own = ModelOptions(strict_fp16=False).with_defaults(daemon)
    assert own == ModelOptions("fp16", strict_fp16=False, level=1)
