"""ONNX Runtime's ways to make, describe and run a session, beside ONNX Runtime itself."""

import subprocess
import sys
import threading
from queue import SimpleQueue

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import npu
from npu.cancellation import Cancellation, current_cancellation
from npu.errors import RunCancelledError
from npu.runtime import session as session_module
from npu.runtime.execution import model as execution
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle_session

CPU = "CPUExecutionProvider"
FEEDS = {"x": normal(2, 3, 4)}


def options(**settings):
    made = onnxruntime.SessionOptions()
    for name, value in settings.items():
        setattr(made, name, value)
    return made


def doubling():
    m = ModelBuilder()
    x = m.input("x", ["batch size", "past + 1", None])
    model = m.build(m.Concat(x, x, axis=1, name="y"))
    declared = helper.make_tensor_value_info("y:0", TensorProto.FLOAT, ["batch size", "2n", None])
    model.graph.output[0].CopyFrom(declared)
    model.producer_name, model.domain, model.model_version = "maker", "com.example", 7
    model.doc_string, model.graph.doc_string = "of the model", "of the graph"
    helper.set_model_props(model, {"character": "a\nb\n字"})
    return model


MODEL = doubling().SerializeToString()


@pytest.fixture(scope="module")
def session():
    return npu.InferenceSession(MODEL)


@pytest.fixture(scope="module")
def theirs():
    return onnxruntime.InferenceSession(MODEL)


def described(arguments):
    return [(each.name, each.type, each.shape) for each in arguments]


@pytest.mark.parametrize(
    ("positional", "named"),
    [
        ((MODEL, options(), [CPU], [{}]), {}),
        ((MODEL, None, [(CPU, {"arena": 1})]), {}),
        ((), {"path_or_bytes": MODEL, "sess_options": None, "providers": (CPU,)}),
        ((MODEL,), {"providers": [], "disabled_optimizers": ["GeluFusion"], "enable_fallback": 0}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_session_is_made_with_onnxruntimes_arguments(positional, named):
    ours, theirs = (x.InferenceSession(*positional, **named) for x in (npu, onnxruntime))
    assert_close(ours.run(None, FEEDS), theirs.run(None, FEEDS))


@pytest.mark.parametrize(
    ("positional", "named", "expected"),
    [
        ((options(intra_op_num_threads=3),), {}, ("fp32", 3, "jit")),
        ((options(intra_op_num_threads=3),), {"threads": 2}, ("fp32", 2, "jit")),
        ((options(), ["CUDAExecutionProvider"]), {"precision": "fp16"}, ("fp16", None, "jit")),
        (("fp16", 1, "reference"), {}, ("fp16", 1, "reference")),
        ((None, np.int64(2)), {}, ("fp32", 2, "jit")),
        ((None, None, "reference"), {}, ("fp32", None, "reference")),
    ],
)
def test_both_kinds_of_argument_take_effect(positional, named, expected, monkeypatch):
    asked, loader = [], session_module.loader
    monkeypatch.setattr(session_module, "loader", lambda *x: asked.extend(x[1:3]) or loader(*x))
    session = npu.InferenceSession(MODEL, *positional, **named)
    assert (session._model.precision, *asked) == expected


@pytest.mark.parametrize(
    ("positional", "message"),
    [
        ((options(optimized_model_filepath="o.onnx"),), "clear optimized_model_filepath"),
        (([CPU],), "expected onnxruntime.SessionOptions or a precision after the model, not list"),
        ((None, {CPU}), "providers must be a list, not set"),
        ((None, 0), "threads must be a positive number"),
    ],
)
def test_what_cannot_be_honoured_is_rejected(positional, message):
    with pytest.raises(npu.NpuError, match=message):
        npu.InferenceSession(MODEL, *positional)


def weighted(has_default=False, in_a_node=False):
    weight = numpy_helper.from_array(np.ones(2, np.float32), "w")
    x, w, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in "xwy")
    nodes = [helper.make_node("Mul", ["x", "w"], ["y"])]
    if in_a_node:
        nodes.insert(0, helper.make_node("Constant", [], ["w"], value=weight))
    inputs, initializers = [x, w] if has_default else [x], [] if in_a_node else [weight]
    graph = helper.make_graph(nodes, "weighted", inputs, [y], initializers)
    opsets = [helper.make_opsetid("", 13)]
    return helper.make_model(graph, ir_version=7, opset_imports=opsets).SerializeToString()


OTHER_WEIGHT = onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([5, 7]))


@pytest.mark.parametrize("in_a_node", [False, True])
def test_options_that_replace_a_weight_are_rejected(in_a_node):
    model = weighted(in_a_node=in_a_node)
    added, external, unrelated = options(), options(), options()
    added.add_initializer("w", OTHER_WEIGHT)
    assert list(onnxruntime.InferenceSession(model, added).run(None, {"x": [2, 3]})[0]) == [10, 21]
    with pytest.raises(npu.NpuError, match='replaces the initializer "w"'):
        npu.InferenceSession(model, added)
    external.add_external_initializers(["w"], [OTHER_WEIGHT])
    with pytest.raises(npu.NpuError, match="if it has external initializers, save the model"):
        npu.InferenceSession(model, external)
    unrelated.add_initializer("of another model", OTHER_WEIGHT)
    assert list(npu.InferenceSession(model, unrelated).run(None, {"x": [2, 3]})[0]) == [2, 3]


def with_external_data(folder, in_a_node=False):
    model, path = onnx.load_from_string(weighted(in_a_node=in_a_node)), folder / "model.onnx"
    external = {"location": "data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, **external)
    return path


@pytest.mark.parametrize("in_a_node", [False, True])
def test_external_data_in_memory_is_rejected_and_not_replaced_by_the_file(tmp_path, in_a_node):
    path = with_external_data(tmp_path, in_a_node)
    in_memory, data = options(), np.float32([5, 7]).tobytes()
    in_memory.add_external_initializers_from_files_in_memory(["data"], [data], [len(data)])
    with pytest.raises(npu.NpuError, match="external data in memory"):
        npu.InferenceSession(path, in_memory)
    assert list(npu.InferenceSession(path, options()).run(None, {"x": [2, 3]})[0]) == [2, 3]


@pytest.mark.parametrize(
    ("key", "default", "other"),
    [
        ("session.model_external_initializers_file_folder_path", "", "other-weights"),
        ("session.gqa_value_layout", "BNSH", "BNHS"),
    ],
)
def test_an_entry_that_changes_the_results_is_rejected(tmp_path, key, default, other):
    path, usual, changed = with_external_data(tmp_path), options(), options()
    usual.add_session_config_entry(key, default)
    assert list(npu.InferenceSession(path, usual).run(None, {"x": [2, 3]})[0]) == [2, 3]
    changed.add_session_config_entry(key, other)
    with pytest.raises(npu.NpuError, match=f'sets "{key}"'):
        npu.InferenceSession(path, changed)


def test_looking_for_replaced_weights_leaves_no_profile_and_prints_nothing(tmp_path, capfd):
    profiled = options(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    with pytest.warns(UserWarning, match="enable_profiling"):
        npu.InferenceSession(with_external_data(tmp_path), profiled)
    assert (list(tmp_path.glob("profile*")), *capfd.readouterr()) == ([], "", "")


def test_a_run_with_an_active_adapter_is_refused(tmp_path):
    file, adapter = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
    file.set_parameters({"w": OTHER_WEIGHT})
    file.export_adapter(path := str(tmp_path / "w.onnx_adapter"))
    adapter.Load(path)
    session = npu.InferenceSession(weighted(has_default=True))
    run_options = onnxruntime.RunOptions()
    assert list(session.run(None, {"x": [2, 3]}, run_options)[0]) == [2, 3]
    run_options.terminate = True
    with pytest.raises(RunCancelledError):
        session.run(None, {"x": [2, 3]}, run_options)
    run_options.terminate = False
    run_options.add_active_adapter(adapter)
    with pytest.raises(npu.NpuError, match="has an active adapter"):
        session.run(None, {"x": [2, 3]}, run_options)


def test_an_argument_is_given_once():
    with pytest.raises(TypeError, match="multiple values for argument 'precision'"):
        npu.InferenceSession(MODEL, "fp16", precision="fp32")


def test_what_is_ignored_gives_a_warning_at_the_callers_line():
    with pytest.warns(UserWarning, match="enable_profiling|precison") as caught:
        npu.InferenceSession(MODEL, options(enable_profiling=True), precison="fp16")
    assert [each.filename for each in caught] == [__file__] * 2


def test_axes_have_the_files_names(session, theirs):
    assert described(session.get_inputs()) == described(theirs.get_inputs())
    assert described(session.get_outputs()) == described(theirs.get_outputs())
    assert session.get_outputs()[0].shape == ["batch size", "2n", None]


def test_an_outputs_length_is_not_believed_where_the_file_has_it_wrong():
    model = doubling()
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    assert npu.InferenceSession(model).get_outputs()[0].shape == [None, "2n", None]


@pytest.mark.parametrize("has_version", [True, False])
def test_the_metadata_is_the_files(has_version):
    model = doubling()
    if not has_version:
        model.ClearField("model_version")
    ours, theirs = (x(model).get_modelmeta() for x in (npu.InferenceSession, oracle_session))
    for name in (each for each in dir(theirs) if not each.startswith("_")):
        assert getattr(ours, name) == getattr(theirs, name)


def test_a_compiled_file_keeps_the_metadata_and_the_axes_names(session, tmp_path):
    npu.compile(MODEL).save(tmp_path / "m.stcm")
    stored = npu.InferenceSession(tmp_path / "m.stcm")
    for name in ("get_modelmeta", "get_inputs", "get_outputs"):
        assert getattr(stored, name)() == getattr(session, name)()


def test_the_getters_answer_as_on_a_cpu(session, theirs, tmp_path):
    session.set_providers(["CUDAExecutionProvider"], [{"device_id": 1}])
    for name in ("get_providers", "get_provider_options", "get_overridable_initializers"):
        assert getattr(session, name)() == getattr(theirs, name)()
    assert session.get_profiling_start_time_ns() == theirs.get_profiling_start_time_ns()
    assert session.end_profiling() == theirs.end_profiling()
    assert session.get_session_options().intra_op_num_threads == 0
    onnx.save(doubling(), path := tmp_path / "m.onnx")
    from_file = npu.InferenceSession(path, given := options())
    assert (from_file.get_session_options(), from_file._model_path) == (given, str(path))


def test_a_run_takes_onnxruntimes_keywords_and_values(session, theirs):
    feeds = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(FEEDS["x"])}
    named = {"output_names": [], "input_feed": feeds, "run_options": onnxruntime.RunOptions()}
    assert_close(session.run(**named), theirs.run(**named))
    (ours,), (expected,) = (x.run_with_ort_values(["y:0"], feeds) for x in (session, theirs))
    methods = "shape data_type element_type device_name tensor_size_in_bytes has_value is_tensor"
    for name in (*methods.split(), "is_sparse_tensor", "is_tensor_sequence"):
        assert getattr(ours, name)() == getattr(expected, name)()
    assert_close(session.run(None, {"x": ours}), theirs.run(None, {"x": expected}))


def test_terminate_refuses_runs_until_it_is_cleared(session):
    run_options = onnxruntime.RunOptions()
    run_options.terminate = True
    with pytest.raises(RunCancelledError, match="terminate is set"):
        session.run(None, FEEDS, run_options)
    run_options.terminate = False
    assert session.run(None, FEEDS, run_options)[0].shape == (2, 6, 4)
    with pytest.raises(npu.NpuError, match=r"expected onnxruntime\.RunOptions, not dict"):
        session.run(None, FEEDS, {})


@pytest.mark.parametrize("by_flag", [True, False])
def test_a_run_in_progress_is_cancelled(by_flag, session, monkeypatch):
    run_options, outer, execute = onnxruntime.RunOptions(), Cancellation(), execution.execute

    def cancelled_meanwhile(*arguments):
        with current_cancellation().calling((noticed := threading.Event()).set):
            setattr(run_options, "terminate", True) if by_flag else outer.cancel()
            assert noticed.wait(60)
        return execute(*arguments)

    with monkeypatch.context() as patch, outer.scope():
        patch.setattr(execution, "execute", cancelled_meanwhile)
        with pytest.raises(RunCancelledError):
            session.run(None, FEEDS, run_options)
    assert session.run(None, FEEDS)[0].shape == (2, 6, 4)


def test_an_asynchronous_run_reports_its_outputs_or_its_error(session, theirs):
    reports = SimpleQueue()
    session.run_async(["y:0"], FEEDS, lambda *report: reports.put(report), "mine")
    outputs, *rest = reports.get(timeout=60)
    assert_close(outputs, theirs.run(None, FEEDS))
    assert rest == ["mine", ""]
    session.run_async(None, {}, lambda *report: reports.put(report), None)
    assert reports.get(timeout=60) == ([], None, 'missing input "x": the model takes "x"')


def test_a_session_does_not_load_onnxruntime():
    script = f"""
import sys, npu
session = npu.InferenceSession({MODEL!r}, None, ["{CPU}"], executor="reference")
session.run_with_ort_values(None, {{"x": [[[1.0]]]}})
assert not hasattr(session, "_sess") and "onnxruntime" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
