"""A served encoder's packed graph: what it takes of the card, and when it is compiled."""

import pytest

from npu.hardware.spec import STCP920
from npu.tasks.text.encoder import RowOptions
from tests.support.encoders import POSITIONS, random_texts, tiny_encoder
from tests.support.serving.encoders import write_embedder
from tests.support.serving.rig import running_server
from tests.support.small_ddr import reserved_bytes

pytestmark = pytest.mark.anyio


async def test_it_shares_the_weights_and_compiles_nothing_once_ready(use_card, tmp_path):
    node, model = use_card(STCP920), tiny_encoder(positions=20 * POSITIONS).SerializeToString()
    write_embedder(tmp_path / "embedder" / "1", {"model.onnx": model})
    async with running_server(tmp_path) as rig:
        (served,) = rig.local.served("embedder")
        assert len(model) * 0.9 < reserved_bytes(node)[0] < len(model) * 1.5
        compiled, lengths = served.compilations.programs, (1, 2, 9, 9, 30)
        await served.task.rows(random_texts(lengths), RowOptions(dimensions=5))
        await served.task.rows(random_texts([7]), RowOptions())
        assert served.compilations.programs == compiled
        assert rig.batches("embedder") == {len(lengths): 1, 1: 1}
        assert rig.metric("stc_serving_encoded_tokens_total", "embedder") == sum(lengths) + 7
