"""What only a native session can do, done by sessions of models that have no operators.

They are made by the caller's copy of ONNX Runtime, and never see the real model's nodes or weights.
"""

import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from npu.errors import InputError, quoted

if TYPE_CHECKING:
    import onnx

# Where the real class still is, once `onnxruntime.InferenceSession` has been replaced.
_MODULE = "onnxruntime.capi.onnxruntime_inference_collection"
_PROBE_SHAPE = (1, 0, 7)  # Empty, and unlike any weight.
_NEW_WEIGHTS = "save the model with the new weights, or list them among its inputs and feed them"


def placeholder_handle() -> object:
    """The handle that ONNX Runtime's own IOBinding class demands of any session.

    optimum calls `onnxruntime.IOBinding(session)` for every session, though it uses the result only
    on a GPU, and that constructor accepts nothing but a native session.
    """
    if _MODULE not in sys.modules:
        raise AttributeError("this session runs on the card, and has no native handle")
    return _placeholder()._sess


def check_no_added_initializers(options: object, model: "onnx.ModelProto") -> None:
    """SessionOptions has no getter for them, but they replace a probe's tensors of those names."""
    if not _is_native(options, "SessionOptions"):
        return
    tensors = list(_initializers(model.graph))
    if any(each.data_location == each.EXTERNAL for _, each in tensors):
        _check_no_files_in_memory(options)
    if not (names := list(dict.fromkeys(name for name, _ in tensors if name))):
        return
    try:
        found = _outputs(_probe(names).SerializeToString(), options)
    except Exception as error:  # Its errors have no common base.
        raise InputError(
            f"cannot honour sess_options ({error}); if it has external initializers, {_NEW_WEIGHTS}"
        ) from None
    for name, value in zip(names, found, strict=True):
        if value.shape != _PROBE_SHAPE:
            raise InputError(
                f"sess_options replaces the initializer {quoted(name)}, which only ONNX Runtime "
                f"can do; {_NEW_WEIGHTS}"
            )


def _check_no_files_in_memory(options: object) -> None:
    """If there are any, a probe's external data is looked for among them, and not on disk."""
    model = _probe(["external"])
    model.graph.initializer[0].data_location = model.graph.initializer[0].EXTERNAL
    model.graph.initializer[0].external_data.add(key="location", value="stc-probe.data")
    with TemporaryDirectory() as folder:
        Path(folder, "stc-probe.data").touch()
        Path(folder, "probe.onnx").write_bytes(model.SerializeToString())
        try:
            _outputs(Path(folder, "probe.onnx"), options)
        except Exception as error:
            if "FilesInMemory" in str(error):
                raise InputError(
                    "sess_options has external data in memory, which only ONNX Runtime can read; "
                    "save those files beside the model"
                ) from None


def check_no_active_adapter(run_options: object) -> None:
    """RunOptions has no getter for one, but its tensors are fed, and a probe takes no inputs."""
    if not _is_native(run_options, "RunOptions"):
        return
    try:
        _placeholder().run(None, {}, run_options)
    except sys.modules[_MODULE].C.InvalidArgument:
        raise InputError(
            "run_options has an active adapter, which only ONNX Runtime can read; "
            "feed the adapter's tensors as inputs"
        ) from None
    except sys.modules[_MODULE].C.Fail:
        if not getattr(run_options, "terminate", False):  # The run itself reports that.
            raise


def _is_native(value: object, class_name: str) -> bool:
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(value, getattr(module.C, class_name))


def _initializers(graph: "onnx.GraphProto") -> Iterator[tuple[str, "onnx.TensorProto"]]:
    """With their names. ONNX Runtime makes an initializer of each Constant node too."""
    from npu.compiler.frontend.topology import subgraphs

    yield from ((each.name, each) for each in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant":
            yield from zip(node.output, (each.t for each in node.attribute), strict=False)
        for inner in subgraphs(node):
            yield from _initializers(inner)


@cache
def _placeholder() -> Any:
    options = sys.modules[_MODULE].C.SessionOptions()
    options.intra_op_num_threads = 1  # So it starts no threads.
    return sys.modules[_MODULE].InferenceSession(_probe(["unused"]).SerializeToString(), options)


def _outputs(probe: bytes | Path, options: object) -> Any:
    session = sys.modules[_MODULE].InferenceSession(probe, options)
    try:
        return session.run(None, {})
    finally:
        if profile := session.end_profiling():
            Path(profile).unlink(missing_ok=True)


def _probe(names: Sequence[str]) -> "onnx.ModelProto":
    """A model whose outputs are empty initializers of these names."""
    from onnx import TensorProto, helper

    outputs = [helper.make_tensor_value_info(name, TensorProto.UINT8, None) for name in names]
    tensors = [helper.make_tensor(name, TensorProto.UINT8, _PROBE_SHAPE, []) for name in names]
    graph = helper.make_graph([], "probe", [], outputs, tensors)
    return helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
