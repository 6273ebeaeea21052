"""Servers that hand out files, as a web server, S3 and the Hugging Face Hub do."""

import hashlib
import os
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest


class FileHandler(BaseHTTPRequestHandler):
    """`server.files` has, for each path, its bytes or a function that answers for it."""

    def do_GET(self):
        self.server.requests.append(self.headers)
        contents = self.server.files.get(self.path.partition("?")[0])
        if contents is None:
            self.answer(404, b"<Error><Code>NoSuchKey</Code></Error>")
        elif callable(contents):
            contents(self)
        else:
            self.answer(200, contents)

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class HubHandler(FileHandler):
    """As much of the Hub as a download needs: `/owner/repo/resolve/REVISION/path`."""

    def do_HEAD(self):
        self.server.requests.append(self)
        if self.path.count("/") < 5:  # The client's call to the Hub's API.
            self.answer(404)
            return b""
        _, owner, repo, _, revision, file = self.path.split("/", 5)
        references = {"main": list(self.server.commits)[-1], **self.server.references}
        commit = references.get(unquote(revision), revision)
        if commit not in self.server.commits:
            self.answer(404, **{"X-Error-Code": "RevisionNotFound"})
            return b""
        contents = self.server.commits[commit].get(f"{owner}/{repo}/{file}")
        if callable(contents):
            contents(self)
            return b""
        headers = {"X-Repo-Commit": commit}
        if contents is None:
            self.answer(404, **headers, **{"X-Error-Code": "EntryNotFound"})
            return b""
        headers |= {"ETag": hashlib.sha256(contents).hexdigest(), "Content-Length": len(contents)}
        self.answer(200, **headers)
        return contents

    def do_GET(self):
        with suppress(ConnectionError):  # The client has given up.
            self.wfile.write(self.do_HEAD())


def files_of(folder, place):
    """A folder's files, to `publish` at `owner/repo[/path]`."""
    files = (each for each in folder.rglob("*") if each.is_file())
    return {f"{place}/{each.relative_to(folder)}": each.read_bytes() for each in files}


@contextmanager
def hub_server(cache_dir, monkeypatch, host="127.0.0.1"):
    """A Hub at `url`. `publish` makes a commit of files, by `owner/repo/path`.

    `references` has the commits of tags, and of branches other than `main`.
    """
    from huggingface_hub import constants, file_download, hf_hub_url

    with _serving(monkeypatch, host=host, handler=HubHandler) as server:
        server.commits = commits = {"0" * 40: {}}
        server.references = {}
        server.publish = lambda files: commits.update({f"{len(commits):040}": files})
        server.url = endpoint = f"http://{host}:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "ENDPOINT": endpoint,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_CACHE": str(cache_dir / "hub"),
            "HF_XET_CACHE": str(cache_dir / "xet"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        # Before its version 1, the client has a copy of this constant.
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert hf_hub_url("owner/repo", "file").startswith(endpoint)
        yield server


def write_certificate(certificate, key, host="127.0.0.1"):
    """It is its own authority."""
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes "
        f"-subj /CN=files -addext subjectAltName=IP:{host}"
    )
    subprocess.run(
        [*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
    )


@contextmanager
def https_server(folder, monkeypatch, host="127.0.0.1"):
    """A server whose certificate this process trusts. Its address is `url`.

    Others trust it through `authority`, the certificate's text.
    """
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    write_certificate(certificate, key, host)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with _serving(monkeypatch, context, host) as server:
        server.url = f"https://{host}:{server.server_port}"
        server.authority = certificate.read_text()
        yield server


@contextmanager
def for_others(start, folder, host):
    """An `https_server` or a `hub_server` that leaves this process's settings as they were."""
    with pytest.MonkeyPatch.context() as patch, start(folder, patch, host) as server:
        patch.undo()
        yield server


@contextmanager
def s3_server(monkeypatch):
    """A server that is the only one boto3 knows of. Its paths are `/bucket/key`."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with _serving(monkeypatch) as server:
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        server.url = "s3:/"
        yield server


@contextmanager
def _serving(monkeypatch, tls=None, host="127.0.0.1", handler=FileHandler):
    monkeypatch.setenv("no_proxy", host)
    with ThreadingHTTPServer((host, 0), handler) as server:
        server.files, server.requests = {}, []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
