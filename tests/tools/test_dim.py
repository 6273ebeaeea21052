"""`--dim`, in each command that takes `--shape`; and the commands with axes that differ."""

import json
import shlex

import numpy as np
import onnx
import pytest

import npu
from npu.errors import InputError
from npu.tools.estimate.command import estimate
from tests.support.daemons import only_error, stc
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle, small_classifier
from tests.support.tied_axes import cached_step, scorer, scorer_feeds

LENGTHS = ["past_length=6", "past_length + 1=7"]
DIMS = ["batch=2", *LENGTHS]
FLAGS = [f"--dim={each}" for each in DIMS]
SHAPES = {"past": [2, 6, 4], "new": [2, 1, 4], "mask": [2, 7, 1]}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in (("m", cached_step()), ("scorer", scorer())):
        onnx.save(model, f"{name}.onnx")
        npu.compile(model).save(f"{name}.stcm")


@pytest.fixture
def estimated(capsys):
    def run(model, **options):
        estimate(model, as_json=True, **options)
        return json.loads(capsys.readouterr().out)

    return run


def printed(*arguments):
    result = stc(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.slow
def test_compile_inspect_estimate_and_prof_take_it():
    printed("compile", "m.onnx", "-o", "out.stcm", *FLAGS)
    for arguments in (["out.stcm"], ["m.onnx", *FLAGS]):
        (program,) = json.loads(printed("inspect", *arguments, "--json"))["programs"]
        assert program["input_shapes"] == list(SHAPES.values())
    assert json.loads(printed("estimate", "m.onnx", *FLAGS, "--json"))["shapes"] == SHAPES
    printed("prof", "record", "m.stcm", "--runs", "1", *FLAGS)
    assert "[2,7,1]" in printed("prof", "summary").replace(" ", "")


@pytest.mark.parametrize("suffix", ["onnx", "stcm"])
def test_a_name_is_spelt_as_in_the_onnx_file(estimated, suffix):
    assert estimated(f"m.{suffix}", dim=DIMS)["shapes"] == SHAPES


@pytest.mark.parametrize("batch", [None, "2"])
@pytest.mark.parametrize("suffix", ["onnx", "stcm"])
def test_a_shape_wins_even_if_axes_of_one_name_then_differ(estimated, suffix, batch):
    dim = ["length=3"] if batch else ["length=3", "batch=2"]
    found = estimated(f"scorer.{suffix}", shape=["keys=2x5x64"], dim=dim, batch=batch)
    assert (found[0] if batch else found)["shapes"] == {"queries": [2, 3, 64], "keys": [2, 5, 64]}


def test_a_sweep_needs_no_length_for_the_batch(estimated):
    one, two = estimated("m.onnx", dim=LENGTHS, batch="1,2")
    assert (one["items"], two["shapes"]) == (1, SHAPES)


def test_a_profile_makes_up_only_the_inputs_that_it_is_not_given():
    profile = npu.profile(scorer(), {"keys": normal(1, 5, 64)}, dims={"batch": 2, "length": 3})
    assert [x["shape"] for x in profile.summary()["inputs"]] == [[2, 3, 64], [1, 5, 64]]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"dim": ["past=1"]}, r'no axis "past": .* "batch", "past_length", "past_length \+ 1"$'),
        ({"dim": ["batch=2"]}, r'still free: give --dim .* "past_length", "past_length \+ 1"$'),
        ({"dim": LENGTHS[:1], "batch": "1"}, r'still free: .* for "past_length \+ 1"$'),
        ({"dim": DIMS, "batch": "1"}, '--batch sets the axis "batch"'),
        ({"dim": DIMS, "shape": ["psat=1x1x4"]}, 'unknown input "psat"'),
        ({"dim": [*DIMS, "batch=3"]}, 'axis "batch" is given twice'),
        ({"dim": [*DIMS[:2], "past_length + 1=9"]}, "cannot take"),
        *(
            ({"dim": [bad]}, "expected an axis's name and a whole number")
            for bad in ("batch", "=2", "batch=", "batch=-1", "batch=2x3", f"batch={'9' * 5000}")
        ),
    ],
)
@pytest.mark.parametrize("suffix", ["onnx", "stcm"])
def test_a_mistake_is_explained(suffix, options, complaint):
    with pytest.raises(InputError, match=complaint):
        estimate(f"m.{suffix}", **options)


def test_an_unnamed_axis_needs_a_shape():
    m = ModelBuilder()
    model = m.build(m.Add(m.input("a", ["n", None]), m.input("b", ["n", 1])))
    with pytest.raises(InputError, match=r'give --shape .* unnamed axis: "a"$'):
        npu.compile(model, dims={"n": 2})
    assert npu.compile(model, shapes={"a": (2, 3)}, dims={"n": 2}).programs


@pytest.mark.parametrize("length", [-1, 1.5, "2", True])
def test_a_length_from_python_is_checked(length):
    with pytest.raises(InputError, match="is not a length"):
        npu.compile(small_classifier(), dims={"batch": length})


def test_a_model_with_no_named_axis_says_so():
    onnx.save(small_classifier(2), "fixed.onnx")
    result = stc(*shlex.split("compile fixed.onnx -o out.stcm --dim batch=2"))
    assert "its inputs have no named axis" in only_error(result)


@pytest.mark.parametrize("suffix", ["onnx", "stcm"])
@pytest.mark.slow
def test_run_and_gdb_take_axes_that_differ(suffix):
    np.savez("x.npz", **(feeds := scorer_feeds((2, 3), (1, 5))))
    for name, more in (("run", ()), ("gdb", ("--batch", "-ex", "run"))):
        printed(name, f"scorer.{suffix}", "-i", "x.npz", "-o", f"{name}.npy", *more)
        assert_close([np.load(f"{name}.npy")], oracle(scorer(), feeds))
