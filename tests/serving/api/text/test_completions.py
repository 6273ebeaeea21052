"""What the unmodified `openai` client gets. The model's own logits say what is right."""

import asyncio

import numpy as np
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from scipy.special import log_softmax

from npu.runtime.load import load_model
from tests.support.checkpoints import BOS, compile_folder, logits_of, write_checkpoint
from tests.support.daemons import serve
from tests.support.serving.text import (
    CONTEXT_LENGTH,
    EOS_IDS,
    HELLO,
    calls_completions,
    openai_client,
    post,
)

pytestmark = calls_completions

PROMPT = "Once upon a time"
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 12}
NO_EOS = {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def logprobs_after(tiny):
    """Those of every token of the vocabulary, after each of the given ones."""
    compiled = compile_folder(tiny)
    model = load_model(compiled, threads=1)
    yield lambda ids: log_softmax(logits_of(model, compiled.decoder, ids, [len(ids)]), axis=1)
    model.close()


def greedy_ids(logprobs_after, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(logprobs_after(ids)[-1].argmax()))
    return ids[len(prompt) :]


def rendered(tokeniser, text):
    return tokeniser.encode(text, add_special_tokens=False).ids


def test_greedy_text_is_the_models_whether_streamed_or_not(client, tokeniser, logprobs_after):
    prompt = tokeniser.encode(PROMPT).ids
    expected = tokeniser.decode(greedy_ids(logprobs_after, prompt, 12))
    whole = client.completions.create(prompt=PROMPT, **GREEDY, **NO_EOS)
    Completion.model_validate(whole.to_dict())
    assert [(x.text, x.finish_reason, x.logprobs) for x in whole.choices] == [
        (expected, "length", None)
    ]
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (len(prompt), len(prompt) + 12)
    chunks = list(client.completions.create(prompt=PROMPT, stream=True, **GREEDY, **NO_EOS))
    assert "".join(each.choices[0].text for each in chunks) == expected
    assert [each.choices[0].finish_reason for each in chunks[-2:]] == [None, "length"]


def test_a_chat_streams_its_role_its_text_its_usage_and_done(back, client):
    whole = client.chat.completions.create(messages=HELLO, **GREEDY)
    ChatCompletion.model_validate(whole.to_dict())
    request = {"messages": HELLO, "stream": True, "stream_options": {"include_usage": True}}
    status, (*events, done) = post(back, "/v1/chat/completions", request | GREEDY)
    first, *rest, last = chunks = list(map(ChatCompletionChunk.model_validate, events))
    assert (status, done, len({each.id for each in chunks})) == (200, "[DONE]", 1)
    assert first.choices[0].delta.to_dict() == {"role": "assistant", "content": ""}
    assert "".join(x.choices[0].delta.content for x in rest) == whole.choices[0].message.content
    assert [each["usage"] for each in events[:-1]] == [None] * (len(events) - 1)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    with client.chat.completions.stream(messages=HELLO, **GREEDY, logit_bias={2: 100}) as stream:
        assert stream.get_final_completion().choices[0].finish_reason == "stop"


def test_a_prompt_has_four_forms_and_each_gets_n_choices(client, tokeniser):
    def texts(prompt, **options):
        answer = client.completions.create(prompt=prompt, **GREEDY, **NO_EOS, **options)
        assert [each.index for each in answer.choices] == list(range(len(answer.choices)))
        return [each.text for each in answer.choices], answer.usage

    prompts = [PROMPT, "The rain"]
    ids = [tokeniser.encode(each).ids for each in prompts]
    (first,), (second,) = texts(prompts[0])[0], texts(ids[1])[0]
    assert first != second
    assert texts(prompts)[0] == [first, second]
    doubled, usage = texts(ids, n=2)
    assert doubled == [first, first, second, second]
    assert (usage.prompt_tokens, usage.completion_tokens) == (sum(map(len, ids)), 48)
    assert texts(ids[0], echo=True)[0] == [f"<|im_start|>{PROMPT}{first}"]


def test_a_seed_repeats_its_choices_which_differ_from_each_other(client):
    def sample(seed, **options):
        return client.chat.completions.create(
            model="tiny", messages=HELLO, n=3, seed=seed, max_tokens=10, **NO_EOS, **options
        )

    texts = [each.message.content for each in sample(-1).choices]
    streamed = ["", "", ""]
    for chunk in sample(-1, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert streamed == texts
    assert len({*texts, sample(7).choices[0].message.content}) == 4


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_filter_can_narrow_sampling_to_greedy(client, narrow):
    sampled = client.completions.create(
        prompt=PROMPT, **GREEDY | {"temperature": 2}, extra_body=narrow
    )
    assert sampled.choices == client.completions.create(prompt=PROMPT, **GREEDY).choices


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 0.1}]
)
def test_each_penalty_reaches_the_sampler(client, penalty):
    def distinct(**extra):
        answer = client.completions.create(
            prompt=PROMPT, logprobs=0, **GREEDY, extra_body={"ignore_eos": True, **extra}
        )
        return len(set(answer.choices[0].logprobs.tokens))

    assert distinct(**penalty) < distinct()


def test_echoed_logprobs_are_the_models_and_their_offsets_point_at_their_tokens(
    client, tokeniser, logprobs_after
):
    prompt, letters = "The <|im_end|>é wind", rendered(tokeniser, "x y z")
    options = {"prompt": prompt, "echo": True, "logprobs": 2, "logit_bias": {letters[0]: 100}}
    (choice,) = client.completions.create(**GREEDY, **options).choices
    ids, found = tokeniser.encode(prompt).ids + letters[:1] * 12, choice.logprobs
    expected = logprobs_after(ids[:-1])
    assert choice.text == prompt + "x" * 12
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    np.testing.assert_allclose(
        found.token_logprobs[1:], expected[range(len(expected)), ids[1:]], atol=1e-4
    )
    for token, top, row in zip(found.tokens[1:], found.top_logprobs[1:], expected, strict=True):
        assert token in top
        np.testing.assert_allclose(list(top.values())[:2], np.sort(row)[:-3:-1], atol=1e-4)
    for token, offset in zip(found.tokens[1:], found.text_offset[1:], strict=True):
        assert choice.text.startswith("é" if token.startswith("bytes:") else token, offset)
    assert found.tokens.count("bytes:\\xc3") == 1
    chunks = list(client.completions.create(stream=True, **GREEDY, **options))
    assert [x for each in chunks for x in each.choices[0].logprobs.text_offset] == found.text_offset
    (scored,) = client.completions.create(**GREEDY | {"max_tokens": 0}, **options).choices
    assert (scored.text, scored.logprobs.tokens) == (prompt, found.tokens[:-12])


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"messages": HELLO}, "user\nHello there<|im_end|>\n<|im_start|>assistant\n"),
        (
            {
                "messages": [
                    {"role": "developer", "content": [{"type": "text", "text": x} for x in "ab"]},
                    {"role": "user", "name": "Ann", "content": "c"},
                ],
                "extra_body": {"chat_template_kwargs": {"speaker": "Bo"}},
            },
            "system\na\nb<|im_end|>\n<|im_start|>Ann\nc<|im_end|>\n<|im_start|>Bo\n",
        ),
        (
            {"messages": HELLO, "extra_body": {"add_generation_prompt": False}},
            "user\nHello there<|im_end|>\n",
        ),
    ],
)
def test_a_chats_logprobs_are_those_after_its_template(
    client, tokeniser, logprobs_after, options, text
):
    answer = client.chat.completions.create(logprobs=True, top_logprobs=3, **GREEDY, **options)
    ChatCompletion.model_validate(answer.to_dict())
    (choice,), prompt = answer.choices, rendered(tokeniser, f"<|im_start|>{text}")
    first, best = choice.logprobs.content[0], np.sort(logprobs_after(prompt)[-1])[:-4:-1]
    np.testing.assert_allclose([each.logprob for each in first.top_logprobs], best, atol=1e-4)
    assert (first.logprob, first.bytes) == (
        first.top_logprobs[0].logprob,
        first.top_logprobs[0].bytes,
    )
    assert len(choice.logprobs.content) == answer.usage.completion_tokens


def test_a_chat_has_one_bos_token_and_so_has_a_plain_prompt(client, tokeniser):
    text = "<|im_start|>user\nHello there<|im_end|>\n<|im_start|>assistant\n"
    assert tokeniser.encode(text).ids[:2] == [BOS, BOS]
    chat = client.chat.completions.create(messages=HELLO, **GREEDY)
    plain = client.completions.create(prompt=text.removeprefix("<|im_start|>"), **GREEDY)
    assert chat.usage.prompt_tokens == plain.usage.prompt_tokens == len(rendered(tokeniser, text))


def test_a_character_split_across_tokens_is_never_streamed_in_halves(client, tokeniser):
    halves = dict.fromkeys(rendered(tokeniser, "é"), 100)
    assert len(halves) == 2
    stream = client.chat.completions.create(
        model="tiny",
        messages=HELLO,
        max_tokens=60,
        seed=1,
        logit_bias=halves,
        logprobs=True,
        stream=True,
    )
    _, *choices = (each.choices[0] for each in stream)
    data = bytes(x for each in choices for entry in each.logprobs.content for x in entry.bytes)
    text = "".join(each.delta.content for each in choices)
    assert text == data.decode(errors="replace")
    assert "é" in text


@pytest.mark.parametrize("eos", EOS_IDS)
def test_every_eos_id_stops_the_text_unless_it_is_ignored_or_too_early(client, eos):
    def ending(**extra):
        answer = client.completions.create(
            prompt=PROMPT, logit_bias={eos: 100}, extra_body=extra, **GREEDY
        )
        return answer.choices[0].finish_reason, answer.usage.completion_tokens

    assert ending() == ("stop", 1)
    assert ending(ignore_eos=True) == ("length", 12)
    assert ending(min_tokens=5) == ("stop", 6)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"max_completion_tokens": 3}, "xxx", "length"),
        ({"max_tokens": 3, "stop": ["xxxx", "y"]}, "xxx", "length"),
        ({"max_tokens": 3, "stop": "xxx"}, "", "stop"),
        ({"stop": "xx"}, "", "stop"),
    ],
)
def test_only_the_last_chunk_says_why_the_text_ended(
    client, tokeniser, stream, options, text, reason
):
    bias = dict.fromkeys(rendered(tokeniser, "x"), 100)
    answer = client.chat.completions.create(
        model="tiny", messages=HELLO, logit_bias=bias, stream=stream, **options
    )
    choices = [each.choices[0] for each in answer] if stream else answer.choices
    assert "".join((x.delta if stream else x.message).content for x in choices) == text
    assert [each.finish_reason for each in choices] == [None] * (len(choices) - 1) + [reason]


def test_a_stop_string_may_be_a_special_token_though_that_adds_no_text(client):
    def ending(stop, **extra):
        answer = client.completions.create(
            prompt=PROMPT, logit_bias={BOS: 100}, stop=stop, extra_body=extra, **GREEDY
        )
        return answer.choices[0].finish_reason, answer.usage.completion_tokens

    assert ending("<|im_start|>") == ("stop", 1)
    assert ending("<|im_start|>", min_tokens=5) == ("stop", 6)
    assert ending("start") == ("length", 12)


def test_a_completion_has_16_tokens_unless_it_asks_for_more(client):
    answer = client.completions.create(model="tiny", prompt=PROMPT, **NO_EOS)
    assert answer.usage.completion_tokens == 16


@pytest.mark.anyio
async def test_greedy_text_is_the_same_under_load(back):
    async def text(number):
        messages = [{"role": "user", "content": f"{PROMPT} {number} " * number}]
        options = {"messages": messages, **GREEDY, "max_tokens": 24, **NO_EOS}
        if number % 2:
            return (await client.chat.completions.create(**options)).choices[0].message.content
        stream = await client.chat.completions.create(stream=True, **options)
        return "".join([each.choices[0].delta.content async for each in stream])

    async with openai_client(back, kind=openai.AsyncOpenAI) as client:
        together = await asyncio.gather(*map(text, range(8)))
        assert together == [await text(number) for number in range(8)]
    assert len(set(together)) > 1


def test_language_models_are_listed_first_and_answer_to_their_repositorys_name(client):
    listed = client.models.list().data
    assert [(each.id, each.max_model_len) for each in listed] == [
        ("tiny", CONTEXT_LENGTH),
        ("lookup", None),
        ("same", None),
    ]
    assert client.models.retrieve("tiny") == client.models.retrieve("owner/tiny") == listed[0]
    assert client.completions.create(model="owner/tiny", prompt=PROMPT).model == "tiny"
    with pytest.raises(openai.NotFoundError, match=r'serves .*"tiny"'):
        client.models.retrieve("stranger/tiny")


def test_a_model_that_loads_on_demand_is_listed_and_is_loaded_by_its_first_request(tmp_path):
    write_checkpoint(tmp_path / "late" / "1")
    flags = ("--model-repository", tmp_path, "--model-control=on-demand", "--threads=1")
    with serve(*flags) as daemon, openai_client(daemon) as client:
        assert client.models.list().data == [client.models.retrieve("late")]
        assert not daemon.client.is_model_ready("late")
        answer = client.chat.completions.create(model="late", messages=HELLO, **NO_EOS)
        assert answer.usage.total_tokens == client.models.retrieve("late").max_model_len
