"""Converts tensors at a model's edge: strings to their indices, and narrow types to their bits."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from npu.compiler.ir.edge import Edge
from npu.compiler.ir.element_types import EmulatedType, as_text
from npu.errors import ModelError, quoted
from npu.isa.dtypes import Array


class Encoded(NamedTuple):
    """A run's inputs as the graph takes them. `unknown[n]` has the index `-1 - n`."""

    feeds: dict[str, Array]
    unknown: list[str]


class EdgeCodec:
    """A string that the model lacks gets a negative index, which holds for that run alone.

    So it equals only itself, and an output can still give it back.
    """

    def __init__(self, edge: Edge) -> None:
        self._types = edge.types
        self._indices = {text: index for index, text in enumerate(edge.vocabulary)}
        self._vocabulary = np.array(edge.vocabulary, object)

    def encode(self, feeds: Mapping[str, Array]) -> Encoded:
        """The feeds have the types that callers see. Only strings are copied."""
        encoded, known = dict(feeds), self._indices
        unknown: dict[str, int] = {}
        for name, tensor in feeds.items():
            if (kind := self._types.get(name)) is EmulatedType.STRING:
                indices = (
                    known[text] if text in known else unknown.setdefault(text, -1 - len(unknown))
                    for text in map(as_text, tensor.flat)
                )
                encoded[name] = np.fromiter(indices, np.int64, tensor.size).reshape(tensor.shape)
            elif kind:
                encoded[name] = tensor.view(kind.stored.numpy)
        return Encoded(encoded, list(unknown))

    def decode(self, outputs: Mapping[str, Array], unknown: list[str]) -> dict[str, Array]:
        decoded = dict(outputs)
        for name, tensor in outputs.items():
            if (kind := self._types.get(name)) is EmulatedType.STRING:
                decoded[name] = self._strings(name, tensor, unknown)
            elif kind:
                decoded[name] = tensor.view(kind.numpy)
        return decoded

    def _strings(self, name: str, indices: Array, unknown: list[str]) -> Array:
        known = self._vocabulary
        if indices.size and not -len(unknown) <= indices.min() <= indices.max() < len(known):
            raise ModelError(
                f"output {quoted(name)} should be strings, but the model gave it numbers; "
                "give its branches and loops results of one type"
            )
        table = np.concatenate([known, np.array(unknown[::-1], object)]) if unknown else known
        return table[indices.ravel()].reshape(indices.shape)
