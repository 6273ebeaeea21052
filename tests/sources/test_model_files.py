"""A model's files are read piece by piece, and may change meanwhile."""

import os
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

import npu
from npu.compiler import from_onnx
from npu.compiler.options import CompileOptions
from npu.errors import ModelError
from npu.runtime.loading import stcm_files
from npu.runtime.loading.models import open_model, parse_file
from npu.sources.local.bundle_files import MAX_OPEN_FILES
from npu.sources.local.external_data import Place
from npu.sources.local.outline import LARGE_BYTES, parse_outline
from npu.sources.local.source_file import SourceFile
from serving.errors import IncompleteModelError
from serving.models.compile_cache import compiled_file
from serving.repository.spec import Source
from tests.support.onnx_models import ModelBuilder, normal

WEIGHTS = normal(96, 70)


def product(weights=WEIGHTS):
    """Its inputs' axes are tied, so a general graph is compiled too."""
    m = ModelBuilder()
    return m.build(m.MatMul(m.Add(m.input("x", ["n", 96]), m.input("y", ["n", 96])), weights))


def outline_of(data):
    return parse_outline(lambda start, stop: np.frombuffer(data[start:stop], np.uint8), len(data))


def with_every_kind_of_tensor():
    m, flat = ModelBuilder(), WEIGHTS.ravel()
    kinds = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
    listed = [helper.make_tensor("t", kind, flat.shape, flat) for kind in kinds]
    arm = m.subgraph(lambda inner: [inner.Neg(WEIGHTS)])
    constants = [m.Constant(value=each) for each in (*listed, numpy_helper.from_array(flat))]
    model = m.build(m.If(True, then_branch=arm, else_branch=arm), m.Neg(WEIGHTS), *constants)
    model.doc_string = "long " * LARGE_BYTES
    return model


def tensors_in(graph):
    yield from graph.initializer
    for attribute in (each for node in graph.node for each in node.attribute):
        yield from tensors_in(attribute.g) if attribute.HasField("g") else [attribute.t]


def test_an_outline_is_the_model_with_its_large_data_left_in_the_file():
    model = with_every_kind_of_tensor()
    outline = outline_of(data := model.SerializeToString())
    pairs = zip(tensors_in(outline.graph), tensors_in(model.graph), strict=True)
    left = [(tensor, original) for tensor, original in pairs if tensor.external_data]
    assert len(left) == 6  # All but the condition and the FP16 list, which is of varints.
    for tensor, original in left:
        _, offset, length = Place.of(tensor)
        assert data[offset : offset + length] == numpy_helper.to_array(original).tobytes()
        assert (tensor.name, tensor.dims) == (original.name, original.dims)
        tensor.CopyFrom(original)
    assert outline == model


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_file_has_an_outline_only_if_protobuf_takes_it(seed):
    rng, intact = np.random.default_rng(seed), product().SerializeToString()
    around_weights = [*range(intact.index(WEIGHTS.tobytes())), *range(-120, 0)]
    for _ in range(200):
        data = bytearray(intact)
        data[rng.choice(around_weights)] = rng.integers(256)
        data = bytes(data[: rng.choice([len(data), rng.integers(len(data))], p=[0.9, 0.1])])
        try:
            outline = outline_of(data)
        except DecodeError:
            continue
        assert outline.graph.input == onnx.ModelProto.FromString(data).graph.input


def save(model, path, is_external):
    """Returns the file that has the weights."""
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=is_external, location="w")
    return path.with_name("w") if is_external else path


def compiled_directly(path):
    return npu.compile(path, "fp16")


def compiled_by_the_daemon(path):
    entry = compiled_file(Source(str(path)), CompileOptions("fp16"), path.with_name("cache"))
    return open_model(entry.path)


@pytest.fixture
def before_import(monkeypatch):
    """Runs a function before the usual graph is imported, or the general one."""

    def install(function, is_tied=True):
        def importing(*arguments, usual=from_onnx.import_model):
            if arguments[-1] == is_tied:
                function()
            return usual(*arguments)

        monkeypatch.setattr(from_onnx, "import_model", importing)

    return install


each_layout = pytest.mark.parametrize("is_external", [False, True])


@each_layout
@pytest.mark.parametrize("compile_", [compiled_directly, compiled_by_the_daemon])
def test_a_file_that_is_replaced_is_compiled_as_it_was(
    tmp_path, before_import, is_external, compile_
):
    expected, path = npu.compile(product(), "fp16"), tmp_path / "m.onnx"
    old = save(product(), path, is_external)
    new = save(product(-WEIGHTS), tmp_path / "new/m.onnx", is_external)
    before_import(lambda: new.replace(old))
    np.testing.assert_array_equal(compile_(path).weights, expected.weights)


@each_layout
@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("compile_", [compiled_directly, compiled_by_the_daemon])
def test_a_file_that_is_truncated_is_an_error(
    tmp_path, before_import, is_external, is_tied, compile_
):
    file = save(product(), tmp_path / "m.onnx", is_external)
    before_import(lambda: os.truncate(file, 1000), is_tied)
    with pytest.raises(ModelError, match=r"m\.onnx: cannot read .* truncated while it was being"):
        compile_(tmp_path / "m.onnx")
    assert not list(tmp_path.glob("cache/*"))


def overwrite(file, later_ns):
    before, data = file.stat(), file.read_bytes()
    file.write_bytes(data.replace(WEIGHTS[-1].tobytes(), WEIGHTS[0].tobytes()))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns + later_ns))


@each_layout
def test_a_file_that_is_overwritten_is_an_error(tmp_path, before_import, is_external):
    file = save(product(), tmp_path / "m.onnx", is_external)
    before_import(lambda: overwrite(file, 10**9))
    with pytest.raises(ModelError, match="changed while it was being read"):
        compiled_directly(tmp_path / "m.onnx")


@each_layout
def test_the_daemon_compiles_only_the_bytes_that_it_hashed(tmp_path, before_import, is_external):
    file = save(product(), tmp_path / "m.onnx", is_external)
    before_import(lambda: overwrite(file, 0))
    with pytest.raises(IncompleteModelError, match="changed while it was being read"):
        compiled_by_the_daemon(tmp_path / "m.onnx")
    assert not list(tmp_path.glob("cache/*"))


def test_a_file_for_each_tensor_takes_few_descriptors(tmp_path, before_import):
    def descriptors():
        links = (os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())
        return sum(each.startswith(str(tmp_path)) for each in links)

    m = ModelBuilder()
    model = m.build(m.Sum(m.input("x", [2]), *normal(2 * MAX_OPEN_FILES, 2)))
    expected, counts = open_model(model), []
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, **options)
    before_import(lambda: counts.append(descriptors()))
    np.testing.assert_array_equal(open_model(tmp_path / "m.onnx").weights, expected.weights)
    assert [*counts, descriptors()] == [1 + MAX_OPEN_FILES, 0]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("offset", "-1", "must be counts of bytes"),
        ("length", "many", "must be counts of bytes"),
        ("offset", "4", "it is truncated"),
        ("length", "8", r"8 bytes of data are no FP32 \[96,70\]"),
    ],
)
def test_a_wrong_place_is_explained(tmp_path, key, value, message):
    save(model := product(), tmp_path / "m.onnx", True)
    next(x for x in model.graph.initializer[0].external_data if x.key == key).value = value
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match=message):
        open_model(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path, _: os.mkfifo(path), "it is not a file"),
        (lambda path, _: path.mkdir(), "Is a directory"),
        (Path.hardlink_to, "it has several hard links"),
    ],
)
def test_external_data_is_a_plain_file_of_its_folder(tmp_path, make, message):
    file = save(product(), tmp_path / "model/m.onnx", True)
    make(file, file.rename(tmp_path / "outside"))
    with pytest.raises(ModelError, match=f'external data "w": {message}'):
        open_model(tmp_path / "model/m.onnx")


def test_weights_in_a_function_count_for_each_call_though_they_are_not_read(monkeypatch):
    monkeypatch.setattr("npu.compiler.frontend.limits.MAX_EXPANDED_BYTES", 3 * WEIGHTS.nbytes)
    m = ModelBuilder()
    model = m.build(*(m.node("Weights", domain="local") for _ in range(3)))
    body = [helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(WEIGHTS))]
    function = helper.make_function("local", "Weights", [], ["w"], body, model.opset_import)
    model.functions.append(function)
    model.opset_import.add(domain="local", version=1)
    with pytest.raises(ModelError, match="functions expand to over"):
        open_model(model.SerializeToString())


def test_a_cache_entry_may_be_marked_as_used_while_it_is_read(tmp_path):
    npu.compile(product()).save(entry := tmp_path / "m.stcm")
    with closing(SourceFile(entry)) as file:
        os.utime(entry, (0, 0))
        stcm_files.check_intact(file)
        found, _ = parse_file(file, tmp_path, ExitStack())
    np.testing.assert_array_equal(found.weights, open_model(product()).weights)
