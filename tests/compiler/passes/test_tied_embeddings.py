"""A tied embedding is stored once, and its rows are looked up in the output matrix's panels."""

import numpy as np
import pytest

from npu.compiler.compiled import CompiledModel
from npu.compiler.frontend.checkpoints.weights import constant
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.constants import lazy
from npu.compiler.ir.graph import Graph
from npu.compiler.ir.primitives import Contract, Gather, Input
from npu.compiler.ir.tied import tied_table
from npu.compiler.passes.pack_weights import pack_panels, pool_constants
from npu.compiler.passes.quantisation.blocks import quantised
from npu.errors import InputError
from npu.isa.dtypes import DType
from npu.isa.encodings import CodeType
from npu.runtime.load import load_model
from tests.support.checkpoints import DTYPES, compile_folder, write_checkpoint

DEPTH, COLUMNS = 75, 101  # Neither is whole blocks or panels.
CODES = {"INT8": CodeType.INT8, "UINT4": CodeType.UINT4}


@pytest.mark.parametrize("kind", [*DTYPES, *CODES])
def test_each_row_is_exact_and_padding_is_out_of_range(kind):
    values = np.random.default_rng(0).standard_normal((DEPTH, COLUMNS), np.float32)
    values = quantised(values, CODES[kind]) if kind in CODES else values.astype(DTYPES[kind])
    b, matrix = Builder("tied"), constant(values, "tied")
    ids = b.emit(Input("ids", DType.INT32, (COLUMNS,)))
    rows = b.emit(Gather(from_end=False), tied_table(matrix), ids)
    graph = Graph((ids,), {"rows": rows, "logits": b.emit(Contract(), rows, matrix)})
    model = load_model(CompiledModel(*pool_constants(pack_panels(graph)), "fp32"), threads=1)

    order = np.random.default_rng(1).permutation(COLUMNS).astype(np.int32)
    expected = lazy.whole(values).astype(np.float32).T[order]
    np.testing.assert_array_equal(model.run({"ids": order})["rows"], expected)
    for bad in (-1, COLUMNS):
        with pytest.raises(InputError, match=f"index {bad} "):
            model.run({"ids": np.full_like(order, bad)})


def with_the_pair(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}


def with_the_head_alone(tensors):
    return {name.replace("model.embed_tokens", "lm_head"): x for name, x in tensors.items()}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("edit", [None, with_the_pair, with_the_head_alone])
def test_the_weights_are_the_size_of_one_copy(dtype, edit, tmp_path):
    settings = {"vocab_size": 2048, "tie_word_embeddings": True, "dtype": dtype}
    file_bytes = (write_checkpoint(tmp_path, **settings) / "model.safetensors").stat().st_size
    compiled = compile_folder(write_checkpoint(tmp_path, edit=edit, **settings))
    assert len(compiled.weights) < 1.1 * file_bytes
