"""What OpenAI's routes refuse, in which words, and what they must let pass."""

import codecs
import gzip
import json
from typing import get_type_hints

import httpx
import openai
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from serving.api.text.fields import MAX_TEXT_REQUEST_BYTES
from serving.dataplane.call import MAX_UNSENT_BYTES
from tests.support.checkpoints import VOCABULARY
from tests.support.serving.text import CONTEXT_LENGTH, ENDLESS, HELLO, cancelling, post

CHAT, PLAIN = "/v1/chat/completions", "/v1/completions"
BASES = {
    CHAT: {"model": "tiny", "messages": HELLO, "max_tokens": 2, "temperature": 0},
    PLAIN: {"model": "tiny", "prompt": "Hello", "max_tokens": 2, "temperature": 0},
}
SDK_FIELDS = {
    CHAT: get_type_hints(chat_create_params.CompletionCreateParamsStreaming),
    PLAIN: get_type_hints(completion_create_params.CompletionCreateParamsStreaming),
}
TOOL = {"type": "function", "function": {"name": "f"}}


def error_of(daemon, path, fields, expected=400):
    status, body = post(daemon, path, BASES[path] | fields)
    assert status == expected, body
    assert body["error"].keys() == {"message", "type", "param", "code"}
    return body["error"]


def said(*messages):
    return {"messages": [{"role": "user", "content": "a"} | each for each in messages]}


@pytest.mark.parametrize("path", BASES)
def test_each_field_of_the_sdk_may_be_null_and_none_that_matters_is_ignored(back, path):
    assert post(back, path, dict.fromkeys(SDK_FIELDS[path]) | BASES[path])[0] == 200
    ignored = set()
    for name in SDK_FIELDS[path]:
        status, body = post(back, path, BASES[path] | {name: [[{"odd": 1}]]})
        if status == 200:
            ignored.add(name)
        else:
            assert (status, body["error"]["param"]) == (400, name)
    assert ignored <= {"metadata", "prompt_cache_key", "safety_identifier", "user"}


def test_values_that_ask_for_nothing_change_nothing(back, client):
    idle = {
        "tools": [],
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "response_format": {"type": "text", "json_schema": None},
        "modalities": ["text"],
        "service_tier": "auto",
        "store": False,
        "user": "ann",
        "metadata": {"run": "1"},
        "stop": [],
        "logprobs": False,
        "top_logprobs": 0,
        "top_k": -1,
        "stream_options": {"include_obfuscation": False},
    }
    for path, fields in ((CHAT, idle), (PLAIN, {"best_of": 1, "suffix": "", "logit_bias": {}})):
        answers = [post(back, path, BASES[path] | each)[1]["choices"] for each in (fields, {})]
        assert answers[0] == answers[1]
    reply = client.chat.completions.create(**BASES[CHAT]).choices[0].message
    for as_sent_back in (reply, reply.model_dump()):
        client.chat.completions.create(**BASES[CHAT] | {"messages": [*HELLO, as_sent_back, *HELLO]})


def test_the_requests_of_guidellm_are_answered(back):
    assert httpx.get(f"http://{back.http_address}/health", trust_env=False).status_code == 200
    request = {
        "model": "owner/tiny",
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "max_completion_tokens": 8,
        "stop": None,
        "ignore_eos": True,
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
    }
    _, (*events, _) = post(back, CHAT, request)
    counts = [each["usage"]["completion_tokens"] for each in events]
    assert (counts[0], counts[-1]) == (1, 8)


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"tools": [TOOL]}, "tools"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"store": True}, "store"),
        (CHAT, {"reasoning_effort": "low"}, "reasoning_effort"),
        (CHAT, {"temprature": 0}, "temprature"),
        (
            CHAT,
            {"stream_options": {"include_obfuscation": True}},
            "stream_options.include_obfuscation",
        ),
        (CHAT, said({}, {"role": "tool", "tool_call_id": "1"}), "messages[1].role"),
        (CHAT, said({"role": "assistant", "tool_calls": [TOOL]}), "messages[0].tool_calls"),
        (
            CHAT,
            said({"content": [{"image_url": {}, "type": "image_url"}]}),
            "messages[0].content[0].type",
        ),
        (PLAIN, {"suffix": "end"}, "suffix"),
        (PLAIN, {"best_of": 2}, "best_of"),
        (PLAIN, {"stop_token_ids": [5]}, "stop_token_ids"),
    ],
)
def test_a_parameter_that_is_not_honoured_is_refused_by_name(back, path, fields, param):
    error = error_of(back, path, fields | {"stream": True})
    assert (error["param"], error["code"]) == (param, "unsupported_parameter")
    assert param in error["message"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"model": None}, "model"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, said({"content": None}), "messages[0].content"),
        (CHAT, said({"role": "robot"}), "messages[0].role"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"top_p": "1"}, "top_p"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        (CHAT, {"max_tokens": None, "max_completion_tokens": -1}, "max_completion_tokens"),
        (CHAT, {"max_completion_tokens": 3}, "max_tokens"),
        (CHAT, {"min_tokens": 3}, "min_tokens"),
        (CHAT, {"n": 129}, "n"),
        (CHAT, {"seed": 2**64}, "seed"),
        (CHAT, {"stop": ["a"] * 17}, "stop"),
        (CHAT, {"stop": "a" * 257}, "stop"),
        (CHAT, {"logit_bias": dict.fromkeys(range(301), 1)}, "logit_bias"),
        (PLAIN, {"prompt": []}, "prompt"),
        (PLAIN, {"prompt": ["a", 1]}, "prompt"),
        (PLAIN, {"prompt": ["a"] * 65, "n": 2}, "prompt"),
        (PLAIN, {"prompt": [5] * 9000, "n": 128}, "n"),
        (PLAIN, {"prompt": [5] * 50_000, "echo": True, "logprobs": 20}, "logprobs"),
    ],
)
def test_a_wrong_value_is_refused_by_name(back, path, fields, param):
    error = error_of(back, path, fields | {"stream": True})
    assert (error["param"], error["type"]) == (param, "invalid_request_error")


@pytest.mark.parametrize("token", [-1, VOCABULARY, 2**70])
def test_a_token_id_out_of_range_is_refused_with_the_range(back, token):
    for fields in ({"prompt": [[5], [5, token]]}, {"logit_bias": {token: 1}}):
        error = error_of(back, PLAIN, fields)
        assert [error["param"]] == list(fields)
        assert f"0 to {VOCABULARY - 1}" in error["message"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (PLAIN, {"prompt": [5] * (CONTEXT_LENGTH + 1)}),
        (PLAIN, {"prompt": "? " * 1_000_000}),
        (CHAT, said({"content": "?" * CONTEXT_LENGTH})),
        (CHAT, {"max_tokens": CONTEXT_LENGTH}),
    ],
)
def test_long_input_is_a_400_that_gives_the_limit(back, path, fields):
    error = error_of(back, path, fields | {"stream": True})
    assert error["code"] == "context_length_exceeded"
    assert f"{CONTEXT_LENGTH} tokens" in error["message"]


def test_a_request_past_the_size_limit_is_not_parsed(back):
    error = error_of(back, PLAIN, {"prompt": "a" * MAX_TEXT_REQUEST_BYTES}, 413)
    assert str(MAX_TEXT_REQUEST_BYTES) in error["message"]


@pytest.mark.slow
def test_an_answer_that_is_not_streamed_is_given_up_at_its_limit(back):
    fields = {"n": 32, "logprobs": True, "top_logprobs": 20, **ENDLESS}
    with cancelling(back, 32):
        assert f"{MAX_UNSENT_BYTES} bytes" in error_of(back, CHAT, fields, 413)["message"]


def test_an_embedding_call_to_a_chat_model_is_a_400(client):
    with pytest.raises(openai.BadRequestError, match="generates text") as caught:
        client.embeddings.create(model="tiny", input="Hello")
    assert caught.value.param == "model"


@pytest.mark.parametrize("path", BASES)
def test_a_model_must_be_a_language_model_that_is_served(back, path):
    assert "not a language model" in error_of(back, path, {"model": "lookup"})["message"]
    error = error_of(back, path, {"model": "gpt-4"}, 404)
    assert error["code"] == "model_not_found"
    assert '"tiny"' in error["message"]


def test_the_servers_own_refusals_have_openais_form_and_no_status_that_is_retried(back):
    body = json.dumps(BASES[PLAIN]).encode()
    for path, text, headers, expected in (
        ("/v1/responses", body, {}, 404),
        ("/v1/models", body, {}, 405),
        (PLAIN, body, {"Origin": "https://elsewhere.example"}, 403),
        (PLAIN, body, {"Content-Encoding": "br"}, 400),
        (PLAIN, body[:-1], {}, 400),
        (PLAIN, b"[]", {}, 400),
        (PLAIN, b'{"model": "tiny", "prompt": ' + b"[" * 100_000, {}, 400),
        (PLAIN, b'{"model": "tiny", "prompt": "\xff"}', {}, 400),
    ):
        status, answer = post(back, path, text, **headers)
        assert (status, answer["error"]["type"]) == (expected, "invalid_request_error")
    saved = gzip.compress(codecs.BOM_UTF8 + body + b"\r\n")
    assert post(back, PLAIN, saved, **{"Content-Encoding": "gzip"})[0] == 200
