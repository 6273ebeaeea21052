"""The tensors of a stateful model that the daemon feeds, and which callers do not see."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from npu.errors import InputError, ModelError, quoted
from npu.isa.dtypes import Array
from npu.isa.tile import Shape
from npu.runtime.programs.signature import Signature, TensorInfo
from serving.core.config import Control, ControlInput, ModelConfig
from serving.core.interface import ModelInterface, compatible
from serving.core.request import SequenceRequest
from serving.core.tensors import ALL_DTYPES, BYTES, DATATYPES, Tensors


class SequenceLayout:
    """Raises ModelError if the configuration does not describe the graph.

    Callers see `interface`. The batchers see `inner`, which has every input of the graph.
    """

    def __init__(
        self,
        signature: Signature,
        config: ModelConfig,
        rows_independent: bool,
        defaults: Tensors,
    ) -> None:
        assert config.sequences is not None
        self.settings = settings = config.sequences
        inputs = {info.name: info for info in signature.inputs}
        outputs = {info.name: info for info in signature.outputs}
        fed = {x.name: _find(inputs, x.name, "input") for x in settings.controls}
        fed |= {x.input_name: _find(inputs, x.input_name, "input") for x in settings.states}
        kept = {x.output_name: _find(outputs, x.output_name, "output") for x in settings.states}
        hidden = kept.keys() - {each.name for each in config.outputs}
        # A state's dims leave out the batch axis, so one is inferred only if they allow for it.
        infers_batch = rows_independent and all(
            len(fed[each.input_name].shape) > len(each.dims) for each in settings.states
        )
        self.interface = interface = ModelInterface(
            [info for info in signature.inputs if info.name not in fed],
            [info for info in signature.outputs if info.name not in hidden],
            config,
            infers_batch,
            defaults,
        )
        self._batch: Shape = (1,) if interface.max_batch_size else ()
        for state in settings.states:
            for info in (fed[state.input_name], kept[state.output_name]):
                self._check("state", info, state.datatype, (*self._batch, *state.dims))
        self._control_shapes = {x.name: (1,) * len(fed[x.name].shape) for x in settings.controls}
        for each in settings.controls:
            self._check("control", fed[each.name], each.datatype, self._control_shapes[each.name])
        # As in Triton, a max_batch_size promises that the rows of a batch are independent.
        is_declared = bool(interface.max_rows)
        self.inner = ModelInterface(
            signature.inputs,
            [outputs[name] for name in dict.fromkeys([*interface.outputs, *kept])],
            replace(config, inputs=(), outputs=(), max_batch_size=interface.max_batch_size),
            rows_independent or is_declared,
        )

    def _check(self, role: str, info: TensorInfo, datatype: str, shape: Shape) -> None:
        own = tuple(size if isinstance(size, int) else -1 for size in info.shape)
        if DATATYPES.get(info.dtype) != datatype or not compatible(own, shape):
            batch = ", batch axis included" if self._batch else ""
            raise ModelError(
                f"{role} {quoted(info.name)}: the model has {info}, "
                f"but its configuration says {datatype} {list(shape)}{batch}"
            )

    def check_request(self, inputs: Tensors, sequence: SequenceRequest) -> None:
        if self._batch and any(each.shape[:1] != (1,) for each in inputs.values()):
            raise InputError("expected a batch size of 1, as a request belongs to one sequence")
        for each in self.settings.controls:
            takes_text = each.datatype == BYTES
            if each.kind is Control.CORRID and takes_text != isinstance(sequence.id, str):
                kind = "text" if takes_text else "a number"
                raise InputError(
                    f"{sequence}: expected its id to be {kind}, for {quoted(each.name)}"
                )

    def controls(self, sequence: SequenceRequest) -> Tensors:
        return {
            each.name: _control_value(each, sequence).reshape(self._control_shapes[each.name])
            for each in self.settings.controls
        }

    def initial_state(self) -> Tensors:
        """By the names of the inputs. None of it may be written to."""
        state = {}
        for each in self.settings.states:
            dtype, shape = ALL_DTYPES[each.datatype], (*self._batch, *each.initial_dims)
            if each.initial_data is None:
                state[each.input_name] = np.broadcast_to(np.zeros((), dtype), shape)
            else:
                values = np.frombuffer(each.initial_data, np.uint8 if dtype == np.bool_ else dtype)
                state[each.input_name] = values.astype(dtype, copy=False).reshape(shape)
        return state

    def next_state(self, outputs: Tensors) -> Tensors:
        state = {}
        for each in self.settings.states:
            tensor = state[each.input_name] = outputs[each.output_name]
            if not compatible(tensor.shape, shape := (*self._batch, *each.dims)):
                raise InputError(
                    f"state {quoted(each.output_name)}: these inputs give the shape "
                    f"{list(tensor.shape)}, but the configuration says {list(shape)}"
                )
        return state

    def warmup_shapes(self, samples: Sequence[Mapping[str, Shape]]) -> list[Mapping[str, Shape]]:
        """The graph's shapes in a sequence's first request: these, and any static ones."""
        interface, skipped = self.interface, len(self._batch)
        declared = {name: each.shape for name, each in interface.inputs.items()}
        fed = self._control_shapes | {k: x.shape for k, x in self.initial_state().items()}
        known: list[Mapping[str, Shape]] = []
        for sample in (*samples, declared):
            own = {k: (*self._batch, *x[skipped:]) for k, x in sample.items() if k not in fed}
            if not any(-1 in shape for shape in own.values()):
                known.append(interface.model_shapes(own) | fed)
        return known


def _find(infos: Mapping[str, TensorInfo], name: str, role: str) -> TensorInfo:
    if name not in infos:
        known = ", ".join(map(quoted, infos))
        raise ModelError(
            f"sequence_batching: there is no {role} {quoted(name)}: the model has {known}"
        )
    return infos[name]


def _control_value(control: ControlInput, sequence: SequenceRequest) -> Array:
    dtype = ALL_DTYPES[control.datatype]
    if control.kind is not Control.CORRID:
        flags = {Control.START: sequence.start, Control.END: sequence.end, Control.READY: True}
        return np.array(control.false_true[flags[control.kind]], dtype)
    if isinstance(sequence.id, str):
        return np.array(sequence.id.encode(errors="surrogatepass"), dtype)
    return np.array(sequence.id, np.uint64).astype(dtype)  # Its low bits, as in Triton.
