import sys
import time
from unittest.mock import Mock
from urllib.parse import quote, urlsplit

import onnx
import pytest

from npu.errors import ModelError
from npu.runtime.loading.models import open_model
from npu.sources.downloads import download_model
from npu.sources.resolve import fetched
from npu.sources.transfers import Limits
from tests.support.file_servers import s3_server
from tests.support.serving import models

ATTEMPTS = Limits.attempts
MODEL = models.lookup().SerializeToString()
WEIGHTS = models.TABLE.tobytes()


@pytest.fixture
def s3(monkeypatch):
    with s3_server(monkeypatch) as server:
        yield server


@pytest.fixture(params=["web", "s3"])
def store(request):
    return request.getfixturevalue(request.param)


def with_weights_in(location):
    model = models.lookup()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


def assert_is_lookup(source):
    assert open_model(source).weights.tobytes() == open_model(MODEL).weights.tobytes()


def test_a_download_lasts_as_long_as_it_is_used(store, tmp_path):
    store.files["/models/m.onnx"] = MODEL
    with fetched(f"{store.url}/models/m.onnx", tmp_path) as bundle:
        assert bundle.graph_path.read_bytes() == MODEL
    assert not list(tmp_path.iterdir())


def test_external_data_is_downloaded_from_beside_the_model(store):
    store.files["/models/v1/m.onnx"] = with_weights_in("data/the table")
    store.files["/models/v1/data/the%20table"] = WEIGHTS
    assert_is_lookup(f"{store.url}/models/v1/m.onnx")


def test_a_missing_file_is_named(store):
    with pytest.raises(ModelError, match=r"/models/m.onnx: cannot download it: .*(404|NoSuchKey)"):
        open_model(f"{store.url}/models/m.onnx")


def cut_short(reply):
    reply.answer(200, MODEL[:9], **{"Content-Length": len(MODEL)})


def in_turn(*answers):
    """Those answers, and then the model."""
    pending = iter(answers)
    return lambda reply: next(pending, lambda reply: reply.answer(200, MODEL))(reply)


def test_a_download_that_is_always_cut_short_leaves_no_file(store, tmp_path):
    store.files["/models/m.onnx"] = cut_short
    with pytest.raises(ModelError, match="cannot download it"):
        download_model(f"{store.url}/models/m.onnx", tmp_path, Limits(retry_delay_s=0))
    assert not list(tmp_path.iterdir())
    assert len(store.requests) == ATTEMPTS


def test_a_download_that_breaks_is_begun_again(store, tmp_path):
    store.files["/models/m.onnx"] = in_turn(cut_short, cut_short)
    limits = Limits(size_bytes=len(MODEL), retry_delay_s=0)
    assert download_model(f"{store.url}/models/m.onnx", tmp_path, limits).read_bytes() == MODEL


def in_pieces(contents, piece_bytes, etag='"1"'):
    """It honours Range but not If-Range, and hangs up after one piece."""

    def answer(reply):
        start = int(reply.headers.get("Range", "0").removeprefix("bytes=").rstrip("-"))
        if start >= len(contents):
            return reply.answer(416, b"<Error><Code>InvalidRange</Code></Error>")
        headers = {"ETag": etag, "Content-Length": len(contents) - start}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(contents) - 1}/{len(contents)}"
        return reply.answer(206 if start else 200, contents[start:][:piece_bytes], **headers)

    return answer


def download(store, folder, **limits):
    limits = Limits(retry_delay_s=0, **limits)
    return download_model(f"{store.url}/models/m.onnx", folder, limits).read_bytes()


def test_a_cut_download_resumes_for_as_long_as_it_gets_further(store, tmp_path):
    piece_bytes = len(MODEL) // (2 * ATTEMPTS)
    store.files["/models/m.onnx"] = in_pieces(MODEL, piece_bytes)
    assert download(store, tmp_path, size_bytes=len(MODEL)) == MODEL
    rests = [f"bytes={start}-" for start in range(piece_bytes, len(MODEL), piece_bytes)]
    assert [each["Range"] for each in store.requests] == [None, *rests]


def test_a_server_that_honours_if_range_sends_the_new_file_at_once(web, tmp_path):
    web.files["/models/m.onnx"] = in_turn(in_pieces(bytes(2 * len(MODEL)), len(MODEL) + 1))
    assert download(web, tmp_path) == MODEL
    assert [each["If-Range"] for each in web.requests] == [None, '"1"']


def part_of_model(content_range):
    return lambda reply: reply.answer(
        206, MODEL[:9], ETag='"1"', **{"Content-Range": content_range}
    )


@pytest.mark.parametrize(
    "second",
    [
        in_pieces(MODEL, len(MODEL), '"2"'),
        in_pieces(b"short", 5, '"2"'),
        part_of_model(f"bytes 0-8/{len(MODEL)}"),
        part_of_model(f"bytes 9-17/{len(MODEL)}"),
    ],
    ids=["replaced", "shortened", "another start", "another end"],
)
def test_only_the_rest_of_the_same_file_is_joined_to_its_start(store, tmp_path, second):
    store.files["/models/m.onnx"] = in_turn(in_pieces(bytes(len(MODEL)), 9), second)
    assert download(store, tmp_path) == MODEL
    assert [each["Range"] for each in store.requests] == [None, "bytes=9-", None]


def test_a_weak_etag_is_not_resumed_from(store, tmp_path):
    store.files["/models/m.onnx"] = in_turn(in_pieces(MODEL, 9, 'W/"1"'))
    assert download(store, tmp_path) == MODEL
    assert [each["Range"] for each in store.requests] == [None, None]


def test_a_download_that_gets_no_further_is_given_up(store, tmp_path):
    store.files["/models/m.onnx"] = in_turn(in_pieces(MODEL, 9), *[in_pieces(MODEL, 0)] * 9)
    with pytest.raises(ModelError, match="cannot download it"):
        download(store, tmp_path)
    assert len(store.requests) == ATTEMPTS


@pytest.mark.parametrize(
    ("answer", "pause_s"),
    [
        (lambda reply: reply.answer(503), 1),
        (lambda reply: reply.answer(429, **{"Retry-After": 7}), 7),
        (lambda reply: None, 1),
    ],
    ids=["503", "429", "hung up"],
)
def test_a_busy_server_is_asked_again(web, tmp_path, monkeypatch, answer, pause_s):
    clock = Mock(wraps=time, sleep=Mock())
    monkeypatch.setattr("npu.sources.downloads.time", clock)
    web.files["/m.onnx"] = in_turn(answer)
    assert download_model(f"{web.url}/m.onnx", tmp_path).read_bytes() == MODEL
    clock.sleep.assert_called_once_with(pause_s)


@pytest.mark.parametrize("status", [202, 204, 206, 403, 429])
def test_an_answer_that_is_not_the_file_and_will_not_soon_be_is_final(web, tmp_path, status):
    web.files["/m.onnx"] = in_turn(lambda reply: reply.answer(status, **{"Retry-After": 600}))
    with pytest.raises(ModelError, match=f"status {status}"):
        download_model(f"{web.url}/m.onnx", tmp_path)


def test_an_empty_file_is_no_model(store):
    store.files["/models/m.onnx"] = b""
    with pytest.raises(ModelError, match=r"m\.onnx: it is not an ONNX"):
        open_model(f"{store.url}/models/m.onnx")


def test_an_address_may_have_spaces_and_chinese(store):
    store.files[f"/models/{quote('我的 m.onnx')}"] = MODEL
    assert_is_lookup(f"{store.url}/models/我的 m.onnx")


def test_a_file_over_the_limit_is_refused_before_it_is_read(store, tmp_path):
    store.files["/models/m.onnx"] = lambda reply: reply.answer(200, **{"Content-Length": 1 << 40})
    with pytest.raises(ModelError, match=r"^cannot download it: it is over the limit"):
        download_model(f"{store.url}/models/m.onnx", tmp_path)


def test_the_size_limit_counts_external_data_too(store, tmp_path):
    store.files["/models/m.onnx"] = model = with_weights_in("table")
    store.files["/models/table"] = WEIGHTS
    with pytest.raises(ModelError, match=r'external data "table".*over the limit'):
        download_model(f"{store.url}/models/m.onnx", tmp_path, Limits(size_bytes=len(model) + 1))


def test_a_download_has_a_deadline(web, tmp_path):
    web.files["/m.onnx"] = MODEL
    with pytest.raises(ModelError, match="takes over 0 s"):
        download_model(f"{web.url}/m.onnx", tmp_path, Limits(total_s=0))


def test_a_silent_server_is_given_up_on(web, tmp_path):
    web.files["/m.onnx"] = lambda reply: reply.rfile.read(1)
    with pytest.raises(ModelError, match="timed out"):
        download_model(f"{web.url}/m.onnx", tmp_path, Limits(read_timeout_s=0.05, retry_delay_s=0))


@pytest.mark.slow
def test_a_download_that_stalls_is_begun_again(store, tmp_path):
    def stall(reply):
        cut_short(reply)
        reply.rfile.read(1)

    store.files["/models/m.onnx"] = in_turn(stall)
    limits = Limits(read_timeout_s=1, retry_delay_s=0)
    assert download_model(f"{store.url}/models/m.onnx", tmp_path, limits).read_bytes() == MODEL


def only_with(query, contents):
    return lambda reply: reply.answer(200 if urlsplit(reply.path).query == query else 403, contents)


def test_a_token_in_the_query_also_opens_the_external_data(web):
    web.files["/m.onnx"] = only_with("sig=a%2Fb", with_weights_in("table"))
    web.files["/table"] = only_with("sig=a%2Fb", WEIGHTS)
    assert_is_lookup(f"{web.url}/m.onnx?sig=a%2Fb")


def test_an_s3_version_is_that_of_the_model_alone(s3):
    s3.files["/models/m.onnx"] = only_with("versionId=a%2Fb.c", with_weights_in("table"))
    s3.files["/models/table"] = only_with("", WEIGHTS)
    assert_is_lookup("s3://models/m.onnx?versionId=a/b.c")


def test_a_request_names_this_program_and_its_query_stays_out_of_the_log(web, caplog):
    caplog.set_level("INFO")
    web.files["/m.onnx"] = MODEL
    assert_is_lookup(f"{web.url}/m.onnx?sig=secret")
    assert web.requests[0]["User-Agent"] == "stream-npu"
    assert "secret" not in caplog.text


def test_the_proxy_is_used_unless_the_host_is_exempt(web, s3, monkeypatch):
    web.files["/m.onnx"] = MODEL
    monkeypatch.setenv("https_proxy", f"127.0.0.1:{s3.server_port}")  # It refuses CONNECT.
    monkeypatch.setenv("no_proxy", "fd00::/8,127.0.0.1")
    assert_is_lookup(f"{web.url}/m.onnx")
    monkeypatch.setenv("no_proxy", "fd00::/8")
    with pytest.raises(ModelError, match="501"):
        open_model(f"{web.url}/m.onnx")


def test_the_body_of_a_redirect_is_not_read(web):
    endless = {"Location": "/m.onnx", "Content-Length": 1 << 40}
    web.files |= {"/old.onnx": lambda reply: reply.answer(302, **endless), "/m.onnx": MODEL}
    assert_is_lookup(f"{web.url}/old.onnx")


def test_a_redirect_to_https_is_followed(web):
    web.files["/old.onnx"] = lambda reply: reply.answer(302, Location="/m.onnx")
    web.files["/m.onnx"] = MODEL
    assert_is_lookup(f"{web.url}/old.onnx")


@pytest.mark.parametrize(("scheme", "message"), [("http", "not https://"), ("https", "status 302")])
def test_a_redirect_to_http_or_in_a_circle_is_refused(web, scheme, message):
    target = f"{scheme}://127.0.0.1:{web.server_port}/m.onnx"
    web.files["/m.onnx"] = lambda reply: reply.answer(302, Location=target)
    with pytest.raises(ModelError, match=message):
        open_model(f"{web.url}/m.onnx")


def test_an_untrusted_certificate_is_refused(web, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(ModelError, match="certificate verify failed"):
        open_model(f"{web.url}/m.onnx")


@pytest.mark.parametrize("form", ["{}/m.onnx?key=secret", "me:secret@{}/m.onnx", "{}/m?a secret"])
def test_errors_show_no_credentials(web, form):
    with pytest.raises(ModelError) as caught:
        open_model("https://" + form.format(f"127.0.0.1:{web.server_port}"))
    assert "secret" not in str(caught.value)


def test_requests_to_s3_are_signed(s3):
    s3.files["/models/m.onnx"] = MODEL
    assert_is_lookup("s3://models/m.onnx")
    assert "Credential=dummy/" in s3.requests[0]["Authorization"]


def test_without_credentials_a_public_bucket_is_read_and_a_private_one_explained(s3, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    s3.files |= {"/public/m.onnx": MODEL, "/private/m.onnx": lambda reply: reply.answer(403)}
    assert_is_lookup("s3://public/m.onnx")
    assert "Authorization" not in s3.requests[0]
    with pytest.raises(ModelError, match=r"403.*no AWS credentials were found"):
        open_model("s3://private/m.onnx")


def test_s3_without_boto3_says_what_to_install(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(ModelError, match="pip install boto3"):
        open_model("s3://models/m.onnx")


@pytest.mark.parametrize("location", ["../table", "/table", "data/../../table"])
def test_remote_external_data_may_not_leave_its_folder(web, location):
    web.files["/models/m.onnx"] = with_weights_in(location)
    with pytest.raises(ModelError, match="is outside its folder"):
        open_model(f"{web.url}/models/m.onnx")
    assert len(web.requests) == 1


@pytest.mark.parametrize("location", ["../table", "{outside}/table", "link", "folder_link/table"])
def test_local_external_data_may_not_leave_its_folder(tmp_path, location):
    (tmp_path / "table").write_bytes(WEIGHTS)
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to("../table")
    (folder / "folder_link").symlink_to("..")
    (folder / "m.onnx").write_bytes(with_weights_in(location.format(outside=tmp_path)))
    with pytest.raises(ModelError, match="is outside its folder"):
        open_model(folder / "m.onnx")


def test_external_data_may_be_a_link_that_stays_inside(tmp_path):
    (tmp_path / "..data").mkdir()
    for name, contents in {"m.onnx": with_weights_in("table"), "table": WEIGHTS}.items():
        (tmp_path / "..data" / name).write_bytes(contents)
        (tmp_path / name).symlink_to(f"..data/{name}")
    assert_is_lookup(tmp_path / "m.onnx")
