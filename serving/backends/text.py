"""The backends `tokeniser` and `pooling`: what comes before and after a text encoder."""

from collections.abc import Sequence

import numpy as np

from npu.errors import InputError, ModelError, quoted
from npu.hardware.access.holder import HeldCluster
from npu.hardware.spec import MIB
from npu.isa.dtypes import Array, DType
from npu.runtime.loading.task_files import TOKENISER
from npu.tasks.text.masked_pooling import masked_pooling_model
from npu.tasks.text.settings import TOKENISER_SETTINGS, Choices, read_tokeniser_settings
from npu.tokenising.batches import BatchTokeniser, Text, Tokens
from serving.backends.backend import FLOATS, Backend, BackendKind, BackendSource
from serving.core.tensors import BYTES, Tensors
from serving.engines.engine import Engine
from serving.engines.unbatched.calls import CallEngine
from serving.tasks.task import TaskHost
from serving.tasks.tokenising import LengthLimit, Tokenising, check_count, check_total

MAX_TEXT_BYTES = 2 * MIB

_TOKEN_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids")
_INTEGERS = {"INT32": DType.INT32, "INT64": DType.INT64}


class _Tokeniser(Backend):
    """Two inputs make pairs. Rows are padded on the right, to a fixed length or the longest."""

    name = "tokeniser"

    def __init__(self, source: BackendSource) -> None:
        self._inputs, self._outputs = list(source.interface.inputs), source.interface.outputs
        if len(self._inputs) > 2 or any(
            x.datatype != BYTES for x in source.interface.inputs.values()
        ):
            raise ModelError("expected one input of TYPE_STRING, or two for pairs of texts")
        shape = next(iter(self._outputs.values())).model_shape
        for each in self._outputs.values():
            is_known = each.name.lower() in _TOKEN_OUTPUTS and each.datatype in _INTEGERS
            if not is_known or each.model_shape != shape or len(shape) not in (1, 2):
                raise ModelError(
                    f"output {quoted(each.name)}: expected some of {', '.join(_TOKEN_OUTPUTS)}, "
                    "of TYPE_INT32 or TYPE_INT64, all with the same dims [length]"
                )
        self._is_one_row, self._length = len(shape) == 1, shape[-1]
        if (truncate := source.parameters.get("truncate", "false")) not in ("true", "false"):
            raise ModelError(
                f'parameter "truncate": expected true or false, got {quoted(truncate)}'
            )
        text = read_tokeniser_settings(source.files, Choices(max_length=source.options.max_length))
        most = min(text.max_length, self._length) if self._length > 0 else text.max_length
        tokeniser = BatchTokeniser(source.files, text.lower_case, source.target.budget)
        self._tokenising = Tokenising(tokeniser)
        source.resources.callback(self._tokenising.close)
        cut = tokeniser.truncation_side if truncate == "true" else None
        self._limit = LengthLimit(most, cut, 'shorten it, or set the parameter "truncate"')
        self.settings = {"max_length": most}

    def start(self, host: TaskHost) -> Sequence[Engine]:
        self._count_inputs = host.count_inputs
        return []

    async def run(self, inputs: Tensors) -> tuple[Tensors, HeldCluster | None]:
        first, *second = (_texts(name, inputs[name]) for name in self._inputs)
        if second and len(second[0]) != len(first):
            raise InputError(
                f"expected as many texts in each input, got {len(first)} and {len(second[0])}"
            )
        if self._is_one_row and len(first) > 1:
            raise InputError(f"expected one text, as the outputs have one row, got {len(first)}")
        texts: Sequence[Text] = list(zip(first, second[0], strict=True)) if second else first
        tokens = await self._tokenising.tokenise(texts, self._limit)
        length = max(self._length, *(len(each.ids) for each in tokens))
        check_total(len(tokens) * length)
        self._count_inputs(len(tokens))
        return {name: self._padded(name, tokens, length) for name in self._outputs}, None

    def _padded(self, name: str, tokens: Sequence[Tokens], length: int) -> Array:
        kind, dtype = name.lower(), self._outputs[name].datatype.lower()
        padding = self._tokenising.tokeniser.padding_id if kind == "input_ids" else 0
        rows = np.full((len(tokens), length), padding, dtype)
        for row, (ids, type_ids) in zip(rows, tokens, strict=True):
            row[: len(ids)] = {"input_ids": ids, "token_type_ids": type_ids}.get(kind, 1)
        return rows[0] if self._is_one_row else rows


def _texts(name: str, tensor: Array) -> list[str]:
    check_count(tensor.size)
    if (size_bytes := sum(map(len, tensor.flat))) > MAX_TEXT_BYTES:
        raise InputError(f"input {quoted(name)}: at most {MAX_TEXT_BYTES} bytes, got {size_bytes}")
    try:
        return [each.decode() if isinstance(each, bytes) else each for each in tensor.flat]
    except UnicodeDecodeError:
        raise InputError(f"input {quoted(name)}: expected text in UTF-8") from None


class _Pooling(Backend):
    name = "pooling"

    def __init__(self, source: BackendSource) -> None:
        inputs = sorted(source.interface.inputs.values(), key=lambda each: len(each.model_shape))
        tensors = [*inputs, *source.interface.outputs.values()]
        allowed = [(_INTEGERS, 2), (FLOATS, 3), (["FP32"], 2)]
        if (
            len(inputs) != 2
            or len(tensors) != 3
            or any(
                each.datatype not in types or len(each.model_shape) != rank
                for each, (types, rank) in zip(tensors, allowed, strict=True)
            )
        ):
            raise ModelError(
                "expected an input of floats [batch, length, width], an attention mask of "
                "TYPE_INT32 or TYPE_INT64 [batch, length], and one output of TYPE_FP32 "
                "[batch, width]"
            )
        self._mask, self._states, self._output = (each.name for each in tensors)
        pooling, normalise = source.options.pooling or "mean", bool(source.options.normalise)
        self.settings = {"pooling": pooling, "normalise": normalise}
        types = FLOATS[inputs[1].datatype], _INTEGERS[inputs[0].datatype]
        self._model = source.load_graph(masked_pooling_model, *types, pooling, normalise)

    def start(self, host: TaskHost) -> Sequence[Engine]:
        self._engine = CallEngine(host.limits, host.scheduler.wake)
        self._count_inputs = host.count_inputs
        return [self._engine]

    async def run(self, inputs: Tensors) -> tuple[Tensors, HeldCluster | None]:
        states, mask = inputs[self._states], inputs[self._mask]
        if mask.shape != states.shape[:2] or not states.size:
            raise InputError(
                f"input {quoted(self._mask)}: expected an element for each of some tokens, got "
                f"{list(mask.shape)} for states of {list(states.shape)}"
            )

        def pool(npc_cluster: HeldCluster | None) -> tuple[Tensors, HeldCluster | None]:
            rows = self._model.run({"states": states, "mask": mask}, cluster=npc_cluster)["rows"]
            return {self._output: rows}, npc_cluster

        result = await self._engine.call(pool, states.nbytes + mask.nbytes)
        self._count_inputs(len(states))
        return result


TEXT_BACKENDS = (
    BackendKind(_Tokeniser.name, _Tokeniser, ("truncate",), (TOKENISER, *TOKENISER_SETTINGS)),
    BackendKind(_Pooling.name, _Pooling),
)
