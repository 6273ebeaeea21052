"""Callers who leave, stall, bring tokens or meet a drain, at the model's daemon or at its peer."""

import signal
import socket
import ssl
import subprocess
from http.client import HTTPConnection

import numpy as np
import openai
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.daemons import triton_inputs, wait_until
from tests.support.serving.peers import Listing, as_peer, serve_peer
from tests.support.serving.text import (
    ENDLESS,
    HELLO,
    TritonStream,
    calls_completions,
    cancelling,
    openai_client,
    post,
    posted,
    running,
    text_of,
)

pytestmark = calls_completions

STREAM = {"stream": True}
GREEDY = {"temperature": 0, "max_tokens": 12}
FORWARDED = "stc_serving_forwarded_requests_total"


@pytest.fixture(scope="module")
def listing(tmp_path_factory):
    return Listing(tmp_path_factory.mktemp("peers") / "peers.json")


@pytest.fixture(scope="module")
def front(listing):
    with serve_peer(listing, "--write-timeout=2", "--idle-timeout=0") as daemon:
        yield daemon


@pytest.fixture(autouse=True)
def _declared(listing, back):
    listing.declare(["tiny", "same"], [as_peer(back)])


@pytest.fixture(params=["back", "front"])
def either(request):
    return request.getfixturevalue(request.param)


def endless_chat(client):
    """A stream that has begun."""
    stream = client.chat.completions.create(
        model="tiny", messages=HELLO, stream=True, extra_body=ENDLESS
    )
    next(stream)
    return stream


@pytest.mark.parametrize(
    ("path", "fields", "sequences"),
    [
        ("/v1/completions", {"model": "tiny", "prompt": "a", "n": 3}, 3),
        ("/v1/chat/completions", {"model": "tiny", "messages": HELLO, **STREAM}, 1),
        ("/v2/models/tiny/generate", {"text_input": "a"}, 1),
        ("/v2/models/tiny/generate_stream", {"text_input": "a", **STREAM}, 1),
    ],
)
def test_nothing_is_generated_after_the_client_has_left(back, either, path, fields, sequences):
    with cancelling(back, sequences), posted(either, path, fields | ENDLESS) as connection:
        if "stream" in fields:  # A peer that waited for the end would never send this.
            assert connection.getresponse().readline().startswith(b"data: {")
        wait_until(lambda: running(back) == sequences)


@pytest.mark.parametrize("streams", [False, True])
def test_nothing_is_generated_after_a_grpc_client_has_left(back, either, streams):
    with cancelling(back), TritonStream(either) as stream:
        stream.ask("a", ENDLESS, {"stream": streams})
        assert not streams or text_of([stream.next()])
        wait_until(lambda: running(back))


@pytest.mark.slow
def test_a_caller_who_stops_reading_is_cut_off(back, either):
    body = '{"model": "tiny", "prompt": "a", "stream": true, "logprobs": 20, "ignore_eos": true, '
    connection = HTTPConnection(either.http_address)
    connection.connect()
    with connection.sock, cancelling(back):
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.request("POST", "/v1/completions", f'{body}"max_tokens": 60000}}')


def test_prefix_reuse_never_crosses_bearer_tokens_or_salts(back, either):
    prompt = f"{either.address} tells a story about the weather. " * 8

    def cached(token, salt=None, daemon=either):
        with openai_client(daemon, token) as client:
            answer = client.completions.create(
                model="tiny", prompt=prompt, max_tokens=1, extra_body={"cache_salt": salt}
            )
        return answer.usage.prompt_tokens_details.cached_tokens > 0

    def cached_on_grpc(token, salt=None):
        before = back.metric("stc_serving_cached_prompt_tokens_total")
        with TritonStream(either, token and {"authorization": f"Bearer {token}"}) as stream:
            stream.ask(prompt, {"max_tokens": 1, "cache_salt": salt})
            stream.until_final()
        return back.metric("stc_serving_cached_prompt_tokens_total") > before

    assert [cached("ann"), cached("bo"), cached("ann", daemon=back)] == [False, False, True]
    assert [cached("ann", "x"), cached("bo", "x"), cached("ann", "x")] == [False, False, True]
    assert [cached_on_grpc(each) for each in ("ann", "cy", None)] == [True, False, False]
    assert [cached_on_grpc("ann", each) for each in "xy"] == [True, False]


def test_a_peers_answers_and_errors_are_passed_on_as_they_are(back, front):
    def without_identity(value):
        if isinstance(value, list):
            return list(map(without_identity, value))
        return value | {"id": 0, "created": 0} if isinstance(value, dict) else value

    chat = {"model": "owner/tiny", "messages": HELLO, **GREEDY}
    before = front.metric(FORWARDED, outcome="ok")
    for path, body, expected in (
        ("/v1/chat/completions", chat, 200),
        ("/v1/chat/completions", chat | STREAM | {"logprobs": True, "top_logprobs": 20}, 200),
        ("/v1/chat/completions", chat | STREAM | {"store": True}, 400),
        ("/v2/models/tiny/generate_stream", {"text_input": "a", **GREEDY, **STREAM}, 200),
        ("/v2/models/tiny/generate_stream", {"text_input": 1}, 400),
    ):
        far, near = (without_identity(list(post(each, path, body))) for each in (front, back))
        assert (far, far[0]) == (near, expected)
    assert front.metric(FORWARDED, outcome="ok") == before + 3
    with openai_client(front) as far, openai_client(back) as near:
        assert [each.id for each in far.models.list()] == ["same", "tiny"]
        assert far.models.retrieve("tiny") == near.models.retrieve("tiny")


def test_a_stream_that_has_not_begun_goes_on_to_a_peer_that_has_the_model(back, front, listing):
    listing.declare(["tiny"], [as_peer(front)], refreshed=[as_peer(back)])
    with TritonStream(front) as stream:
        stream.ask("a", GREEDY, STREAM)
        text = text_of(stream.until_final())
    _, events = post(
        front, "/v2/models/tiny/generate_stream", {"text_input": "a"} | GREEDY | STREAM
    )
    assert "".join(each["text_output"] for each in events) == text


def test_a_peers_grpc_responses_are_passed_on_and_tensors_keep_their_order(back, front):
    def responses(daemon):
        with TritonStream(daemon) as stream:
            stream.ask("a", GREEDY, STREAM, enable_empty_final_response=True)
            results = stream.until_final()
            stream.ask("a", {"top_p": 2})
            with pytest.raises(InferenceServerException, match="top_p must be"):
                stream.next()
            for size in (500_000, 1):
                inputs = triton_inputs({"text_input": np.ones(size, np.float32)})
                stream.client.async_stream_infer("same", inputs)
            return [each.get_response() for each in (*results, stream.next(), stream.next())]

    assert responses(front) == responses(back)


@pytest.mark.parametrize(
    ("end", "words", "outcome"),
    [
        (signal.SIGKILL, "lost in mid-stream", "model_unavailable"),
        pytest.param(signal.SIGTERM, "shutting down", "shutting_down", marks=pytest.mark.slow),
    ],
)
def test_a_stream_that_a_peer_breaks_off_ends_in_an_error_and_is_not_retried(
    back, front, listing, serve_tiny, end, words, outcome
):
    before = back.metric("stc_serving_requests_total"), front.metric(FORWARDED, outcome=outcome)
    with (
        serve_tiny("--drain-timeout=2") as doomed,
        openai_client(front) as client,
        TritonStream(front) as stream,
        openai_client(doomed) as direct,
    ):
        listing.declare(["tiny"], [as_peer(doomed)], refreshed=[as_peer(back)])
        chunks, direct_chunks = endless_chat(client), endless_chat(direct)
        stream.ask("a", ENDLESS, STREAM)
        stream.next()
        doomed.process.send_signal(end)
        with pytest.raises(openai.APIError, match=words) as caught:
            list(chunks)
        assert caught.value.code == outcome
        with pytest.raises(InferenceServerException, match=words):
            stream.until_final()
        with pytest.raises(openai.APIError, match=f"{words}|Connection error"):
            list(direct_chunks)
    after = back.metric("stc_serving_requests_total"), front.metric(FORWARDED, outcome=outcome)
    assert after == (before[0], before[1] + 2)


def test_tls_and_tokens_apply_and_a_drain_lets_streams_finish(tmp_path, serve_tiny):
    (tmp_path / "tokens").write_text("secret")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a "
    command += "-keyout key -out cert -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    files = {"tls-cert": "cert", "tls-key": "key", "token-file": "tokens"}
    flags = [f"--{flag}={tmp_path / name}" for flag, name in files.items()]
    tls, long = ssl.create_default_context(cafile=tmp_path / "cert"), ENDLESS | {"max_tokens": 800}
    grpc = {"ssl": True, "root_certificates": str(tmp_path / "cert")}
    with (
        serve_tiny(*flags, "--drain-timeout=120") as daemon,
        openai_client(daemon, "secret", tls=tls) as client,
        TritonStream(daemon, {"authorization": "Bearer secret"}, **grpc) as stream,
    ):
        with pytest.raises(openai.AuthenticationError) as caught:
            client.with_options(api_key="guess").completions.create(model="tiny", prompt="a")
        assert caught.value.code == "invalid_api_key"
        stream.ask("a", long, STREAM | {"return_finish_reason": True})
        stream.next()
        chunks = client.completions.create(model="tiny", prompt="a", stream=True, extra_body=long)
        assert running(daemon)
        daemon.process.terminate()
        assert list(chunks)[-1].choices[0].finish_reason == "length"
        assert stream.until_final()[-1].as_numpy("finish_reason") == b"length"
        assert daemon.process.wait(timeout=60) == 0
