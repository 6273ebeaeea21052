"""Requests made to cost a real daemon as much as they can, while its memory and CPU are capped."""

import json
import os
import re
import resource
import signal
import zlib
from collections import Counter
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import grpc
import numpy as np
import pytest

from npu.hardware.spec import MIB
from npu.hardware.state.node import create_cards
from serving.api.kserve.grpc.codec import encode_tensors, parse_request
from serving.api.kserve.grpc.protocol import METHODS
from serving.errors import TooLargeError
from tests.support.daemons import serve
from tests.support.serving import models

FILL_BYTES = 33 * MIB
SPARE_BYTES, SPARE_CPU_S = 384 * MIB, 10
INFER = "/v2/models/lookup/infer"
IDS = b'{"name": "ids", "datatype": "INT64", '
DESCRIPTION = "bytes of names, shapes and parameters"
REQUEST = METHODS["ModelInfer"].request


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """One of its own, since going past a cap may kill it."""
    folder = tmp_path_factory.mktemp("limits")
    create_cards(folder / "cards", 1)
    paths = models.save(folder, models.lookup(), models.wide())
    with serve(*paths, STC_STATE_DIR=str(folder / "cards")) as running:
        yield running


@contextmanager
def capped(daemon):
    pid = daemon.process.pid
    data_kib = int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
    ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))
    caps = {
        resource.RLIMIT_DATA: data_kib * 1024 + SPARE_BYTES,
        resource.RLIMIT_CPU: ticks // os.sysconf("SC_CLK_TCK") + SPARE_CPU_S,
    }
    before = {kind: resource.prlimit(pid, kind) for kind in caps}
    for kind, cap in caps.items():
        resource.prlimit(pid, kind, (cap, before[kind][1]))
    try:
        yield
    finally:
        for kind, limits in before.items():
            resource.prlimit(pid, kind, limits)
    assert daemon.client.is_server_live()


@pytest.fixture
def channel(daemon):
    with grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


def post(daemon, path, body, headers=()):
    with closing(HTTPConnection(daemon.http_address, timeout=60)) as connection:
        connection.request("POST", path, body, dict(headers))
        response = connection.getresponse()
        return response.status, json.load(response)["error"]


def filled(unit):
    return unit * (FILL_BYTES // len(unit))


@pytest.mark.parametrize(
    ("start", "unit", "end", "status", "problem"),
    [
        (b'{"inputs": [', b"{},", b"{}]}", 413, DESCRIPTION),
        (b'{"inputs": [], "outputs": [', b'{"name":"a"},', b"{}]}", 413, DESCRIPTION),
        (b'{"inputs": [%b"shape": [' % IDS, b"300,", b"1]}]}", 413, DESCRIPTION),
        (b'{"inputs": [{"name": "', b"\x7f", b'"}]}', 413, DESCRIPTION),
        (b'{"inputs": [], "x": [', b"NaN,", b"0]}", 413, DESCRIPTION),
        (b'{"inputs": [], "x": [', b'"a",', b"NaN]}", 413, DESCRIPTION),
        (b'{"inputs": [%b"shape": [17301505], "data": [' % IDS, b"0,", b"0]}]}", 413, "one by one"),
        (b'{"inputs": [%b"shape": [1], "data": [' % IDS, b"0,", b"0]}]}", 400, "got 17301505"),
        (b'{"inputs": [%b"shape": [1], "data": ' % IDS, b"[", b"", 413, DESCRIPTION),
    ],
    ids=["inputs", "outputs", "rank", "name", "NaN", "strings", "values", "surplus", "nesting"],
)
@pytest.mark.slow
def test_json_that_would_grow_many_times_is_refused(daemon, start, unit, end, status, problem):
    with capped(daemon):
        received, message = post(daemon, INFER, b"".join([start, filled(unit), end]))
    assert (received, problem in message) == (status, True), message


def test_a_body_that_would_inflate_to_two_gib_is_refused(daemon):
    deflater = zlib.compressobj()
    first, again = (deflater.compress(bytes(MIB)) + deflater.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    with capped(daemon):
        status, message = post(daemon, INFER, first + again * 2047, {"Content-Encoding": "deflate"})
    assert (status, "more once inflated" in message) == (413, True)


@pytest.mark.parametrize(
    ("header", "start"),
    [
        (("Content-Length", str(2**40)), []),
        (("Transfer-Encoding", "chunked"), [b"100000\r\n%b\r\n" % bytes(MIB)] * 65),
    ],
    ids=["declared", "chunked"],
)
def test_a_body_that_never_ends_is_refused_without_waiting_for_it(daemon, header, start):
    with capped(daemon):
        status, message = post(daemon, INFER, start, [header])
    assert (status, "--max-request-bytes" in message) == (413, True)


def test_only_inference_may_be_large(daemon, channel):
    status, message = post(daemon, "/v2/repository/index", bytes(MIB + 1))
    assert (status, f"at most {MIB} bytes" in message) == (413, True)
    with pytest.raises(grpc.RpcError, match="a model cannot be uploaded"):
        channel.unary_unary(METHODS["RepositoryIndex"].path)(bytes(MIB + 1))


def test_an_answer_too_long_for_json_is_refused(daemon):
    body = b'{"inputs": [%b"shape": [4097], "data": [%b0]}]}' % (IDS, b"0," * 4096)
    status, message = post(daemon, "/v2/models/wide/infer", body)
    assert (status, "binary_data_output" in message) == (413, True)


def test_an_answer_too_long_for_protobuf_is_refused():
    with pytest.raises(TooLargeError, match="smaller batch"):
        encode_tensors({"y": np.broadcast_to(np.float32(0), 2**29)})


def nested(numbers, payload):
    """`payload` inside length-delimited fields with these numbers, the outermost first."""
    for number in reversed(numbers):
        length = [len(payload) >> shift & 0x7F | 0x80 * (shift < 21) for shift in (0, 7, 14, 21)]
        payload = bytes([number << 3 | 2, *length]) + payload
    return payload


@pytest.mark.parametrize(
    ("numbers", "unit", "problem"),
    [
        ([], b"\x2a\0", "fields in a request"),
        ([5], b"\x22\0", "fields in a request"),
        ([6], b"\x12\0", DESCRIPTION),
        ([5, 3], b"\1", DESCRIPTION),
        ([5, 5, 3], b"\1", "one by one"),
        ([5, 5], b"\x42\0", "one by one"),
    ],
    ids=["inputs", "parameters", "output", "rank", "values", "strings"],
)
def test_a_message_that_would_grow_many_times_is_refused(daemon, channel, numbers, unit, problem):
    data = REQUEST(model_name="lookup").SerializeToString() + nested(numbers, filled(unit))
    with capped(daemon), pytest.raises(grpc.RpcError, match=problem):
        channel.unary_unary(METHODS["ModelInfer"].path)(data, timeout=60)


@pytest.mark.parametrize(("field", "value"), [(3, b"\x81\1"), (6, bytes(4))], ids=["INT64", "FP32"])
def test_typed_values_are_counted_exactly(field, value, monkeypatch):
    monkeypatch.setattr("serving.core.request_limits.MAX_LISTED_VALUES", most := 2**20)
    _, split = parse_request(nested([5, 5, field], value * most))
    assert split.typed_contents == {0: [nested([field], value * most)]}
    with pytest.raises(TooLargeError, match=f"got {most + 1}"):
        parse_request(nested([5, 5, field], value * (most + 1)))


def test_no_call_of_a_burst_is_cancelled(daemon, channel):
    """By default gRPC starts to cancel them when 1,000 wait for the event loop."""
    live = channel.unary_unary(METHODS["ServerLive"].path)
    live(b"")
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        calls = [live.future(b"", timeout=60) for _ in range(1400)]
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert Counter(each.code().name for each in calls) == {"OK": len(calls)}
