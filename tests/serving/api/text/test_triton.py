"""Triton's generate routes, and generation in tritonclient's stream."""

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.support.daemons import triton_inputs
from tests.support.serving.text import (
    CONTEXT_LENGTH,
    ENDLESS,
    TritonStream,
    calls_completions,
    cancelling,
    post,
    text_of,
)

pytestmark = calls_completions

PROMPT = "Once upon a time"
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
STREAM = {"stream": True}


@pytest.fixture(scope="module")
def expected(client):
    answer = client.completions.create(model="tiny", prompt=PROMPT, logprobs=0, extra_body=GREEDY)
    return answer.choices[0]


@pytest.mark.parametrize("model", ["tiny", "tiny/versions/1"])
def test_generate_gives_the_input_and_its_continuation(back, expected, model):
    request = {"id": "7", "text_input": PROMPT, "parameters": {"stream": False, **GREEDY}}
    answer = {"id": "7", "model_name": "tiny", "model_version": "1"}
    answer["text_output"] = PROMPT + expected.text
    assert post(back, f"/v2/models/{model}/generate", request) == (200, answer)
    assert post(back, f"/v2/models/{model}/generate_stream", request) == (200, [answer])


@pytest.mark.parametrize(
    "fields",
    [
        {"parameters": GREEDY | STREAM},
        GREEDY | STREAM,
        {"sampling_parameters": '{"temperature": "0", "max_tokens": "12", "ignore_eos": true}'}
        | STREAM,
    ],
)
def test_generate_stream_takes_its_parameters_in_any_of_three_places(back, expected, fields):
    _, events = post(back, "/v2/models/tiny/generate_stream", {"text_input": PROMPT} | fields)
    assert len(events) > 1
    assert "".join(each["text_output"] for each in events) == expected.text


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("tiny/generate", STREAM, "call generate_stream"),
        ("lookup/generate", {}, "not a language model"),
        ("tiny/generate_stream", {"text_input": None}, '"text_input" is required'),
        ("tiny/generate_stream", {"parameters": {"lora_name": "a"}}, '"lora_name" is not supp'),
        ("tiny/generate_stream", {"n": 2}, '"n" is not supported'),
        ("tiny/generate_stream", {"top_p": 2}, "top_p must be"),
        ("tiny/generate_stream", {"seed": 1, "parameters": {"seed": 2}}, "send only one"),
        ("tiny/generate_stream", {"sampling_parameters": "{"}, '"sampling_parameters"'),
        ("tiny/generate_stream", STREAM | {"exclude_input_in_output": False}, "never has"),
        ("tiny/generate_stream", {"max_tokens": CONTEXT_LENGTH}, f"{CONTEXT_LENGTH} tokens"),
    ],
)
def test_a_refusal_is_a_status(back, route, fields, words):
    status, answer = post(back, f"/v2/models/{route}", {"text_input": PROMPT} | fields)
    assert status == 400
    assert words in answer["error"]


def test_a_stream_has_one_response_or_many_and_marks_the_last(back, expected):
    with TritonStream(back) as stream:
        stream.ask(PROMPT, GREEDY, request_id="a")
        (whole,) = stream.until_final()
        assert (whole.get_response().id, text_of([whole])) == ("a", PROMPT + expected.text)
        stream.ask(PROMPT, None, {"exclude_input_in_output": True}, parameters=GREEDY)
        assert text_of(stream.until_final()) == expected.text
        stream.ask(PROMPT, GREEDY, STREAM)
        parts = stream.until_final()
        assert (len(parts) > 1, text_of(parts)) == (True, expected.text)
        stream.ask(PROMPT, GREEDY, STREAM, enable_empty_final_response=True, request_id="b")
        *parts, empty = stream.until_final()
        assert text_of(parts) == expected.text
        assert (empty.get_response().id, len(empty.get_response().outputs)) == ("b", 0)


def test_the_additional_outputs_are_given_when_asked_for(back, expected, tokeniser):
    names = ["finish_reason", "cumulative_logprob", "num_input_tokens", "num_output_tokens"]
    with TritonStream(back) as stream:
        stream.ask(PROMPT, GREEDY, STREAM | {f"return_{name}": True for name in names})
        results = stream.until_final()
        reasons, sums, prompts, counts = ([x.as_numpy(k).item() for x in results] for k in names)
        assert (reasons[0], reasons[-1]) == (b"None", b"length")
        assert sums[-1] == pytest.approx(sum(expected.logprobs.token_logprobs), abs=1e-4)
        assert (prompts[0], sum(counts)) == (len(tokeniser.encode(PROMPT).ids), 12)
        only = [triton.InferRequestedOutput("finish_reason")]
        stream.ask(PROMPT, GREEDY, {"return_finish_reason": True}, outputs=only)
        assert [each.name for each in stream.next().get_response().outputs] == ["finish_reason"]


def test_a_generation_holds_up_neither_another_nor_tensors_and_ends_with_its_stream(back):
    with cancelling(back), TritonStream(back) as stream:
        stream.ask(PROMPT, ENDLESS, STREAM, request_id="endless")
        stream.ask(PROMPT, GREEDY, request_id="short")
        stream.client.async_stream_infer(
            "lookup", triton_inputs({"ids": np.array([1])}), request_id="rows"
        )
        finals = {stream.until_final()[-1].get_response().id for _ in range(2)}
        assert finals == {"short", "rows"}


def test_an_error_answers_its_request_and_the_stream_goes_on(back, expected):
    with TritonStream(back) as stream:
        for arguments, options, words in (
            ((PROMPT, {"min_p": 7}), {}, "min_p must be"),
            ((PROMPT, None, {"image": True}), {}, '"image" is not supported'),
            ((PROMPT,), {"priority": 2}, '"priority" is not supported'),
            ((PROMPT,), {"outputs": [triton.InferRequestedOutput("logits")]}, '"text_output"'),
            ((b"\xff",), {}, "expected UTF-8"),
            ((["a", "b"],), {}, "expected one element"),
        ):
            stream.ask(*arguments, **options)
            with pytest.raises(InferenceServerException, match=words):
                stream.next()
        stream.ask(PROMPT, GREEDY, STREAM)
        assert text_of(stream.until_final()) == expected.text
