"""Runs an encoder on texts of any lengths, with no padding, and gives one row for each."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.compiler.passes.pack_tokens import in_group
from npu.errors import InputError, ModelError, quoted
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array, DType
from npu.runtime.load import RunnableModel
from npu.runtime.programs.cache import REJECTIONS
from npu.tasks.text.head import ACTIVATIONS, EncoderSettings, head_model, row_width
from npu.tasks.text.packing import GROUPS, Feeds, packed_feeds, plan_packing

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")

# Loads and warms a model. The number is how many bytes of its weights are loaded already.
Place = Callable[[CompiledModel, int], RunnableModel]


@dataclass(frozen=True)
class RowOptions:
    """What a request can choose."""

    dimensions: int | None = None  # The row is cut to this length before its activation.
    activation: str | None = None  # One of ACTIVATIONS, in place of the settings'.
    prompt_tokens: int = 0  # So many first tokens are not pooled, as `include_prompt: false` asks.


class Text(NamedTuple):
    ids: Sequence[int]
    type_ids: Sequence[int] | None = None  # Zeros, if the model takes them.
    options: RowOptions = RowOptions()


class TextEncoder:
    """Thread-safe. `model` is `compiled` on the card. What `place` loads is the caller's to close.

    Texts of one length form a group, which is a batch with no padding. So a text's row is what it
    would get alone, even from a model that ignores its mask. Up to `max_groups` groups share a run,
    and with it every product with the weights.
    """

    def __init__(
        self, compiled: CompiledModel, model: RunnableModel, settings: EncoderSettings, place: Place
    ) -> None:
        _check_interface(compiled, settings.output)
        self.model, self._settings = model, settings
        output = compiled.graph.outputs[settings.output].type
        self._head = place(head_model(output, settings), 0)
        self.width = row_width(output, settings)
        plan = plan_packing(compiled, settings.output, may_pack=model.clusters_per_run == 1)
        self.shares_groups = plan.shares_groups
        self._packed = place(plan.packed, len(compiled.weights)) if plan.packed else None
        self.max_groups = GROUPS if self._packed else 1
        if self._packed:
            self._packed.guard = model.guard

    def prepare(self, max_length: int) -> None:
        """Compile what the longest text needs, without running one. A rejection is left to it."""
        with suppress(*REJECTIONS):
            self.model.prepare({info.name: (1, max_length) for info in self.model.inputs})
            between = (max_length,) if self._settings.pooling else ()
            states = (1, *between, cast(int, self._head.inputs[0].shape[-1]))
            self._head.prepare({"states": states, "skipped": (1, 1, 1), "dimensions": (1,)})

    def check(self, options: RowOptions) -> int:
        """The length of a row with these options."""
        if options.activation not in (None, *ACTIVATIONS):
            raise InputError(f"the activation must be one of {', '.join(ACTIVATIONS)}")
        if options.dimensions is not None and not 1 <= options.dimensions <= self.width:
            raise InputError(f'"dimensions": expected 1 to {self.width}, got {options.dimensions}')
        return options.dimensions or self.width

    def encode(
        self, texts: Sequence[Text], cluster: HeldCluster | None = None, retry_in_fp32: bool = True
    ) -> list[Array]:
        """Each text's row, in FP32. The other arguments are those of `LoadedModel.run`."""
        by_length: dict[int, list[int]] = {}
        for number, text in enumerate(texts):
            by_length.setdefault(len(text.ids) if self.shares_groups else number, []).append(number)
        groups = [[texts[number] for number in numbers] for numbers in by_length.values()]
        feeds = list(map(self._feeds, groups))
        states: list[Array] = []
        for start in range(0, len(feeds), self.max_groups):
            states += self._states(feeds[start : start + self.max_groups], cluster, retry_in_fp32)
        rows: dict[int, Array] = {}
        for numbers, group, own in zip(by_length.values(), groups, states, strict=True):
            rows.update(zip(numbers, self._rows(group, own, cluster), strict=True))
        return [rows[number] for number in range(len(texts))]

    def _states(
        self, groups: Sequence[Feeds], cluster: HeldCluster | None, retry_in_fp32: bool
    ) -> list[Array]:
        """The model's output for each group. They run apart if a program would need compiling."""
        name = self._settings.output
        if self._packed and len(groups) > 1:
            feeds = packed_feeds(groups)
            if self._packed.is_prepared({k: x.shape for k, x in feeds.items()}):
                names = [in_group(name, number) for number in range(len(groups))]
                return list(self._packed.run(feeds, names, cluster, retry_in_fp32).values())
        return [self.model.run(each, [name], cluster, retry_in_fp32)[name] for each in groups]

    def _feeds(self, group: Sequence[Text]) -> Feeds:
        shape, first = (len(group), len(group[0].ids)), self._settings.first_position
        if not shape[1]:
            raise InputError("a text has no tokens")
        feeds = {}
        for info in self.model.inputs:
            feeds[info.name] = tensor = np.zeros(shape, info.dtype)
            if info.name == "attention_mask":
                tensor.fill(1)
            elif info.name == "position_ids":
                tensor[:] = np.arange(first, first + shape[1])
            else:
                for row, text in zip(tensor, group, strict=True):
                    _fill(row, text.ids if info.name == "input_ids" else text.type_ids, info.name)
        return feeds

    def _rows(
        self, group: Sequence[Text], states: Array, cluster: HeldCluster | None
    ) -> list[Array]:
        if len(states) != len(group):
            name = quoted(self._settings.output)
            raise ModelError(f"output {name} has {len(states)} rows for {len(group)} texts")
        options = [text.options for text in group]
        skipped = np.array([each.prompt_tokens for each in options], np.int64).reshape(-1, 1, 1)
        widths = list(map(self.check, options))
        results = {
            width: self._head.run(
                {"states": states, "skipped": skipped, "dimensions": np.zeros(width, bool)},
                cluster=cluster,
            )
            for width in set(widths)
        }
        return [
            results[width][each.activation or self._settings.activation][number]
            for number, (width, each) in enumerate(zip(widths, options, strict=True))
        ]


def _fill(row: Array, ids: Sequence[int] | None, name: str) -> None:
    if ids is None:
        return
    if len(ids) != len(row):
        raise InputError(f"a text has {len(row)} tokens but {len(ids)} {name}")
    # A lookup would count a negative index from the end of its table.
    if min(ids) < 0 or max(ids) > np.iinfo(row.dtype).max:
        raise InputError(f"{name}: {min(ids) if min(ids) < 0 else max(ids)} is out of range")
    row[:] = ids


def _check_interface(compiled: CompiledModel, output: str) -> None:
    inputs = compiled.graph.named_inputs
    if "input_ids" not in inputs:
        raise ModelError('it has no input "input_ids"')
    if output not in compiled.graph.outputs:
        raise ModelError(f"it has no output {quoted(output)}")
    if emulated := compiled.edge.types.get(output):
        raise ModelError(f"output {quoted(output)} is {emulated.name}; export it as FP32")
    for name, node in inputs.items():
        where = f"input {quoted(name)}"
        if name not in _INPUTS:
            raise ModelError(f"{where} cannot be made from text; only {', '.join(_INPUTS)} can")
        is_integer = node.dtype in (DType.INT32, DType.INT64)
        if node.rank != 2 or name in compiled.edge.types or not (is_integer or "mask" in name):
            raise ModelError(f"{where} is {node.type}; expected INT32 or INT64 [batch, length]")
        batch, length = node.shape
        if isinstance(length, int) or (isinstance(batch, int) and batch != 1):
            fixed = f"length of {length}" if isinstance(length, int) else f"batch size of {batch}"
            raise ModelError(f"{where} has a fixed {fixed}; export the model with dynamic axes")
