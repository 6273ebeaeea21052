"""The sections of a .stcm file that make it a language model: `decoder`, and one for each file."""

from collections.abc import Mapping
from typing import Annotated

import msgspec

from npu.compiler.decoding import step
from npu.compiler.decoding.step import Decoder
from npu.compiler.ir.graph import Graph
from npu.isa import dims
from npu.isa.dtypes import Array, DType
from npu.isa.storage import stcm

_DECODER, _FILE_PREFIX = "decoder", "file:"
_Size = Annotated[int, msgspec.Meta(ge=1, lt=1 << 31)]  # Positions and tokens are INT32.


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    """The graph's addresses depend on `block_tokens`, so another release's must be the same."""

    context_length: _Size
    vocabulary: _Size
    block_elements: _Size
    block_tokens: int


def sections_of(decoder: Decoder | None, files: Mapping[str, bytes]) -> dict[str, bytes]:
    sections = {_FILE_PREFIX + name: data for name, data in files.items()}
    if decoder:
        sizes = (decoder.context_length, decoder.vocabulary, decoder.block_elements)
        sections[_DECODER] = msgspec.json.encode(_Stored(*sizes, step.BLOCK_TOKENS))
    return sections


def files_in(sections: Mapping[str, Array]) -> dict[str, bytes]:
    names = [name for name in sections if name.startswith(_FILE_PREFIX)]
    return {name.removeprefix(_FILE_PREFIX): sections[name].tobytes() for name in names}


def decoder_in(sections: Mapping[str, Array], graph: Graph) -> Decoder | None:
    if _DECODER not in sections:
        return None
    try:
        stored = msgspec.json.decode(sections[_DECODER].tobytes(), type=_Stored)
    except stcm.SIGNS_OF_DAMAGE:
        raise stcm.damaged("its decoder is malformed") from None
    decoder = Decoder(stored.context_length, stored.vocabulary, stored.block_elements)
    has_more = any(name in sections for name in ("edge", "axes", "general.graph"))
    if has_more or stored.block_tokens != step.BLOCK_TOKENS or not _is_step(graph, decoder):
        raise stcm.damaged("its graph is not the step that its decoder describes")
    return decoder


def _is_step(graph: Graph, decoder: Decoder) -> bool:
    sequences, tokens, blocks, rows, cache_blocks = map(
        dims.symbol, ("sequences", "tokens", "blocks", "rows", "cache_blocks")
    )
    cache = (DType.FP32, (cache_blocks, decoder.block_elements))
    inputs = {
        step.TOKENS: (DType.INT32, (sequences, tokens)),
        step.STARTS: (DType.INT32, (sequences,)),
        step.BLOCK_TABLE: (DType.INT32, (sequences, blocks)),
        step.LOGIT_ROWS: (DType.INT32, (rows,)),
        step.KV_CACHE: cache,
    }
    outputs = {step.LOGITS: (DType.FP32, (rows, decoder.vocabulary)), step.KV_CACHE: cache}
    return graph.is_straight_line and [inputs, outputs] == [
        {name: (node.dtype, node.shape) for name, node in ends.items()}
        for ends in (graph.named_inputs, graph.outputs)
    ]
