"""Connections come and go, and so do daemons and their secrets, at no cost to a caller."""

import http.client
import os
import ssl
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from queue import SimpleQueue
from urllib.parse import urlsplit

import numpy as np
import pytest
import tritonclient.grpc as triton
import yaml
from tritonclient.utils import InferenceServerException

from npu.hardware.faults.injection import inject
from npu.hardware.faults.records import Kind
from npu.hardware.state.node import create_cards
from serving.peers.links import GrpcLink, HttpLink, PeerRequest, UnreachableError
from serving.security.credentials import Credentials
from tests.support.daemons import serve, triton_inputs, wait_until
from tests.support.networks import needs_ipv6
from tests.support.paths import REPOSITORY
from tests.support.serving import models
from tests.support.serving.peers import Listing, as_peer, serve_peer
from tests.support.serving.rig import put_model

pytestmark = pytest.mark.slow

IDS = triton_inputs({"ids": np.array([3])})
UNAVAILABLE = "StatusCode.UNAVAILABLE"


@contextmanager
def under_load(client, callers=8):
    """Counts how calls end. Each answer must be right."""
    stop, ends, lock = threading.Event(), Counter(), threading.Lock()

    def call():
        for _ in range(1_000_000):
            try:
                rows, end = client.infer("lookup", IDS).as_numpy("rows"), "ok"
                assert rows.tolist() == models.TABLE[[3]].tolist()
            except InferenceServerException as error:
                end = error.status()
            with lock:
                ends[end] += 1
            if stop.is_set():
                return

    with ThreadPoolExecutor(callers) as pool:
        running = [pool.submit(call) for _ in range(callers)]
        try:
            yield ends
        finally:
            stop.set()
            for each in running:
                each.result()


def wait_for_more(ends, end="ok"):
    target = ends[end] + 50
    wait_until(lambda: ends[end] > target)


def get(connection, path, **headers):
    connection.request("GET", path, headers=headers)
    reply = connection.getresponse()
    reply.read()
    return reply


def probes(daemon):
    with closing(http.client.HTTPConnection(urlsplit(daemon.metrics_url).netloc)) as connection:
        return [get(connection, f"/v2/health/{each}").status for each in ("live", "ready")]


def client_ports(address):
    """Of the connections to it that are established."""
    ending = f":{int(address.rpartition(':')[2]):04X}"
    tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    rows = map(str.split, tables.splitlines())
    return {row[2] for row in rows if row[1].endswith(ending) and row[3] == "01"}


def test_a_card_then_connections_and_peers_go_under_load(tmp_path):
    create_cards(cards := tmp_path / "cards", 1)
    listing, age = Listing(tmp_path / "peers.json"), "--max-connection-age=0.2"
    arguments = (listing, age, *models.save(tmp_path, models.lookup()))
    with (
        serve_peer(*arguments, STC_STATE_DIR=str(cards)) as front,
        serve_peer(*arguments) as stopped,
        serve_peer(*arguments) as killed,
    ):
        listing.declare(["lookup"], [as_peer(stopped)], refreshed=[as_peer(killed)])
        with under_load(front.client) as ends:
            wait_for_more(ends)
            inject(cards, Kind.LOST, 0, time.time_ns())
            wait_for_more(ends)
        assert ends.keys() <= {"ok", UNAVAILABLE}
        assert probes(front) == [200, 503]

        answers, seen = SimpleQueue(), set()
        front.client.start_stream(lambda result, error: answers.put(error))
        with under_load(front.client) as ends:
            wait_until(lambda: seen.update(client_ports(front.address)) or len(seen) > 4)
            stopped.process.terminate()
            assert stopped.process.wait(timeout=60) == 0
            wait_for_more(ends)
        assert ends.keys() == {"ok"}
        front.client.async_stream_infer("lookup", IDS)
        assert answers.get(timeout=60) is None  # The stream has outlived its connection's age.

        with closing(http.client.HTTPConnection(front.http_address)) as connection:
            assert not get(connection, "/v2/models/lookup").will_close
            wait_until(lambda: get(connection, "/v2/models/lookup").will_close)

        with under_load(front.client) as ends:
            wait_for_more(ends)
            killed.process.kill()
            wait_for_more(ends, UNAVAILABLE)
        assert ends.keys() == {"ok", UNAVAILABLE}


def test_callers_who_keep_retrying_while_the_port_closes_see_only_unavailable(tmp_path, capfd):
    flags = ("--shutdown-delay=0.3", "--max-connection-age=3600")
    with (
        serve(*flags, *models.save(tmp_path, models.lookup())) as daemon,
        under_load(daemon.client, callers=16) as ends,
    ):
        wait_for_more(ends)
        daemon.process.terminate()
        assert daemon.process.wait(timeout=60) == 0
    assert ends.keys() == {"ok", UNAVAILABLE}
    assert capfd.readouterr().err == ""


def test_a_stopping_daemon_serves_a_connection_that_will_soon_expire_until_it_closes(tmp_path):
    flags = ("--shutdown-delay=0.01", "--max-connection-age=100", "--drain-timeout=600")
    with serve(*flags, *models.save(tmp_path, models.lookup())) as daemon:
        with under_load(daemon.client) as ends:
            wait_for_more(ends)
            daemon.process.terminate()
            wait_until(lambda: probes(daemon) == [200, 503])
            with closing(http.client.HTTPConnection(daemon.http_address)) as connection:
                assert get(connection, "/v2").will_close
            for _ in range(20):
                wait_for_more(ends)
        daemon.client.close()
        assert daemon.process.wait(timeout=60) == 0
    assert ends.keys() == {"ok"}


def issue(folder, token):
    """A Secret as cert-manager makes it, from a new authority, and a token."""
    folder.mkdir()
    (folder / "tokens").write_text(token)
    for options in (
        "-subj /CN=ca -keyout ca.key -out ca.crt -addext keyUsage=keyCertSign",
        "-subj /CN=npu -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key "
        "-addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost,IP:::1",
    ):
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes {options}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def mount(secret, link):
    """As the kubelet changes a volume: all files at once."""
    link.with_name("next").symlink_to(secret)
    link.with_name("next").replace(link)


def is_admitted(daemon, secret, token):
    """Whether each transport answers a new connection that trusts and shows this Secret."""
    ca, cert, key = (secret / name for name in ("ca.crt", "tls.crt", "tls.key"))
    headers, ports = {"authorization": f"Bearer {token}"}, as_peer(daemon)
    context = ssl.create_default_context(cafile=ca)
    context.load_cert_chain(cert, key)
    with closing(http.client.HTTPSConnection("localhost", ports.http_port, context=context)) as web:
        try:
            by_http = get(web, "/v2/models/lookup", **headers).status == 200
        except OSError:
            by_http = False
    with triton.InferenceServerClient(
        f"localhost:{ports.grpc_port}", False, True, ca, key, cert
    ) as c:
        try:
            return by_http, bool(c.infer("lookup", IDS, headers=headers))
        except InferenceServerException:
            return by_http, False


@pytest.mark.anyio
async def test_forwarding_with_mutual_tls_and_tokens_that_are_renewed(tmp_path, capfd):
    old, new = issue(tmp_path / "old", "first"), issue(tmp_path / "new", "second")
    listing, secret = Listing(tmp_path / "peers.json"), tmp_path / "secret"
    mount(old, secret)
    flags = (
        *("--tls-cert", secret / "tls.crt", "--tls-key", secret / "tls.key"),
        *("--tls-client-ca", secret / "ca.crt", "--token-file", secret / "tokens"),
        *("--tls-peer-ca", secret / "ca.crt", "--tls-peer-name", "localhost"),
    )
    with (
        serve_peer(listing, *flags) as front,
        serve_peer(listing, *flags, *models.save(tmp_path, models.lookup())) as back,
    ):
        listing.declare(["lookup"], [as_peer(back)])
        assert probes(front) == [200, 200]
        assert is_admitted(front, old, "first") == (True, True)
        assert is_admitted(front, old, "second") == (False, False)

        for authority, name in ((new, "localhost"), (old, "other"), (old, None)):
            tls = Credentials(
                old / "tls.crt", old / "tls.key", None, authority / "ca.crt", name
            ).tls
            for link in (GrpcLink(as_peer(back), tls), HttpLink(as_peer(back), tls)):
                with pytest.raises(UnreachableError, match=r"(?i)verif"):
                    await link.send(
                        PeerRequest("lookup", "/v2", b"", {}, False, lambda _: None, relay=None)
                    )
                await link.close()

        (old / "tokens").write_text("")
        wait_until(lambda: "keeping the old" in capfd.readouterr().err)
        assert is_admitted(front, old, "first") == (True, True)
        mount(new, secret)
        wait_until(lambda: is_admitted(front, new, "second") == (True, True))
        assert is_admitted(front, new, "first") == (False, False)
        assert is_admitted(front, old, "second") == (False, False)


@pytest.mark.anyio
@needs_ipv6
@pytest.mark.parametrize("uses_tls", [False, True])
async def test_a_peer_may_have_an_ipv6_address(tmp_path, uses_tls):
    secret = issue(tmp_path / "secret", "")
    ca, cert, key = (secret / name for name in ("ca.crt", "tls.crt", "tls.key"))
    flags = ("--tls-cert", cert, "--tls-key", key) if uses_tls else ()
    settings = [Credentials(cert, key, None, ca, name).tls for name in (None, "localhost")]
    paths = {GrpcLink: "/inference.GRPCInferenceService/ServerMetadata", HttpLink: "/v2"}
    with serve("--host=::1", "builtin://digits", *flags) as daemon:
        peer = as_peer(daemon)
        assert peer.host == "::1"
        for tls in settings if uses_tls else [None]:
            for transport, path in paths.items():
                link = transport(peer, tls)
                reply = await link.send(
                    PeerRequest("", path, b"", {}, False, lambda _: None, relay=None)
                )
                await link.close()
                assert b"stream-npu" in reply.body


def test_the_command_of_the_kserve_runtime_serves_a_repository(tmp_path):
    example = REPOSITORY / "deploy/examples/kserve-runtime.yaml"
    (container,) = yaml.safe_load(example.read_text())["spec"]["containers"]
    put_model(tmp_path, "lookup", models.lookup())
    flags = [each.replace("/mnt/models", os.fspath(tmp_path)) for each in container["args"][1:]]
    with (
        serve(*flags, "--host=127.0.0.1", "--http-port=0", "--grpc-port=0") as daemon,
        closing(http.client.HTTPConnection(daemon.http_address)) as connection,
    ):
        assert get(connection, container["readinessProbe"]["httpGet"]["path"]).status == 200
        assert daemon.client.is_model_ready("lookup")
