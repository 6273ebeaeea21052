"""For `helm test`: the daemons' Service answers a caller with the token, and nobody else."""

import os
import ssl
import sys
from pathlib import Path

import httpx

TLS, TOKENS = Path("/etc/stream-npu/tls"), Path("/etc/stream-npu/tokens/tokens")

context = ssl.create_default_context()
if TLS.exists():
    context = ssl.create_default_context(cafile=TLS / "ca.crt")
    context.load_cert_chain(TLS / "tls.crt", TLS / "tls.key")
scheme = "https" if TLS.exists() else "http"
url = httpx.URL(scheme=scheme, host=os.environ["SERVER"], port=8000, path="/v2/repository/index")
client = httpx.Client(transport=httpx.HTTPTransport(verify=context, retries=6))
extensions = {"sni_hostname": os.environ["SERVER_NAME"]}

headers = {}
if TOKENS.exists():
    if client.post(url, extensions=extensions).status_code != httpx.codes.UNAUTHORIZED:
        sys.exit("error: a daemon does not ask for a token")
    headers["Authorization"] = f"Bearer {TOKENS.read_text('utf-8-sig').split()[0]}"
print(client.post(url, headers=headers, extensions=extensions).raise_for_status().text)
