"""The multipart parser, against httpx's encoder, on forms as other clients write them, fuzzed."""

import random

import httpx
import pytest

from npu.errors import InputError
from serving.api.http import multipart
from serving.api.http.multipart import read_form

TYPE = "multipart/form-data; boundary=b"
FIELD = b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n1\r\n'


def encoded(fields, content):
    request = httpx.Request("POST", "http://x", data=fields, files={"file": ('a"; b.wav', content)})
    return request.headers["Content-Type"], request.read()


def test_a_file_comes_back_whole_wherever_a_slice_of_the_search_ends():
    random_bytes = random.Random(0).randbytes(multipart._SLICE_BYTES)
    for short in range(0, 400, 3):
        content = random_bytes[short:] + b"\r\n--"
        model, file = read_form(*encoded({"model": "é"}, content))
        assert (model.name, model.text(), model.is_file) == ("model", "é", False)
        assert (file.name, file.data, file.is_file) == ("file", content, True)


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ('Multipart/Form-Data; charset=utf-8; Boundary="b"', FIELD + b"--b--"),
        (TYPE, b"a preamble\r\n" + FIELD + b"--b--\r\nan epilogue"),
        (TYPE, b"--b \r\ncontent-disposition:form-data;name=a\r\n\r\n\xef\xbb\xbf1\r\n--b--\r\n"),
    ],
)
def test_other_spellings_give_the_same_form(content_type, body):
    assert [(x.name, x.text()) for x in read_form(content_type, body)] == [("a", "1")]


def test_a_line_that_only_starts_like_the_boundary_is_data():
    (part,) = read_form(TYPE, FIELD + b"--bc\r\n--b--")
    assert part.data == b"1\r\n--bc"


@pytest.mark.parametrize(
    ("content_type", "body", "message"),
    [
        ("application/json", b"{}", "multipart/form-data, got"),
        ("multipart/form-data", FIELD + b"--b--", "no valid boundary"),
        (TYPE, FIELD, "truncated"),
        (TYPE, b"", "truncated"),
        (TYPE, FIELD * (multipart.MAX_PARTS + 1) + b"--b--", "at most 64 fields"),
        (TYPE, FIELD.replace(b'"a"', b"a" * 5000) + b"--b--", "blank line"),
        (TYPE, FIELD.replace(b"name", b"filename") + b"--b--", "no name"),
        (
            TYPE,
            FIELD.replace(b'"\r', b'"\r\nContent-Transfer-Encoding: base64\r') + b"--b--",
            "no C",
        ),
        (TYPE, FIELD.replace(b"1", b"\xff") + b"--b--", "UTF-8"),
        (TYPE, FIELD.replace(b"1", b"1" * 70_000) + b"--b--", "at most 65536 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_form_is_refused(content_type, body, message):
    with pytest.raises(InputError, match=message):
        [each.text() for each in read_form(content_type, body)]
