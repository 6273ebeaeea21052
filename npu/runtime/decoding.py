"""Runs a decoder's steps on a KV cache in one NPC cluster's DDR."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npu.compiler.decoding import step
from npu.compiler.decoding.step import Decoder
from npu.errors import ModelError
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array, DType
from npu.runtime.device.tensor import DeviceTensor
from npu.runtime.execution.model import LoadedModel
from npu.runtime.load import RunnableModel


class Chunk(NamedTuple):
    """New tokens of one sequence, after the `start` tokens that its `blocks` hold already.

    The last `logit_count` of them get logits. `blocks` must have room for them all.
    """

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    logit_count: int


def allocate_cache(cluster: HeldCluster, decoder: Decoder, blocks: int) -> DeviceTensor:
    """All of it is charged to the cluster's DDR. The host gives a block memory at its first use."""
    purpose = f"a KV cache of {blocks * step.BLOCK_TOKENS} tokens"
    cache = DeviceTensor(cluster, DType.FP32, (blocks, decoder.block_elements), purpose=purpose)
    cache.clear()  # Onto the card's own aligned pages.
    return cache


def step_feeds(chunks: Sequence[Chunk]) -> dict[str, Array]:
    """A step's inputs, apart from the cache. The chunks must be of one length."""
    length = len(chunks[0].tokens)
    used = [-(-(each.start + length) // step.BLOCK_TOKENS) for each in chunks]
    table = np.zeros((len(chunks), max(used)), np.int32)
    rows: list[int] = []
    for number, (chunk, count) in enumerate(zip(chunks, used, strict=True)):
        table[number, :count] = chunk.blocks[:count]
        rows += range((number + 1) * length - chunk.logit_count, (number + 1) * length)
    return {
        step.TOKENS: np.array([each.tokens for each in chunks], np.int32),
        step.STARTS: np.array([each.start for each in chunks], np.int32),
        step.BLOCK_TABLE: table,
        step.LOGIT_ROWS: np.array(rows, np.int32),
    }


def run_step(model: RunnableModel, cache: DeviceTensor, chunks: Sequence[Chunk]) -> Array:
    """The logits that the chunks ask for, in order. A failure spoils no earlier token."""
    if not isinstance(model, LoadedModel):
        raise ModelError("a language model cannot be split; leave out `clusters`")
    outputs = model.run_in_place(step_feeds(chunks), step.KV_CACHE, cache)
    return outputs[step.LOGITS]
