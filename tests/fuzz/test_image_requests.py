"""Spoils image files, their requests and their settings. Each must be read or refused by name."""

import base64
import gc
import json
import struct

import httpx
import numpy as np
from hypothesis import strategies as st

from npu.errors import InputError, ModelError
from npu.hardware.state.node import create_cards
from npu.isa.dtypes import DType
from npu.runtime.load import loader
from npu.tasks.images.decoding import decode_image
from npu.tasks.images.preprocessor import Preprocessor, compile_preprocessing
from npu.tasks.images.settings import PROCESSORS, SETTING_NAMES, image_settings
from tests.support import images
from tests.support.daemons import serve
from tests.support.mutations import edits, spoiled

_FILES = list(images.good_files().values())
_FILE_EDITS = edits([b"\xff\xda", b"\xff\xd9", b"\xff\xc2", b"IDAT", b"tRNS", b"\x7f\xff"], 200)
_SCALARS = st.sampled_from(
    [None, True, False, 0, 1, 3, 40, -1, 10**30, 0.5, 1e999, "", "1", "\ud800"]
)
_VALUES = st.recursive(
    _SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["height", "width", "shortest_edge", "\ud800"]), inner)
    ),
    max_leaves=4,
)


def with_checksums(file):
    """Or nearly every spoiled PNG would stop at one."""
    mended, position = file[:8], 8
    while file.startswith(b"\x89PNG") and position + 8 <= len(file):
        length, kind = struct.unpack_from(">I4s", file, position)
        mended += images.chunk(kind, file[position + 8 : position + 8 + length])
        position += 12 + length
    return mended + file[position:]


def test_image_files(fuzz):
    settings, load = image_settings(images.PREPROCESSOR), loader(1, 1, "jit", strict_fp16=False)
    models = compile_preprocessing(settings, DType.FP32)
    card = Preprocessor(settings, {name: load(each) for name, each in models.items()})

    def case(values):
        file, reserved = with_checksums(spoiled(*values)), []
        try:
            image = decode_image(file, lambda size, _: reserved.append(size))
        except InputError:
            return "refused late" if reserved else "refused early"
        assert image.pixels.nbytes <= reserved[0]
        # The reference resizes all of a long image, not only its centre.
        if max(image.pixels.shape[:2]) < 1000 * min(image.pixels.shape[:2]):
            np.testing.assert_allclose(card.run(image), images.pixel_values(file), atol=1e-6)
        return "decoded"

    reached = fuzz(case, st.tuples(st.sampled_from(_FILES), _FILE_EDITS), quick=200)
    assert set(reached) == {"decoded", "refused early", "refused late"}


def test_image_settings(fuzz):
    def case(values):
        name, config = values
        try:
            settings = image_settings({"image_processor_type": name} | config)
        except ModelError as error:
            str(error).encode()
            return "refused"
        assert min(settings.crop) > 0
        assert np.isfinite([settings.scale, *settings.mean, *settings.std]).all()
        return "read"

    config = st.dictionaries(st.sampled_from([*SETTING_NAMES, "\ud800"]), _VALUES, max_size=2)
    reached = fuzz(case, st.tuples(st.sampled_from(list(PROCESSORS)), config), quick=300)
    gc.collect()  # Some of msgspec's types crash here.
    assert set(reached) == {"read", "refused"}


def test_image_requests(fuzz, tmp_path):
    text = base64.b64encode(file := images.saved(images.picture(3, 2))).decode()
    texts = st.sampled_from([text, f"data:image/png;base64,{text}", "data:,", "a:", "=", "é"])
    names = st.sampled_from(["input", "file", "top_k", "raw_scores", "use_activation", "model"])
    fields = st.dictionaries(names, _VALUES | texts | st.lists(texts, max_size=2), max_size=2)

    def case(values):
        is_form, given, changes = values
        if is_form:
            data = {"model": "pets"} | {name: json.dumps(x) for name, x in given.items()}
            headers = {"Content-Type": "multipart/form-data; boundary=edge"}
            body = httpx.Request(
                "POST", "/", data=data, files={"file": file}, headers=headers
            ).read()
        else:
            headers, body = {}, json.dumps({"model": "pets", "input": text} | given).encode()
        reply = client.post("/classify", content=spoiled(body, changes), headers=headers)
        assert reply.status_code in (200, 400, 404), reply.text
        assert ("data" if reply.is_success else "error") in reply.json()
        return "answered" if reply.is_success else "refused"

    create_cards(tmp_path / "cards", 1)
    folder = images.write_classifier(tmp_path / "pets")
    with (
        serve(folder, "--threads=1", STC_STATE_DIR=str(tmp_path / "cards")) as daemon,
        httpx.Client(base_url=f"http://{daemon.http_address}", timeout=60) as client,
    ):
        changes = st.just([]) | edits([b"\r\n--edge", b'"', b"[", b"\\u"], 60)
        reached = fuzz(case, st.tuples(st.booleans(), fields, changes), quick=200)
    assert set(reached) == {"answered", "refused"}
