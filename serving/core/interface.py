"""A model as its callers see it: its graph's tensors, reshaped and selected by its config."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from npu.errors import InputError, ModelError, quoted
from npu.isa.dtypes import Array
from npu.isa.tile import Shape
from npu.runtime.programs.signature import TensorInfo
from serving.core.config import Batching, ModelConfig, TensorConfig
from serving.core.request_limits import check_string_count
from serving.core.tensors import BYTES, DATATYPES, Tensors, as_bytes

# For a model with no configuration. A single request may be larger.
_INFERRED_MAX_BATCH = 8
# Classes are sorted and formatted on the event loop.
_MAX_CLASSES = 100_000


@dataclass(frozen=True)
class TensorMetadata:
    """`shape` is what callers see, with any batch axis. -1 is any length."""

    name: str
    datatype: str
    shape: Shape
    model_shape: Shape = ()
    labels: tuple[str, ...] = ()


class ModelInterface:
    """Raises ModelError if the configuration does not describe the graph.

    `defaults` has the value of each optional input, for requests that leave it out.
    """

    def __init__(
        self,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        config: ModelConfig,
        rows_independent: bool,
        defaults: Tensors | None = None,
    ) -> None:
        self._defaults = defaults or {}
        self.optional_inputs: Collection[str] = self._defaults.keys()
        self.max_rows = 0 if config.max_batch_size_is_inferred else config.max_batch_size
        self.max_batch_size = config.max_batch_size or 0
        if config.max_batch_size is None and not config.inputs + config.outputs:
            self.max_batch_size = _INFERRED_MAX_BATCH if rows_independent else 0
        self._batch_axis = (-1,) if self.max_batch_size else ()
        self.inputs = self._views(inputs, config.inputs, "input")
        self.outputs = self._views(outputs, config.outputs, "output")
        self.gives_strings = any(each.datatype == BYTES for each in self.outputs.values())
        for each in config.inputs:
            if each.optional:
                _check_default(self.inputs[each.name], self._defaults.get(each.name))
        listed = {each.name for each in config.inputs}
        self._reshaped_inputs = {each.name for each in config.inputs if each.reshape is not None}
        # The graph's own signature checks the other inputs.
        self._checked = [
            view
            for view in self.inputs.values()
            if view.name in listed or view.model_shape == self._batch_axis
        ]
        self.wants_batching = config.batching is not None and self.max_batch_size > 1
        # The dynamic batching in effect. Each size needs a compiled program, so there are few.
        self.batching: Batching | None = None
        if config.batching and self.wants_batching and rows_independent:
            largest = self.max_batch_size
            powers = (2**n for n in range(1, largest.bit_length()))
            sizes = {*(config.batching.preferred_sizes or powers), largest}
            in_range = tuple(sorted(size for size in sizes if 1 < size <= largest))
            self.batching = Batching(in_range, config.batching.max_delay_s)

    def _views(
        self, infos: Sequence[TensorInfo], configs: Sequence[TensorConfig], role: str
    ) -> dict[str, TensorMetadata]:
        """In the configuration's order. If it lists any outputs, callers see only those."""
        by_name = {info.name: info for info in infos}
        names = [each.name for each in configs]
        for name in names:
            if name not in by_name:
                known = ", ".join(map(quoted, by_name))
                raise ModelError(f"there is no {role} {quoted(name)}: the model has {known}")
        if role == "input" or not names:
            names += [name for name in by_name if name not in names]
        by_config = {each.name: each for each in configs}
        return {name: self._view(by_name[name], by_config.get(name), role) for name in names}

    def _view(self, info: TensorInfo, config: TensorConfig | None, role: str) -> TensorMetadata:
        if info.dtype not in DATATYPES:
            raise ModelError(
                f"the {role} {quoted(info.name)} is {info}, a type that the protocol lacks; "
                "give the model a Cast there"
            )
        batch, datatype = self._batch_axis, DATATYPES[info.dtype]
        labels = tuple(map(str, info.labels))
        shape = tuple(size if isinstance(size, int) else -1 for size in info.shape)
        if batch and not (shape[:1] == (-1,) or shape[:1] == (self.max_batch_size,) == (1,)):
            raise ModelError(
                f"max_batch_size is {self.max_batch_size}, but the {role} "
                f"{quoted(info.name)} is {info}, with no batch axis; set it to 0"
            )
        shape = batch + shape[len(batch) :]
        if config is None:  # Triton's configuration cannot say "no dims", so a scalar is [1].
            return TensorMetadata(info.name, datatype, shape or (1,), shape, labels)
        outer = batch + config.dims
        inner = outer if config.reshape is None else batch + config.reshape
        if shape == batch and set(inner[len(batch) :]) == {1}:
            inner = batch
        if config.datatype != datatype or not compatible(inner, shape):
            raise ModelError(
                f"{role} {quoted(info.name)}: the model has {datatype} {list(shape)}, "
                f"but its configuration says {config.datatype} {list(inner)}"
            )
        return TensorMetadata(info.name, datatype, outer, inner, config.labels or labels)

    def output_names(self, requested: Mapping[str, int]) -> list[str]:
        """The outputs that a request gets, in order: all, if it names none."""
        for name, classes in requested.items():
            if name not in self.outputs:
                known = ", ".join(map(quoted, self.outputs))
                raise InputError(f"unknown output {quoted(name)}: the model gives {known}")
            if classes and self.outputs[name].datatype == BYTES:
                raise InputError(f"output {quoted(name)} is BYTES, and has no scores to classify")
        return list(requested or self.outputs)

    def model_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """Check callers' shapes against the configuration, and give those that the model sees."""
        result = dict(shapes)
        for view in self._checked:
            if (shape := shapes.get(view.name)) is not None:
                result[view.name] = self._model_shape(view, shape)
        if limit := self.max_rows:
            rows = sorted({shape[0] for shape in result.values() if shape})
            if len(rows) > 1 or any(count > limit for count in rows):
                raise InputError(f"expected one batch size of at most {limit}, got {rows}")
        for name, default in self._defaults.items():
            result.setdefault(name, default.shape)
        return result

    def _model_shape(self, view: TensorMetadata, shape: Shape) -> Shape:
        if compatible(view.shape, shape):
            return _reshaped(shape, view.shape, view.model_shape)
        # One value a row may come as ONNX has it, with no axis, or as Triton has it, with one.
        rank = len(self._batch_axis)
        is_scalar = len(view.model_shape) == rank and view.name not in self._reshaped_inputs
        if is_scalar and len(shape) >= rank and shape[rank:] in ((), (1,)):
            return shape[:rank]
        raise InputError(
            f"input {quoted(view.name)}: expected the shape {list(view.shape)}, got {list(shape)}"
        )

    def for_model(self, inputs: Tensors) -> Tensors:
        """The request's own tensors come first, and then the defaults of those that it lacks."""
        if not (self._checked or self.max_rows):
            return inputs
        shapes = self.model_shapes({name: tensor.shape for name, tensor in inputs.items()})
        tensors = self._defaults | inputs
        return {name: tensors[name].reshape(shape) for name, shape in shapes.items()}

    def for_caller(
        self,
        outputs: Tensors,
        classes: Mapping[str, int],
        labels: Mapping[str, Sequence[str]] | None = None,
    ) -> Tensors:
        """`labels` are for outputs that have none of their own."""
        result = {}
        if self.gives_strings:
            check_string_count(sum(x.size for x in outputs.values() if x.dtype.hasobject))
        for name, tensor in outputs.items():
            view = self.outputs[name]
            if view.datatype == BYTES:
                tensor = as_bytes(tensor)
            if view.shape != view.model_shape:
                tensor = tensor.reshape(_reshaped(tensor.shape, view.model_shape, view.shape))
            count = classes.get(name)
            own = view.labels or (labels or {}).get(name, ())
            result[name] = self._classify(tensor, count, own) if count else tensor
        return result

    def _classify(self, scores: Array, count: int, labels: Sequence[str]) -> Array:
        """The highest scores of each row, as `score:index` or `score:index:label`."""
        batch = scores.shape[:1] if self.max_batch_size else ()
        rows = scores.reshape(math.prod(batch), math.prod(scores.shape[len(batch) :]))
        count = min(count, rows.shape[1])
        if len(rows) * count > _MAX_CLASSES:
            raise InputError(f"expected at most {_MAX_CLASSES} classes, got {len(rows) * count}")
        # In the output's own type: FP64 cannot tell large integers apart.
        is_float = rows.dtype.kind not in "biu"
        rows = rows.astype(np.float32) if DATATYPES[rows.dtype] == "BF16" else rows
        descending = -rows if is_float else ~rows
        best = np.argsort(descending, axis=1, kind="stable")[:, :count]
        style = "f" if is_float else "d"
        texts = [
            ":".join([format(row[i].item(), style), str(i), *labels[i : i + 1]]).encode()
            for row, indices in zip(rows, best, strict=True)
            for i in indices
        ]
        return np.array(texts, object).reshape(*batch, count)


def _check_default(view: TensorMetadata, default: Array | None) -> None:
    if default is None:
        raise ModelError(
            f"input {quoted(view.name)} is optional, but the model has no default for it; "
            "serve an ONNX file with an initializer of that name, or remove `optional`"
        )
    datatype, shape = DATATYPES.get(default.dtype, default.dtype), default.shape
    if datatype != view.datatype or len(shape) != len(view.model_shape):
        raise ModelError(
            f"input {quoted(view.name)} is {view.datatype} {list(view.model_shape)}, "
            f"but its initializer is {datatype} {list(shape)}"
        )


def compatible(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(m == n or -1 in (m, n) for m, n in zip(a, b, strict=True))


def _reshaped(shape: Shape, pattern: Shape, other: Shape) -> Shape:
    """`other`, with its free lengths taken in order from those that `shape` gives `pattern`."""
    free = (size for size, stated in zip(shape, pattern, strict=True) if stated == -1)
    return tuple(next(free) if size == -1 else size for size in other)
