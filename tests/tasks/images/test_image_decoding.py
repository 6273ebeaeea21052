import base64
import subprocess
import sys

import numpy as np
import pytest

from npu.errors import InputError
from npu.tasks.images.decoding import decode_base64_image, decode_image
from tests.support.images import bad_files, picture, saved

BAD = bad_files()
# The libraries find these faults, so memory has been reserved by then.
FOUND_LATE = {
    *("PNG with a bad filter", "PNG of one long text", "JPEG with no tables"),
    *("WebP of noise", "WebP that lies"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_and_mostly_before_any_memory_is_taken(name):
    (file, message), reserved = BAD[name], []
    with pytest.raises(InputError, match=message):
        decode_image(file, lambda *sizes: reserved.append(sizes))
    assert bool(reserved) == (name in FOUND_LATE)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_file_that_is_cut_anywhere_is_refused(kind):
    file = saved(picture(9, 7), kind)
    for length in range(len(file) - 4 * (kind == "PNG")):  # Its last checksum covers nothing.
        with pytest.raises(InputError):
            decode_image(file[:length], lambda *_: None)


@pytest.mark.parametrize(
    "encode",
    [
        base64.b64encode,
        lambda file: base64.urlsafe_b64encode(file).rstrip(b"="),
        lambda file: base64.encodebytes(file).replace(b"\n", b"\r\n"),
    ],
)
def test_base64_is_read_as_tools_write_it(encode):
    for extra in range(3):
        text = encode(saved(picture()) + bytes(extra))
        np.testing.assert_array_equal(decode_base64_image(text, lambda *_: None).pixels, picture())


def test_a_decoding_process_needs_neither_onnx_nor_llvm():
    code = (
        "import sys, serving.workers.__main__, serving.workers.confinement, "
        "npu.tasks.images.decoding; print({'onnx', 'llvmlite', 'aiohttp'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
