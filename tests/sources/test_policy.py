import hashlib
import os
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu.compiler.options import CompileOptions
from npu.errors import InputError, ModelError
from npu.sources.policy import Prefix, SourcePolicy, parse_tokens
from npu.sources.resolve import fetched
from serving.models.compile_cache import compiled_file
from serving.repository.spec import Source
from tests.sources.test_downloads import MODEL, WEIGHTS, with_weights_in


def allowing(*prefixes, **others):
    return SourcePolicy(tuple(map(Prefix.parse, prefixes)), **others)


def fetch(address, policy):
    with fetched(address, policy=policy) as bundle:
        return bundle.graph_path.read_bytes()


@pytest.mark.parametrize(
    ("prefix", "source"),
    [
        ("https://a.example/m", "https://A.example:443/%6d/x.onnx?next=../y"),
        ("https://a.example/", "https://a.example/x.onnx"),
        ("https://", "https://a.example:8443/x.onnx"),
        ("hf://acme/", "hf://acme/tiny"),
        ("hf://acme/tiny", "hf://acme/tiny@v1"),
        ("hf://acme/tiny/onnx", "hf://acme/tiny@refs/pr/3/onnx/x.onnx"),
        ("hf://acme/tiny@v1", "hf://acme/tiny@v1/x.onnx"),
        ("hf://acme/tiny@main", "hf://acme/tiny"),
        ("s3://bucket/x.onnx", "s3://bucket/x.onnx"),
        ("/models", "/models/x.onnx"),
    ],
)
def test_a_prefix_covers_what_is_below_it(prefix, source):
    assert Prefix.parse(prefix).covers(source)


@pytest.mark.parametrize(
    "source",
    [
        "https://a.example.b.example/m/x",
        "https://a.example@b.example/m/x",
        "https://b.example\\@a.example/m/x",
        "https://a.example:444/m/x",
        "https://a.example:0/m/x",
        "https://a.example/m2/x",
        "https://a.example/m%2Fx",
        "https://a.example/m/..;/x",
        "https://a.exam\tple/m/x",
        "http://a.example/m/x",
        "hf://acme2/tiny",
        "hf://acme/../other/tiny",
        "s3://acme/x",
        "/models/../x",
        "models/x",
    ],
)
def test_a_look_alike_is_refused(source):
    with pytest.raises(ModelError, match="not an allowed source"):
        allowing("https://a.example/m", "hf://acme", "/models").check(source)


@pytest.mark.parametrize("rest", ["", "@v2", "@v10", "2@v1", "/x@v1", "@v1%2Fx", "@v1/../x"])
def test_a_prefix_with_a_revision_covers_no_other(rest):
    assert not Prefix.parse("hf://acme/tiny@v1").covers(f"hf://acme/tiny{rest}")


@given(st.data())
def test_no_spelling_of_the_parent_folder_is_covered(data):
    dot = st.sampled_from([".", "%2e", "%2E", "%252e"])
    slash = st.sampled_from(["/", "\\", "%2f", "%5C", "%252F"])
    climb = "".join(map(data.draw, (slash, dot, dot, slash)))
    assert not Prefix.parse("https://a.example/m").covers(f"https://a.example/m/x{climb}y")


@pytest.mark.parametrize("prefix", ["", "a.example", "http://a.example", "https://a.example/?x"])
def test_a_bad_prefix_is_refused(prefix):
    with pytest.raises(InputError, match="expected an absolute path"):
        Prefix.parse(prefix)


def test_a_link_does_not_lead_out_of_an_allowed_folder(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/link").symlink_to(tmp_path)
    assert not Prefix.parse(f"{tmp_path}/models").covers(f"{tmp_path}/models/link/x.onnx")


def test_each_redirect_must_be_allowed_and_gets_only_its_own_token(web):
    web.files["/private/m"] = lambda handler: handler.answer(302, Location="/public/m")
    web.files["/public/m"] = MODEL
    with pytest.raises(ModelError, match=r"it redirects, and .*/public/m is not an allowed"):
        fetch(f"{web.url}/private/m", allowing(f"{web.url}/private"))
    assert len(web.requests) == 1
    policy = allowing(web.url, tokens=parse_tokens(f"{web.url}/private  t0ken\r\n"))
    assert fetch(f"{web.url}/private/m", policy) == MODEL
    assert [each["Authorization"] for each in web.requests[1:]] == ["Bearer t0ken", None]


def test_an_address_with_two_tokens_is_refused_without_showing_them():
    with pytest.raises(InputError, match=r"^line 2: an earlier line gives this address another"):
        parse_tokens("https://a.example/m one\nhttps://A.example:443/m/ two")


def test_external_data_must_be_allowed(web):
    web.files |= {"/m.onnx": with_weights_in("table"), "/table": WEIGHTS}
    with pytest.raises(ModelError, match="/table is not an allowed source"):
        fetch(f"{web.url}/m.onnx", allowing(f"{web.url}/m.onnx"))


def test_a_private_authority_is_trusted_only_if_given(web, monkeypatch):
    web.files["/m"] = MODEL
    authority = Path(os.environ["SSL_CERT_FILE"]).read_text()
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(ModelError, match="CERTIFICATE_VERIFY_FAILED"):
        fetch(f"{web.url}/m", SourcePolicy())
    assert fetch(f"{web.url}/m", SourcePolicy(authority=authority)) == MODEL


def test_the_cache_does_not_answer_for_a_source_that_is_not_allowed(web, tmp_path):
    web.files["/m"] = MODEL
    source = Source(f"{web.url}/m", hashlib.sha256(MODEL).hexdigest())
    compiled_file(source, CompileOptions(), tmp_path)
    with pytest.raises(ModelError, match="not an allowed source"):
        compiled_file(replace(source, policy=allowing("builtin://")), CompileOptions(), tmp_path)
