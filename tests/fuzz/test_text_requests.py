"""Sends spoiled requests for text to a real daemon, which must refuse each or do what it asks.

What an accepted request means is decided by Python's json and by tritonclient's messages.
"""

import json

import grpc
import pytest
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from npu.hardware.state.node import create_cards
from tests.fuzz.inference_requests import changed_bytes
from tests.fuzz.json_requests import DEPTHS, answered, as_body, openai_case, refusal, spoiled
from tests.support.checkpoints import VOCABULARY, write_checkpoint
from tests.support.daemons import serve
from tests.support.serving.text import post, running

pytestmark = pytest.mark.slow

_TEXT = st.text(min_size=1, max_size=5)
_TOKEN = st.integers(0, VOCABULARY - 1)
_IDS = st.lists(_TOKEN, min_size=1, max_size=3)
_SAMPLING = {
    "temperature": st.floats(0, 2),
    "top_p": st.floats(0, 1),
    "top_k": st.integers(-1, 5),
    "min_p": st.floats(0, 1),
    "min_tokens": st.integers(0, 1),
    "seed": st.integers(-(2**63), 2**63 - 1),
    "stop": _TEXT | st.lists(_TEXT, max_size=2),
    "ignore_eos": st.booleans(),
    "frequency_penalty": st.floats(-2, 2),
    "repetition_penalty": st.floats(0.5, 2),
    "logit_bias": st.dictionaries(_TOKEN.map(str), st.integers(-100, 100), max_size=2),
    "cache_salt": _TEXT,
}
_LIMIT = {"max_tokens": st.integers(1, 4)}
_REQUIRED = {"model": st.just("tiny"), **_LIMIT}
_OPTIONAL = _SAMPLING | {
    "n": st.integers(1, 3),
    "stream": st.booleans(),
    "stream_options": st.just({"include_usage": True}),
}
_PARTS = st.lists(st.fixed_dictionaries({"type": st.just("text"), "text": _TEXT}), max_size=2)
_MESSAGE = st.fixed_dictionaries(
    {"role": st.sampled_from(["developer", "user", "assistant"]), "content": _TEXT | _PARTS}
)
_OPENAI = {
    "/v1/completions": st.fixed_dictionaries(
        _REQUIRED
        | {
            "prompt": _TEXT
            | _IDS
            | st.one_of(st.lists(x, min_size=1, max_size=2) for x in (_TEXT, _IDS))
        },
        optional=_OPTIONAL | {"echo": st.booleans(), "logprobs": st.integers(0, 3)},
    ),
    "/v1/chat/completions": st.fixed_dictionaries(
        _REQUIRED | {"messages": st.lists(_MESSAGE, min_size=1, max_size=2)},
        optional=_OPTIONAL
        | {"logprobs": st.booleans(), "chat_template_kwargs": st.just({"a": [1]})},
    ),
}
_PARAMETERS = st.fixed_dictionaries(_LIMIT, optional=_SAMPLING)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text_requests")
    create_cards(folder / "cards", 1)
    tiny = write_checkpoint(folder / "tiny", max_position_embeddings=128)
    with serve(tiny, "--threads=1", STC_STATE_DIR=str(folder / "cards")) as served:
        yield served
        assert served.metric("stc_serving_requests_total", outcome="internal_error") == 0
        assert running(served) == 0


@pytest.mark.parametrize("path", _OPENAI)
def test_a_completion_is_refused_or_has_what_it_asks_for(fuzz, daemon, path):
    def check(request, answer):
        assert isinstance(answer, list) == request.get("stream", False)
        *chunks, done = answer if isinstance(answer, list) else (answer, "[DONE]")
        prompt = request.get("prompt", "")
        is_one = isinstance(prompt, str) or isinstance(prompt[0], int)
        count = request.get("n", 1) * (1 if is_one else len(prompt))
        ended = [x["index"] for each in chunks for x in each["choices"] if x["finish_reason"]]
        assert (sorted(ended), done) == (list(range(count)), "[DONE]")
        if (usage := chunks[-1].get("usage")) and "max_tokens" in request:
            assert usage["completion_tokens"] <= count * request["max_tokens"]

    case = openai_case(daemon, path, check)
    assert fuzz(case, spoiled(_OPENAI[path]), quick=150).keys() >= DEPTHS


def test_a_generate_request_is_refused_or_continues_its_input(fuzz, daemon):
    def case(value):
        tree, each_kind = value
        status, answer = post(daemon, "/v2/models/tiny/generate", body := as_body(tree, *each_kind))
        if status != 200:
            assert status == 400, answer
            return refusal(answer["error"], any(each_kind))
        request = json.loads(body)
        assert answer["text_output"].startswith(request["text_input"])
        assert answer.get("id") == request.get("id")
        return answered(any(each_kind))

    trees = st.fixed_dictionaries({"id": _TEXT, "text_input": _TEXT, "parameters": _PARAMETERS})
    assert fuzz(case, spoiled(trees), quick=100).keys() >= DEPTHS


def test_a_request_in_a_stream_is_refused_or_ends_with_one_final_response(fuzz, daemon):
    def case(value):
        (tree, (tree_changes, byte_changes)), text, streams = value
        contents = {
            "text_input": ("BYTES", {"bytes_contents": [text.encode()]}),
            "sampling_parameters": ("BYTES", {"bytes_contents": [as_body(tree, tree_changes, [])]}),
            "stream": ("BOOL", {"bool_contents": [streams]}),
        }
        inputs = [
            {"name": name, "datatype": datatype, "shape": [1], "contents": values}
            for name, (datatype, values) in contents.items()
        ]
        request = service_pb2.ModelInferRequest(model_name="tiny", inputs=inputs)
        data = changed_bytes(request.SerializeToString(), byte_changes)
        replies = list(call(iter([data]), timeout=60))
        if replies[0].error_message:
            assert len(replies) == 1
            return refusal(replies[0].error_message, tree_changes or byte_changes)
        marks = [x.infer_response.parameters["triton_final_response"].bool_param for x in replies]
        assert marks == [False] * (len(marks) - 1) + [True]
        assert not replies[-1].error_message
        return answered(tree_changes or byte_changes)

    with grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )
        cases = st.tuples(spoiled(_PARAMETERS), _TEXT, st.booleans())
        assert fuzz(case, cases, quick=100).keys() >= DEPTHS
