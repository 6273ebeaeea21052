"""The backends `tokeniser` and `pooling`."""

import numpy as np
import pytest

from npu.errors import InputError, ModelError
from serving.core.options import POOLINGS
from tests.support.onnx_models import normal
from tests.support.serving import encoders
from tests.support.serving.configs import parameters_text
from tests.support.serving.rig import running_server

pytestmark = pytest.mark.anyio

TEXT = 'input { name: "text" data_type: TYPE_STRING dims: 1 }'
POOLING = """
    backend: "pooling" max_batch_size: 4
    input { name: "states" data_type: TYPE_FP32 dims: [-1, 5] }
    input { name: "mask" data_type: TYPE_INT64 dims: -1 }
    output { name: "vector" data_type: TYPE_FP32 dims: 5 }
"""


def put(root, config, **parameters):
    encoders.write_embedder(root / "m/1", {"model.onnx": None})
    (root / "m/config.pbtxt").write_text(config + parameters_text(**parameters))


def tokeniser(inputs=TEXT, length=-1, names=encoders.INPUTS):
    outputs = (f'output {{ name: "{x}" data_type: TYPE_INT32 dims: {length} }}' for x in names)
    return f'backend: "tokeniser" max_batch_size: 4 {inputs} {" ".join(outputs)}'


def column(*texts):
    return np.array([[each] for each in texts], object)


async def test_texts_are_padded_to_the_longest(tmp_path):
    put(tmp_path, tokeniser())
    async with running_server(tmp_path) as rig:
        found = await rig.infer("m", {"text": column(b"ab", b"")})
        assert found["input_ids"].tolist() == [encoders.tokens_of("ab").ids, [1, 2, 3, 3]]
        assert found["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 0, 0]]
        assert found["input_ids"].dtype == np.int32
        refused = {b"\xff": "UTF-8", b"a" * 23: "limit of 24 tokens", b"a" * 2**22: "bytes, got"}
        for text, message in refused.items():
            with pytest.raises(InputError, match=message):
                await rig.infer("m", {"text": column(text)})


async def test_pairs_are_cut_and_padded_to_a_fixed_length(tmp_path):
    put(tmp_path, tokeniser(TEXT + TEXT.replace('"text"', '"other"'), 8), truncate="true")
    async with running_server(tmp_path) as rig:
        found = await rig.infer("m", {"text": column(b"a", b"b"), "other": column(b"c" * 30, b"d")})
    assert found["input_ids"][0].tolist() == encoders.tokens_of(("a", "c" * 30), 8).ids
    assert found["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1, 1, 1], [0, 0, 0, 1, 1, 0, 0, 0]]


@pytest.mark.parametrize("pooling", POOLINGS)
async def test_pooling_skips_padding_on_either_side(tmp_path, pooling):
    put(tmp_path, POOLING, pooling=pooling, normalise=str(pooling == "max").lower())
    states, mask = normal(3, 4, 5), np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 1, 1]])
    states[mask == 0] = np.nan
    pool = {
        "cls": lambda x: x[0],
        "lasttoken": lambda x: x[-1],
        "max": lambda x: encoders.normalised(x.max(axis=0)),
        "mean": lambda x: x.mean(axis=0),
        "mean_sqrt_len_tokens": lambda x: x.sum(axis=0) / np.sqrt(len(x)),
        "weightedmean": lambda x: np.average(x, 0, np.arange(len(x)) + 1),
    }[pooling]
    async with running_server(tmp_path) as rig:
        found = (await rig.infer("m", {"states": states, "mask": mask}))["vector"]
        with pytest.raises(InputError, match="an element for each"):
            await rig.infer("m", {"states": states, "mask": mask[:, :2]})
    expected = [pool(row[kept == 1]) for row, kept in zip(states, mask, strict=True)]
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (tokeniser(names=["offsets"]), 'output "offsets": expected some of input_ids'),
        (tokeniser(TEXT.replace("STRING", "FP32")), "expected one input of TYPE_STRING"),
        (POOLING.replace("INT64", "STRING"), "an attention mask of"),
    ],
    ids=["output", "text", "mask"],
)
async def test_tensors_that_it_cannot_take_or_give_are_refused(tmp_path, config, message):
    put(tmp_path, config)
    with pytest.raises(ModelError, match=message):
        async with running_server(tmp_path):
            pass
