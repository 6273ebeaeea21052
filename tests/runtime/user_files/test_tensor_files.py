import io
import pickle

import ml_dtypes
import numpy as np
import pytest

from npu.errors import InputError, NpuError
from npu.runtime.user_files.tensor_files import (
    describe,
    read_inputs,
    read_typed_inputs,
    to_json,
    write_outputs,
)

X = np.arange(6, dtype=np.float32).reshape(2, 3)
IDS = np.array([7, 8], np.int64)


@pytest.fixture(autouse=True)
def folder_with_tensors(tmp_path, monkeypatch):
    folder = tmp_path / "tensors"
    folder.mkdir()
    monkeypatch.chdir(folder)
    np.save("x.npy", X)
    np.savez_compressed("ids.npz", ids=IDS)
    return folder


def saved(save, *tensors):
    file = io.BytesIO()
    save(file, *tensors)
    return file.getvalue()


def test_archives_and_named_files_combine():
    inputs = read_inputs(["ids.npz", "x=x.npy"], ["x", "ids"])
    np.testing.assert_equal(inputs, {"x": X, "ids": IDS})


def test_the_only_input_needs_no_name():
    np.testing.assert_equal(read_inputs(["x.npy"], ["image"]), {"image": X})


def test_names_and_paths_may_hold_an_equals_sign():
    np.save("seed=1.npy", X)
    assert list(read_inputs(["seed=1.npy"], ["x"])) == ["x"]
    assert list(read_inputs(["a=b=seed=1.npy"], ["a", "a=b"])) == ["a=b"]


def test_an_unknown_name_is_left_for_the_model_to_refuse():
    assert list(read_inputs(["typo=x.npy"], ["x"])) == ["typo"]


def test_a_big_endian_file_is_read_in_the_hosts_byte_order():
    np.save("big.npy", X.astype(">f4"))
    np.testing.assert_array_equal(read_inputs(["big.npy"], ["x"])["x"], X, strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x.npy"], 'as NAME=x.npy: the model takes "x", "ids"'),
        (["ids.npz", "ids=x.npy"], 'input "ids" is given twice'),
        (["ids=ids.npz"], "ids.npz names its own tensors"),
        (["x=absent.npy"], "cannot read absent.npy: No such file"),
    ],
)
def test_a_wrong_argument_is_explained(arguments, message):
    with pytest.raises(InputError, match=message):
        read_inputs(arguments, ["x", "ids"])


@pytest.mark.parametrize(
    "contents",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"1,2,3\n", id="text"),
        pytest.param(saved(np.save, X)[:-1], id="truncated npy"),
        pytest.param(saved(np.savez, X)[:-30], id="truncated npz"),
        pytest.param(pickle.dumps(X), id="pickle"),
        pytest.param(saved(np.save, np.array([{}])), id="objects"),
    ],
)
def test_a_truncated_or_foreign_file_is_refused(contents, folder_with_tensors):
    (folder_with_tensors / "bad.npy").write_bytes(contents)
    with pytest.raises(InputError, match=r"cannot read bad\.npy: it is not a complete"):
        read_inputs(["bad.npy"], ["x"])


def test_numpy_reads_back_outputs_of_any_name(tmp_path):
    outputs = {"file": X, "/encoder/Add:0": IDS, "allow_pickle": np.array(True)}
    write_outputs(tmp_path / "out.npz", outputs)
    with np.load(tmp_path / "out.npz") as archive:
        np.testing.assert_equal(dict(archive), outputs)


def test_a_name_may_end_as_an_archives_members_do(tmp_path):
    tensors = {"a": X, "a.npy": IDS}
    write_outputs(tmp_path / "out.npz", tensors)
    np.testing.assert_equal(read_inputs([str(tmp_path / "out.npz")], list(tensors)), tensors)


def test_the_only_output_may_go_to_an_npy_file(tmp_path):
    write_outputs(tmp_path / "out.npy", {"y": X})
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), X, strict=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [("out.npy", "use an .npz file"), ("out.txt", "must end in"), ("no/out.npz", "no folder")],
)
def test_a_refused_write_leaves_no_file(name, message, folder_with_tensors):
    before = set(folder_with_tensors.iterdir())
    with pytest.raises(NpuError, match=message):
        write_outputs(folder_with_tensors / name, {"x": X, "ids": IDS})
    assert set(folder_with_tensors.iterdir()) == before


def test_each_tensor_is_described_in_one_line():
    outputs = {"y": np.arange(8, dtype=np.float32) / 3, "a\nb": np.array(True), "none": IDS[:0]}
    assert describe(outputs).splitlines() == [
        "y: float32 [8] 0 0.33333 0.66667 1 1.3333 1.6667 ...",
        '"a\\nb": bool [] True',
        "none: int64 [0]",
    ]


def test_text_and_narrow_numbers_go_through_files_unchanged(tmp_path):
    tensors = {
        "text": np.array([["é", ""]], object),
        "half": np.array([1.5, np.nan], ml_dtypes.bfloat16),
        "nibble": np.array([-8, 7], ml_dtypes.int4),
    }
    write_outputs(path := tmp_path / "t.npz", tensors)
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    read = read_typed_inputs([str(path)], dtypes)
    assert read["text"].tolist() == [["é", ""]]
    assert describe(read | {"text": tensors["text"]}).splitlines() == [
        'text: string [1,2] "é" ""',
        "half: bfloat16 [2] 1.5 nan",
        "nibble: int4 [2] -8 7",
    ]
    assert '"data": [1.5, "NaN"]' in to_json(tensors)
    with pytest.raises(InputError, match="expected values that UINT4 holds exactly"):
        read_typed_inputs([str(path)], {"nibble": np.dtype(ml_dtypes.uint4)})


def test_a_narrow_array_that_numpy_saved_is_read_only_if_its_size_tells_its_type():
    np.save("half.npy", halves := X.astype(ml_dtypes.bfloat16))
    read = read_typed_inputs(["half.npy"], {"x": halves.dtype})["x"]
    assert (read.dtype, read.tolist()) == (halves.dtype, X.tolist())
    np.save("byte.npy", X.astype(ml_dtypes.int4))
    with pytest.raises(InputError, match="does not say which type"):
        read_typed_inputs(["byte.npy"], {"x": np.dtype(ml_dtypes.float8_e4m3fn)})
