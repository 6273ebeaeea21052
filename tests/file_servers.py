"""Servers that hand out files, as a web server and as S3 do."""

import os
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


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


@contextmanager
def https_server(folder, monkeypatch, host="127.0.0.1"):
    """A server whose certificate this process trusts. Its address is `url`."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes "
        f"-subj /CN=files -addext subjectAltName=IP:{host}"
    )
    subprocess.run(
        [*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with _serving(monkeypatch, context, host) as server:
        server.url = f"https://{host}:{server.server_port}"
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
def _serving(monkeypatch, tls=None, host="127.0.0.1"):
    monkeypatch.setenv("no_proxy", host)
    with ThreadingHTTPServer((host, 0), FileHandler) as server:
        server.files, server.requests = {}, []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
