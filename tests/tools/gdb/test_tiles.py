"""Printing and setting tiles, and what is refused."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import npu
from npu.isa.dtypes import DType
from npu.isa.tile import Space, Tile, dense_strides
from npu.tools.gdb.tile_syntax import format_values, parse_tile, parse_values
from tests.support.onnx_models import assert_close, oracle
from tests.tools.gdb.models import GOOD, logarithm


def dense(dtype, shape):
    return Tile(Space.L1, 0, dtype, shape, dense_strides(shape))


@pytest.mark.parametrize("space", ["weights", "ddr", "llb", "l1", "im"])
def test_any_memory_can_be_set_and_printed(debug, space):
    gdb = debug(logarithm(), GOOD)
    gdb("break head", "run", f"set {space}@0x10 FP16 [2,2] = 1, -2.5, inf, 0.1")
    assert gdb(f"print {space}@0x10 FP16 [2,2]").endswith("=\n[[1 -2.5]\n [inf 0.1]]\n")
    assert gdb(f"print/x {space}@0x10 FP16 [2] by (2)").endswith("=\n[0x3c00 0x7c00]\n")


def test_each_npc_has_its_own_l1(debug):
    gdb = debug(logarithm(), GOOD)
    gdb("start", "set l1@0 INT32 [] npc 1 = 11", "focus npc 2", "set l1@0 INT32 [] = 22")
    assert [gdb.value(f"l1@0 INT32 [] npc {npc}") for npc in (1, 2)] == [11, 22]


def test_an_input_set_from_a_file_changes_the_answer(debug):
    gdb = debug(logarithm(), GOOD)
    np.save("other.npy", other := GOOD["x"] * 3)
    gdb("start", "set $input0 = other.npy", "continue")
    assert_close(gdb.outputs(), oracle(logarithm(), {"x": other}))


def test_a_weight_that_is_set_lasts_for_one_run(debug):
    gdb = debug(logarithm(), GOOD)
    gdb("start")
    size_bytes = gdb.debugger.launch.program.size_of(Space.WEIGHTS)
    gdb(f"set weights@0 UINT8 [{size_bytes}] = 0", "continue")
    assert np.isnan(gdb.outputs()[0]).all()
    gdb("run")
    assert_close(gdb.outputs(), oracle(logarithm(), GOOD))


@given(st.data(), arrays.array_shapes(max_dims=3, max_side=5))
def test_a_slice_of_a_tile_is_numpys_and_prints_as_it_is_typed(data, shape):
    tile, memory = dense(DType.INT32, shape), np.arange(125, dtype=np.int32).view(np.uint8)
    index = [data.draw(st.slices(size) | st.integers(-size, size - 1)) for size in shape]
    words = [f"{x.start}:{x.stop}:{x.step}" if isinstance(x, slice) else str(x) for x in index]
    text = f"$t[{', '.join(words)}]".replace("None", "")
    expected = tile.array(memory)[tuple(index)]
    if expected.size == 0:
        with pytest.raises(npu.NpuError, match="no elements"):
            parse_tile(text, {"t": tile})
        return
    part = parse_tile(text, {"t": tile})
    for each in (part, parse_tile(str(part), {})):
        np.testing.assert_array_equal(each.array(memory), expected, strict=True)


@given(st.sampled_from(DType).flatmap(lambda dtype: arrays.arrays(dtype.numpy, (2, 3))))
def test_values_that_are_printed_can_be_typed_back(values):
    typed = parse_values(format_values(values), dense(DType.of(values), values.shape))
    np.testing.assert_array_equal(typed, values, strict=True)


REFUSALS = {
    "frobnicate": 'there is no command "frobnicate"',
    "contineu": "did you mean continue?",
    "dis": "could be disable or disassemble",
    "continue 3": "takes no arguments",
    "print": "usage: print[/x] TILE",
    "break haed": 'no node "haed"; did you mean "head"?',
    "break *2/npc/5": "expected an instruction such as",
    "break 12": "say which file line 12 is in",
    "break log npc 8": "there is no NPC 8",
    "focus cluster 4": "there is no cluster 4; this process has 0, 1, 2, 3",
    "focus cluster 1": "cluster 1 runs no program now",
    "delete 9": "there is no breakpoint 9",
    "stepi 0": "expected a number from 1",
    "list": "this is no line of a kernel",
    "disassemble 99": "has no instructions",
    "print $in7": 'there is no tile "$in7" here',
    "print $input0[4]": "index 4 is out of bounds",
    "print $input0[0, 0, 0]": "too many indices",
    "print __import__('os')": "expected a tile such as",
    "print l1@0x140000 FP16 [1]": "is out of bounds",
    "print l1@0 FP16 [2] by (-1)": "is out of bounds",
    "print l2@0 FP16 [1]": '"l2" is not a memory',
    "set $input0": "expected TILE = VALUES",
    "set $input0 = 1, 2": "expected one value or 64",
    "set l1@0 FP16 [1] = 70000": "70000 does not fit in FP16",
    "set l1@0 UINT8 [1] = -1": "-1 does not fit in UINT8",
    "set $input0 = missing.npy": "missing.npy",
    "dump missing/tile.npy $out": "missing/tile.npy",
    "source missing.gdb": "cannot read missing.gdb",
}


def test_a_bad_command_says_why_and_changes_nothing(debug):
    gdb = debug(logarithm(), GOOD)
    with pytest.raises(npu.NpuError, match="no program is on the card; use `run`"):
        gdb("print $out")
    gdb("tbreak log", "run")
    for command, message in REFUSALS.items():
        with pytest.raises(npu.NpuError, match=re.escape(message)):
            gdb(command)
    assert gdb("continue").endswith("The run has ended.\n")
    assert_close(gdb.outputs(), oracle(logarithm(), GOOD))
