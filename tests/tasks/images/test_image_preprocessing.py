"""The card's programs give the very bytes of Pillow, and the numbers of transformers."""

import io
from functools import cache

import numpy as np
import pytest
from PIL import Image

from npu.errors import ModelError
from npu.isa.dtypes import DType
from npu.runtime.load import loader
from npu.tasks.images import preprocessor
from npu.tasks.images.decoding import decode_image
from npu.tasks.images.headers import MAX_SIDE
from npu.tasks.images.preprocessor import Preprocessor, compile_preprocessing
from npu.tasks.images.settings import (
    MODEL_TYPES,
    PROCESSORS,
    Filter,
    ImageSettings,
    Size,
    image_settings,
)
from tests.support.images import good_files, picture, saved, upright

GOOD = good_files()
SIZE = Size(21, 34)


@cache
def loaded(settings):
    load = loader(1, 1, "jit", strict_fp16=False)
    models = {k: load(x) for k, x in compile_preprocessing(settings, DType.FP32).items()}
    for each in models.values():
        each.warm()
    return Preprocessor(settings, models)


@pytest.fixture(autouse=True, scope="module")
def _unloading():
    yield
    loaded.cache_clear()


def in_bytes(kind=Filter.BICUBIC, resize=SIZE, crop=SIZE):
    return loaded(ImageSettings(resize, crop, kind, 1, (0, 0, 0), (1, 1, 1)))


def run(card, file):
    return card.run(decode_image(file, lambda *_: None))


def check(card, file):
    (height, width), crop = card.settings.resize, card.settings.crop
    left, top = (width - crop.width) // 2, (height - crop.height) // 2
    resized = upright(file).resize((width, height), card.settings.filter)
    expected = resized.crop((left, top, left + crop.width, top + crop.height))
    np.testing.assert_array_equal(run(card, file).transpose(1, 2, 0), expected)


def random_files(seed, count, longest=500):
    rng = np.random.default_rng(seed)
    for number in range(count):
        width, height = (longest ** rng.random(2)).astype(int)
        yield saved(picture(width, height, number), orientation=1 + number % 8, compress_level=0)


@pytest.mark.parametrize("name", GOOD)
def test_every_kind_of_file_gives_the_colours_of_pillow(name):
    check(in_bytes(), GOOD[name])


@pytest.mark.parametrize("kind", Filter)
def test_any_size_and_orientation_gives_the_bytes_of_pillow_with_no_compilation(kind, monkeypatch):
    card = in_bytes(kind)
    for each in card.models.values():
        monkeypatch.setattr(each.programs, "_make", None)
    sizes = [(1, 1), SIZE[::-1], (68, 42), (MAX_SIDE, 2), (1, MAX_SIDE)]
    edges = [saved(picture(*size, mode=x)) for size in sizes for x in ("RGB", "L", "I;16")]
    for file in (*edges, saved(picture(1, 1, mode="CMYK"), "JPEG"), *random_files(kind, 64)):
        check(card, file)


@pytest.mark.parametrize("kind", [Filter.NEAREST, Filter.LANCZOS])
@pytest.mark.parametrize("resize", [Size(40, 9), Size(2, 35), Size(1, 1)])
def test_a_crop_is_central_and_padded_with_black(kind, resize):
    for file in random_files(7, 16):
        check(in_bytes(kind, resize), file)


def test_strips_leave_no_seams(monkeypatch):
    monkeypatch.setattr(preprocessor, "_STRIP_PIXELS", 1000)
    for file in (GOOD["JPEG CMYK"], GOOD["PNG P"], *random_files(8, 8, longest=200)):
        check(in_bytes(), file)


def test_every_ink_gives_the_colour_of_pillow():
    ink, black = np.indices((256, 256), np.uint8)
    inks = np.stack([ink, ink[::-1], ink // 2, black], -1)
    expected = Image.frombytes("CMYK", (256, 256), inks).convert("RGB")
    np.testing.assert_array_equal(
        in_bytes().models["cmyk"].run({"pixels": inks})["pixels"], expected
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"image_processor_type": "DetrImageProcessor"}, '"DetrImageProcessor" is not supported'),
        ({"image_processor_type": None}, "image_processor_type is missing"),
        ({"do_flip_channel_order": True}, '"do_flip_channel_order" is not supported'),
        ({"do_pad": True}, '"do_pad" is not supported'),
        ({"crop_pct": 0.9}, '"crop_pct" is not supported'),
        ({"resample": 4}, "resample 4 is not supported"),
        ({"size": {"shortest_edge": 9, "longest_edge": 20}}, "longest_edge"),
        ({"size": {"height": 9}}, "size must have a height and a width"),
        ({"size": {"shortest_edge": 9}}, "varying sizes"),
        ({"do_resize": False}, "varying sizes"),
        ({"size": 10**6}, "2048.*size"),
        ({"image_mean": [0.5]}, "image_mean"),
        ({"image_std": [1, 0, 1]}, "image_std must not be 0"),
        ({"rescale_factor": float("nan")}, "rescale_factor"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(config, message):
    with pytest.raises(ModelError, match=message):
        image_settings({"image_processor_type": "ViTImageProcessor"} | config)


@pytest.mark.model
@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize(
    ("name", "config"),
    [
        *((name, {}) for name in PROCESSORS),
        *((name, {"size": 48}) for name in PROCESSORS if name != "Siglip"),
        ("ConvNext", {"size": {"shortest_edge": 50}, "crop_pct": 0.95, "resample": 1}),
        ("Bit", {"size": {"shortest_edge": 40}, "crop_size": 33, "resample": 0}),
        ("DeiT", {"do_resize": False, "crop_size": {"height": 31, "width": 44}}),
        ("ViT", {"size": [20, 30], "do_rescale": False, "image_mean": 9, "image_std": [1, 2, 3]}),
        (
            "ViT",
            {"size": 20, "do_normalize": False, "rescale_factor": 0.01, "do_convert_rgb": True},
        ),
    ],
)
def test_pixel_values_are_those_of_transformers(name, config):
    import transformers
    from transformers.image_utils import load_image

    reference = getattr(transformers, f"{name}ImageProcessorPil")(**config)
    settings = image_settings({"feature_extractor_type": f"{name}FeatureExtractor", **config})
    assert image_settings(reference.to_dict()) == settings
    files = [*random_files(9, 8, longest=90), *(GOOD.values() if name == "Bit" else ())]
    for file in files:
        (expected,) = reference(load_image(Image.open(io.BytesIO(file)))).pixel_values
        np.testing.assert_array_equal(run(loaded(settings), file), expected)
    loaded.cache_clear()


@pytest.mark.model
def test_a_file_that_names_no_processor_gets_that_of_its_model_type():
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    expected = {each: IMAGE_PROCESSOR_MAPPING_NAMES[each]["pil"] for each in MODEL_TYPES}
    assert {k: f"{x}ImageProcessorPil" for k, x in MODEL_TYPES.items()} == expected
