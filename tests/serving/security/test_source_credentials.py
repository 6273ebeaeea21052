"""Sources' credentials, from a mounted Secret and from the environment."""

from contextlib import closing

import pytest

from npu.errors import ModelError
from npu.memory_budget import MemoryBudget
from serving.models.loader import Loader
from serving.repository.arguments import spec_of_argument
from serving.security.source_credentials import SourceCredentials
from serving.workers.pool import Workers
from tests.support.daemons import FREE_PORTS, only_error, serve, stc
from tests.support.file_servers import https_server, s3_server
from tests.support.serving import models

MODEL = models.lookup().SerializeToString()


def mount(folder, **files):
    """As the kubelet writes a Secret's volume."""
    folder.mkdir(exist_ok=True)
    (data := folder / f"..{len(list(folder.iterdir()))}").mkdir()
    for name, text in files.items():
        (data / name).write_text(text)
    (folder / "..next").symlink_to(data.name)
    (folder / "..next").replace(folder / "..data")
    return folder


def test_files_take_the_place_of_variables(tmp_path):
    (tmp_path / "HF_TOKEN").write_text("mounted\n")
    (tmp_path / "HTTPS_PROXY").write_text("mounted")
    environ = dict.fromkeys(("HF_TOKEN", "https_proxy", "AWS_REGION"), "inherited")
    variables = SourceCredentials(environ, tmp_path).read().variables
    assert [variables[name] for name in environ] == ["mounted", "mounted", "inherited"]


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"STC_SOURCE_TOKENS": "secret"}, "STC_SOURCE_TOKENS: line 1"),
        ({"STC_SOURCE_AUTHORITY": "secret"}, "STC_SOURCE_AUTHORITY: expected"),
        ({"HF_TOKEN": "secret\0"}, "HF_TOKEN: expected text"),
    ],
)
def test_a_bad_file_is_named_but_not_quoted(tmp_path, files, complaint):
    with pytest.raises(ModelError, match=complaint) as caught:
        SourceCredentials({}, mount(tmp_path, **files)).read()
    assert "secret" not in str(caught.value)


def test_a_daemon_does_not_start_without_the_folder(tmp_path):
    result = stc("serve", "builtin://digits", *FREE_PORTS, "--credentials-dir", tmp_path / "absent")
    assert f"--credentials-dir: cannot read {tmp_path}/absent" in only_error(result)


def test_a_rotated_key_is_used_at_the_next_download_and_no_error_shows_it(tmp_path, monkeypatch):
    def quote_the_key(reply):
        text = f"<Code>InvalidAccessKeyId</Code><Message>{reply.headers['Authorization']}</Message>"
        reply.answer(403, f"<Error>{text}</Error>".encode())

    secret = mount(tmp_path / "secret", AWS_ACCESS_KEY_ID="first")
    spec = spec_of_argument("s3://models/m.onnx")
    with s3_server(monkeypatch) as s3, closing(Workers(MemoryBudget())) as workers:
        loader = Loader((), workers, tmp_path / "cache", credentials=SourceCredentials({}, secret))
        s3.files["/models/m.onnx"] = MODEL
        loader.compile(spec.versions[1], spec)
        mount(secret, AWS_ACCESS_KEY_ID="second")
        s3.files["/models/m.onnx"] = quote_the_key
        with pytest.raises(ModelError, match=r"InvalidAccessKeyId.*Credential=\.\.\./"):
            loader.compile(spec.versions[1], spec)
    keys = [each["Authorization"].partition("=")[2].partition("/")[0] for each in s3.requests]
    assert keys == ["first", "second"]


def test_a_model_on_the_command_line_gets_its_token_and_outlasts_its_source(
    tmp_path, monkeypatch, capfd
):
    with https_server(tmp_path, monkeypatch) as web:
        web.files["/lookup.onnx"] = MODEL
        secret = mount(tmp_path / "secret", STC_SOURCE_TOKENS=f"{web.url} t0ken")
        flags = (f"--credentials-dir={secret}", f"--cache-dir={tmp_path}/cache")
        with serve(f"{web.url}/lookup.onnx", *flags):
            assert [each["Authorization"] for each in web.requests] == ["Bearer t0ken"]
    with serve(f"{web.url}/lookup.onnx", *flags) as daemon:
        assert daemon.client.is_model_ready("lookup")
    assert "loading the cached copy instead" in capfd.readouterr().err
