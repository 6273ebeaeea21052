"""What a preprocessor_config.json asks for, with the defaults of transformers' image processors."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Any, NamedTuple

import msgspec

from npu.errors import ModelError, plain, quoted

MAX_OUTPUT_SIDE = 2048

_CLIP = {
    "size": 224,
    "default_to_square": False,
    "do_center_crop": True,
    "do_convert_rgb": True,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_MOBILENET = {"size": 256, "default_to_square": False, "do_center_crop": True, "resample": 2}
# The settings in which each differs from `_File`.
PROCESSORS: dict[str, dict[str, Any]] = {
    "Beit": {},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 224 / 256},
    "DeiT": {"size": 256, "do_center_crop": True},
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "Siglip": {
        "size": {"height": 224, "width": 224},
        "default_to_square": False,
        "do_convert_rgb": True,
    },
    "ViT": {"resample": 2},
}
# For the oldest files, which name no processor: by the `model_type` of config.json.
MODEL_TYPES = {
    **dict.fromkeys(("convnext", "convnextv2", "cvt", "regnet", "resnet"), "ConvNext"),
    **dict.fromkeys(("swin", "swinv2", "vit"), "ViT"),
    "beit": "Beit",
    "bit": "Bit",
    "clip": "CLIP",
    "deit": "DeiT",
    "dinov2": "Bit",
}
_NAME_KEYS = ("image_processor_type", "feature_extractor_type")
_NAME_SUFFIX = re.compile(r"(FeatureExtractor|ImageProcessor(Fast|Pil)?)$")
# These change no pixel: some are for segmentation maps, and others for Python.
_IGNORED = {
    *_NAME_KEYS,
    *("do_reduce_labels", "reduce_labels", "processor_class", "return_tensors"),
    *("_processor_class", "_valid_processor_keys", "device", "disable_grouping"),
}
_NEUTRAL = {"data_format": "channels_first", "do_pad": False, "use_square_size": False}
# From this size, ConvNext's processor squashes an image to a square, and does not crop it.
_CONVNEXT_SQUASHES = 384


class Filter(IntEnum):
    """The values are Pillow's."""

    NEAREST = 0
    LANCZOS = 1
    BILINEAR = 2
    BICUBIC = 3


class Size(NamedTuple):
    height: int
    width: int


@dataclass(frozen=True)
class ImageSettings:
    """An image is resized, if at all, to a size or to a shortest edge. Its centre is the `crop`."""

    resize: Size | int | None
    crop: Size
    filter: Filter
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # `load_image` has dropped any alpha, so all that `do_convert_rgb` does is to make a PNG's
    # transparent colour white.
    whitens: bool = False


_Side = Annotated[int, msgspec.Meta(ge=1, le=MAX_OUTPUT_SIDE)]
_Number = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]
# Not tuples: with those in such unions, msgspec crashes the garbage collector.
_Pair = Annotated[list[_Side], msgspec.Meta(min_length=2, max_length=2)]
_Triple = Annotated[list[_Number], msgspec.Meta(min_length=3, max_length=3)]


class _Sides(msgspec.Struct, forbid_unknown_fields=True):
    height: _Side | None = None
    width: _Side | None = None
    shortest_edge: _Side | None = None


class _File(msgspec.Struct):
    do_convert_rgb: bool = False
    do_resize: bool = True
    size: _Side | _Pair | _Sides = 224
    default_to_square: bool = True
    resample: int = Filter.BICUBIC
    crop_pct: Annotated[float, msgspec.Meta(ge=0.1, le=1)] | None = None
    do_center_crop: bool = False
    crop_size: _Side | _Pair | _Sides = 224
    do_rescale: bool = True
    rescale_factor: _Number = 1 / 255
    do_normalize: bool = True
    image_mean: _Number | _Triple = 0.5
    image_std: _Number | _Triple = 0.5


SETTING_NAMES = (_NAME_KEYS[0], *_File.__struct_fields__)


def image_settings(config: Mapping[str, Any], model_type: object = None) -> ImageSettings:
    """`config` is the file's object. Raises ModelError, which names what is not supported."""
    defaults = PROCESSORS[_processor(config, model_type)]
    given = {key: _without_nulls(x) for key, x in config.items() if x is not None}
    known = {*_File.__struct_fields__, *_IGNORED} - ({"crop_pct"} - defaults.keys())
    for key, value in given.items():
        if key not in known and _NEUTRAL.get(key) != value:
            raise ModelError(f"the setting {quoted(key[:80])} is not supported")
    try:
        file = msgspec.convert(defaults | given, _File)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise ModelError(plain(str(error).replace("$.", "")[:200])) from None
    if file.resample not in tuple(Filter):
        supported = ", ".join(f"{each.value} ({each.name.lower()})" for each in Filter)
        raise ModelError(f"resample {file.resample} is not supported; it may be {supported}")
    mean, std = (file.image_mean, file.image_std) if file.do_normalize else (0.0, 1.0)
    means, stds = (tuple(x) if isinstance(x, list) else (x,) * 3 for x in (mean, std))
    if 0 in stds:
        raise ModelError("image_std must not be 0")
    scale = file.rescale_factor if file.do_rescale else 1.0
    return ImageSettings(
        *_sizes(file), Filter(file.resample), scale, means, stds, file.do_convert_rgb
    )


def _processor(config: Mapping[str, Any], model_type: object) -> str:
    supported = f"it may be {', '.join(f'{each}ImageProcessor' for each in PROCESSORS)}"
    for key in _NAME_KEYS:
        if (name := config.get(key)) is not None:
            if (stem := _NAME_SUFFIX.sub("", str(name))) not in PROCESSORS:
                raise ModelError(f"{key} {json.dumps(name)[:80]} is not supported; {supported}")
            return stem
    if str(model_type) not in MODEL_TYPES:
        raise ModelError(f"image_processor_type is missing; {supported}")
    return MODEL_TYPES[str(model_type)]


def _without_nulls(value: object) -> object:
    return {k: x for k, x in value.items() if x is not None} if isinstance(value, dict) else value


def _sizes(file: _File) -> tuple[Size | int | None, Size]:
    resize = _size("size", file.size, file.default_to_square) if file.do_resize else None
    crop = resize
    if file.crop_pct and resize:
        if not isinstance(resize, int):
            raise ModelError("size must have a shortest_edge")
        if file.do_center_crop:
            raise ModelError("do_center_crop is not supported beside crop_pct")
        crop = Size(resize, resize)
        resize = int(resize / file.crop_pct) if resize < _CONVNEXT_SQUASHES else crop
    elif file.do_center_crop:
        crop = _size("crop_size", file.crop_size, is_square=True)
    if not isinstance(crop, Size):
        raise ModelError(
            "it gives images of varying sizes, which is not supported; give size a height and a "
            "width, or set do_center_crop with such a crop_size"
        )
    return resize, crop


def _size(name: str, size: int | list[int] | _Sides, is_square: bool) -> Size | int:
    match size:
        case int():
            return Size(size, size) if is_square else size
        case (height, width) | _Sides(int(height), int(width), None):
            return Size(height, width)
        case _Sides(None, None, int(edge)):
            return edge
    raise ModelError(f"{name} must have a height and a width, or a shortest_edge")
