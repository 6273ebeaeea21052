"""Resize and the operators that sample an image, against ONNX Runtime."""

import numpy as np
import pytest

import npu
from npu.compiler.ir.primitives import Input, View
from tests.support.onnx_models import ModelBuilder, normal
from tests.support.operator_checks import Choices, agree

MAPPINGS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
IMAGE = ["batch", 3, "h", "w"]


@pytest.mark.parametrize("seed", range(30))
def test_resize(seed):
    random = Choices(seed)
    m, mode = ModelBuilder(random.one_of(11, 13, 19)), random.one_of("nearest", "linear", "cubic")
    mappings = MAPPINGS + ["half_pixel_symmetric"] * (m.opset == 19)
    options = {
        "coordinate_transformation_mode": random.one_of(*mappings),
        "nearest_mode": random.one_of(*ROUNDINGS),
        "cubic_coeff_a": random.one_of(-0.5, -0.75),
        "exclude_outside": random.one_of(0, int(mode == "cubic")),
    }
    factors = [random.one_of(0.5, 0.6, 0.7, 1, 4 / 3, 1.5, 2, 3) for _ in range(2)]
    scales, sizes = np.float32([1, 1, *factors]), np.array([2, 3, *random.integers(1, 25, 2)])
    name, value = random.one_of(("scales", scales), ("sizes", sizes))
    given = random.one_of({}, {name: value})
    target, nothing = m.input(name, [4], value.dtype) if given else value, np.float32([])
    operands = [target] if name == "scales" else [nothing, target]
    y = m.Resize(m.input("x", IMAGE), nothing, *operands, mode=mode, **options)
    agree(m.build(y), *({"x": normal(2, 3, *random.integers(4, 12, 2))} | given for _ in range(2)))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("opset", [7, 9, 10])
def test_the_forms_before_opset_11(opset, mode):
    m, scales = ModelBuilder(opset), [1.0, 1.0, 2.0 if opset < 10 else 0.6, 2.5]
    x, kind = m.input("x", IMAGE), "Upsample" if opset < 10 else "Resize"
    y = (
        m.Upsample(x, scales=scales, mode=mode)
        if opset == 7
        else m.node(kind, x, scales, mode=mode)
    )
    agree(m.build(y), {"x": normal(1, 3, 9, 7)})


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing(mode):
    m = ModelBuilder(18)
    y = m.Resize(m.input("x", IMAGE), "", "", [7, 30], axes=[2, 3], mode=mode, antialias=1)
    agree(m.build(y), {"x": normal(1, 3, 40, 21)}, {"x": normal(2, 3, 9, 50)})


def test_a_crop_that_reaches_outside():
    m, region = ModelBuilder(19), [0.2, -0.3, 0.7, 1.2]
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 3.0}
    y = m.Resize(m.input("x", IMAGE), region, "", [5, 14], axes=[2, 3], mode="linear", **options)
    agree(m.build(y), {"x": normal(2, 3, 9, 11)})


def test_whole_number_upsampling_is_a_view():
    m = ModelBuilder()
    graph = npu.compile(m.build(m.Resize(m.input("x", IMAGE), "", [1.0, 1.0, 2.0, 3.0]))).graph
    assert all(isinstance(node.op, Input | View) for node in graph.nodes)


def test_simple_scales_need_no_measuring():
    m = ModelBuilder()
    y = m.Resize(m.input("x", IMAGE), "", [1.0, 1.0, 0.5, 1.25], mode="linear")
    assert npu.compile(m.build(y)).graph.is_straight_line


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_coordinates_beyond_fp16s_whole_numbers(mode):
    m = ModelBuilder()
    y = m.Resize(m.input("x", IMAGE), "", [1.0, 1.0, 1.5, 1.7], mode=mode)
    agree(m.build(y), {"x": normal(1, 3, 40, 5000)}, precision="fp16")


@pytest.mark.parametrize("scale", [0, -2, np.nan])
def test_a_bad_scale_in_data_is_an_error(scale):
    m = ModelBuilder()
    session = npu.InferenceSession(m.build(m.Resize(m.input("x", [4]), "", m.input("by", [1]))))
    with pytest.raises(npu.NpuError, match="scales must be positive"):
        session.run(None, {"x": normal(4), "by": np.float32([scale])})


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_spatial_transformer(mode, padding):
    m, aligned = ModelBuilder(20), int(mode == "linear")
    x = m.input("x", IMAGE)
    grid = m.AffineGrid(m.input("theta", ["batch", 2, 3]), m.Shape(x), align_corners=aligned)
    y = m.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=aligned)
    agree(m.build(y), {"x": normal(2, 3, 20, 31), "theta": normal(2, 2, 3)}, precision="fp16")


@pytest.mark.parametrize(("opset", "ratio"), [(10, 0), (10, 2), (16, 0), (16, 3)])
def test_regions_of_interest(opset, ratio):
    m = ModelBuilder(opset)
    operands = m.input("x", IMAGE), m.input("boxes", ["n", 4]), m.input("items", ["n"], np.int64)
    y = m.RoiAlign(*operands, output_height=3, output_width=2, sampling_ratio=ratio)
    boxes = np.float32([[0, 0, 9, 11], [2.5, 1, 3, 7.2], [-3, -2, 20, 5], [4, 4, 4, 4]])
    feeds = {"x": normal(2, 3, 12, 10), "boxes": boxes, "items": np.array([1, 0, 1, 0])}
    agree(m.build(y), feeds, feeds | {"boxes": boxes[:0], "items": feeds["items"][:0]})


def test_the_maxima_of_regions():
    m = ModelBuilder()
    operands = m.input("x", IMAGE), m.input("boxes", ["n", 5])
    y = m.MaxRoiPool(*operands, pooled_shape=[3, 2], spatial_scale=0.5)
    boxes = np.float32([[1, 0, 0, 19, 23], [0, 5, 1, 6, 15], [1, -9, -3, 40, 9], [0, 50, 8, 60, 8]])
    agree(m.build(y), {"x": normal(2, 3, 12, 10), "boxes": boxes})


def test_deformable_convolution_in_groups():
    m = ModelBuilder(22)
    feeds = {"x": normal(2, 12, 9, 8), "by": normal(2, 36, 5, 6), "mask": normal(2, 18, 5, 6)}
    x, by, mask = (m.input(name, ["batch", *each.shape[1:]]) for name, each in feeds.items())
    options = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 0]}
    y = m.DeformConv(x, normal(4, 6, 3, 2), by, normal(4), mask, group=2, offset_group=3, **options)
    agree(m.build(y), feeds)


def test_sizes_that_an_exporter_computes_in_floats():
    m = ModelBuilder(11)
    x, nothing = m.input("x", IMAGE), np.float32([])
    space = m.Mul(m.Cast(m.Slice(m.Shape(x), [2], [4]), to=1), 1.3)
    sizes = m.Concat(m.Slice(m.Shape(x), [0], [2]), m.Cast(m.Floor(space), to=7), axis=0)
    model = m.build(m.Resize(x, nothing, nothing, sizes, mode="linear"))
    agree(model, {"x": normal(2, 3, 10, 7)}, {"x": normal(1, 3, 5, 30)}, precision="fp16")
