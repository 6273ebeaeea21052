"""Models that a run's inputs help to define, and that are therefore compiled when it comes.

An input with no declared rank gets the rank of its tensor. An initializer that is also listed as an
input is a constant, which the compiler folds and packs, until a run feeds it.
"""

import threading
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from npu.cancellation import holding
from npu.compiler.options import CompileOptions
from npu.errors import InputError, quoted
from npu.forks import fork_safe
from npu.runtime.load import Loader, RunnableModel
from npu.runtime.loading.models import ModelSource, naming, open_model
from npu.runtime.programs.executables import gc_paused

if TYPE_CHECKING:
    import onnx

    from npu.compiler.frontend.tensors import OnnxModel

# Each of a session's compilations has its own weights in DDR. The least recently used one goes.
MAX_COMPILATIONS = 4
_FIRST_IR_WITH_DEFAULTS = 4  # Before it, every initializer had to be listed as an input.


class _Choice(NamedTuple):
    ranks: tuple[tuple[str, int], ...]
    overridden: frozenset[str]


def is_deferred(model: "onnx.ModelProto") -> bool:
    return bool(_unranked_inputs(model) or overridable_inputs(model))


def overridable_inputs(model: "onnx.ModelProto") -> list["onnx.ValueInfoProto"]:
    if model.ir_version < _FIRST_IR_WITH_DEFAULTS:
        return []
    constants = {tensor.name for tensor in model.graph.initializer}
    return [info for info in model.graph.input if info.name in constants]


def _unranked_inputs(model: "onnx.ModelProto") -> list[str]:
    """Those that every run must feed."""
    constants = {tensor.name for tensor in model.graph.initializer}
    return [x.name for x in model.graph.input if _is_unranked(x) and x.name not in constants]


def _is_unranked(info: "onnx.ValueInfoProto") -> bool:
    return info.type.HasField("tensor_type") and not info.type.tensor_type.HasField("shape")


class DeferredModel:
    """Chooses, and if need be compiles, the model for a run's inputs. It is thread-safe.

    It takes over `files`, which keeps the model readable even if its path is deleted meanwhile.
    """

    def __init__(
        self,
        source: ModelSource,
        model: "OnnxModel",
        files: ExitStack,
        options: CompileOptions,
        load: Loader,
    ) -> None:
        from npu.compiler.frontend.catalogue import check_supported

        self._required = _unranked_inputs(model.proto)
        self._overridable = frozenset(x.name for x in overridable_inputs(model.proto))
        self._unranked = [x.name for x in model.proto.graph.input if _is_unranked(x)]
        self._compile = lru_cache(MAX_COMPILATIONS)(partial(_loaded, source, model, options, load))
        self._compiling = fork_safe(threading.Lock())
        self._latest: tuple[_Choice, RunnableModel] | None = None
        # What can be rejected before the first run is rejected now.
        with naming(source):
            check_supported(model.proto, {each.operator: each for each in options.kernels})
        self.usual = None if self._required else self.for_feeds({})
        weakref.finalize(self, files.pop_all().close)

    def for_feeds(self, feeds: Mapping[str, Any]) -> RunnableModel:
        if missing := [name for name in self._required if name not in feeds]:
            raise InputError(f"missing input {', '.join(map(quoted, missing))}")
        ranks = tuple((name, len(feeds[name].shape)) for name in self._unranked if name in feeds)
        choice = _Choice(ranks, self._overridable.intersection(feeds))
        if (latest := self._latest) is None or latest[0] != choice:
            with holding(self._compiling):
                latest = self._latest = choice, self._compile(choice)
        return latest[1]


def _loaded(
    source: ModelSource, model: "OnnxModel", options: CompileOptions, load: Loader, choice: _Choice
) -> RunnableModel:
    if choice.overridden:
        model = model._replace(proto=_without_initializers(model.proto, choice.overridden))
    shapes = {name: (1,) * rank for name, rank in choice.ranks}  # Only the ranks are read.
    with naming(source), gc_paused():
        compiled = open_model(model, replace(options, shapes=shapes))
    loaded = load(compiled)
    loaded.warm()
    return loaded


def _without_initializers(model: "onnx.ModelProto", names: frozenset[str]) -> "onnx.ModelProto":
    edited = type(model)()
    edited.CopyFrom(model)
    tensors = edited.graph.initializer
    for position in reversed(range(len(tensors))):
        if tensors[position].name in names:
            del tensors[position]
    return edited
